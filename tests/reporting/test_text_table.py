import pytest

from ctrserve.reporting.text_table import format_table


@pytest.mark.parametrize("cell", ["007", "1e5", "1.50", "nan", "True", "[bold]a[/]", " a"])
def test_cells_are_printed_verbatim(cell):
    assert format_table([], [[cell, cell]]) == f"  {cell}  {cell}"


def test_control_characters_are_escaped():
    assert format_table(["\x01"], [["\x1b[2J\n\u202e"]]) == "  \\u0001\n  \\u001b[2J\\n\\u202e"


def test_columns_align_by_display_width():
    assert format_table(["", "n"], [["広告", "1"], ["a", "100"]]).splitlines() == [
        "          n",
        "  広告    1",
        "  a     100",
    ]


def test_table_without_rows_prints_header():
    assert format_table(["a", "b"], [], 2) == "  a  b"
