"""Tables for a terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from ctrserve.common.errors import truncate_text


class Table(NamedTuple):
    """The first `text_columns` are left-aligned. The others hold numbers and are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1
) -> str:
    """Format the fields of a `Table` as indented lines, aligned by display width."""
    text = tabulate(
        [[truncate_text(c) for c in row] for row in (header, *rows) if row],
        tablefmt="plain",
        colglobalalign="right",
        colalign=["left"] * text_columns,
        disable_numparse=True,
        preserve_whitespace=True,
    )
    return "\n".join(f"  {line}" for line in text.splitlines())
