"""Separators, encodings, quoting, number formats and the extra rows of delimited text files."""

import csv
import io
import random

import pytest

from ctrserve.common.errors import UserError
from ctrserve.data.files import csv_parser
from ctrserve.data.files.loader import open_table, read_rows
from ctrserve.data.files.source import DataSource
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column

PARSER = Parser([Column("name", "categorical"), Column("bid", "numeric"), Column("n", "numeric")])


@pytest.fixture
def read_text(tmp_path):
    def read_rows_as_tuples(text, columns=(), file_encoding="utf-8", **file_options):
        (tmp_path / "log.txt").write_bytes(text.encode(file_encoding))
        table = open_table(
            DataSource(tmp_path / "log.txt", **file_options), PARSER.names.used, columns
        )
        return [tuple(row.values()) for row in read_rows(table, PARSER, 10**6)]

    return read_rows_as_tuples


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_parser, "MAX_LINE_BYTES", 256)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(40))
def test_random_dialect_round_trips(read_text, seed):
    rng = random.Random(seed)
    separator = rng.choice([",", ";", "\t", "|", "\x01", "::", "^", "¦", "<|>"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    names = ["plain"] * 30 + ['"Big" pot', '12" pan', "é", f"a{separator}b", "two\nlines"]
    rows = [(rng.choice(names), rng.randrange(10**6) / 4, rng.randrange(9999)) for _ in range(60)]
    marks = rng.choice([{}, {44: None}, {44: ".", 46: ","}, {44: "\xa0", 46: ","}])

    def format_cell(value):
        text = value if isinstance(value, str) else f"{value:,}".translate(marks)
        needs_quotes = any(part in text for part in (separator, '"', "\n"))
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    has_header = rng.random() < 0.5
    records = [PARSER.names.used] * has_header + rows
    text = "".join(separator.join(map(format_cell, record)) + "\r\n" for record in records)
    columns = () if has_header else PARSER.names.used
    assert read_text(text, columns, encoding, separator=separator, encoding=encoding) == rows


@pytest.mark.parametrize("separator", ["::", "\x01"])
def test_dump_separators_need_no_option(read_text, separator):
    text = separator.join(["a,b", "1.5", "2"])
    assert read_text(text, PARSER.names.used) == [("a,b", 1.5, 2)]


@pytest.mark.parametrize(
    ("lines", "options", "expected"),
    [
        ("1,5;1.050", {}, (1.5, 1050)),
        ("1.5;1,050", {}, (1.5, 1050)),
        ("1.5;1.050", {}, (1.5, 1.05)),
        ("-1.234,5;1 000", {}, (-1234.5, 1000)),
        ("1'234.5;1,5E-03", {}, (1234.5, 0.0015)),
        ("0,125;2,500", {}, (0.125, 2.5)),
        ("1,050;2.000", {"decimal": ","}, (1.05, 2000)),
        ("1,050;2.000", {"decimal": "."}, (1050, 2)),
        ("1.5;2.000", {"decimal": ","}, (1.5, 2)),
    ],
)
def test_decimal_mark_comes_from_values_then_option(read_text, lines, options, expected):
    assert read_text(f"name;bid;n\n1,5;{lines}\n", **options) == [("1,5", *expected)]


@pytest.mark.parametrize("separator", [",", ", "])
def test_null_values_apply_to_numbers_and_categories(read_text, separator):
    text = "name,bid,n\n\\N,null,1\nNA,2,\\N\n".replace(",", separator)
    assert read_text(text, null_values=["\\N", "null"]) == [(None, None, 1), ("NA", 2, None)]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("title", ['"Big" pot', '"Big pot', '"Big"'])
@pytest.mark.parametrize("plain_row_count", [0, 100])
def test_tsv_quotes_are_text_unless_they_are_valid_csv(read_text, title, plain_row_count):
    rows = [("plain", 1, 2)] * plain_row_count + [(title, 1, 2), ('"Small" pot', 1, 2)]
    text = "name\tbid\tn\n" + "".join(f"{name}\t1\t2\n" for name, _, _ in rows)
    assert read_text(text) == rows
    quoted_file = io.StringIO()
    csv.writer(quoted_file, delimiter="\t").writerows([PARSER.names.used, *rows])
    assert read_text(quoted_file.getvalue()) == rows


def test_quoting_option_keeps_enclosing_quotes(read_text):
    assert read_text('name,bid,n\n"Big",1,2\n', quoting=False) == [('"Big"', 1, 2)]


@pytest.mark.parametrize("header", ["name,bid,n\n", '\ufeff"name","bid","n"\r\n'])
def test_concatenated_files_read_as_one(read_text, header):
    text = f"{header}name,1,2\n{header}{header}b,3,4\n"
    assert read_text(text) == [("name", 1, 2), ("b", 3, 4)]
    with pytest.raises(UserError, match='line 6, column "bid"'):
        read_text(text + "c,x,1\n")


BODY = "name;bid;n\n" + "a;1,5;2\nb;2;3\n" * 50


@pytest.mark.parametrize("has_small_blocks", [False, True])
@pytest.mark.parametrize(
    "row", ["Total;175;250", "Grand total;175,0;", ";175;250", "Yhteensä;175;250"]
)
def test_totals_row_is_skipped_with_note(read_text, request, caplog, row, has_small_blocks):
    if has_small_blocks:
        request.getfixturevalue("small_blocks")
    assert len(read_text(f"{BODY}{row}\n;;\n")) == 100
    assert "line 102 is a row of totals" in caplog.text


@pytest.mark.parametrize("rows", ["Total;2;3", "Total;2;3\nTotal;;3", "c;175;3", ";175;"])
def test_last_row_that_resembles_totals_is_kept(read_text, rows):
    assert len(read_text(BODY + rows)) == 101 + rows.count("\n")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("name;bid;n\na;1;1\na;1,050;2\n", {}, 'line 3, column "bid": "1,050".*`decimal`'),
        ("name;bid;n\na;1.050;2\n", {}, "line 2.*`decimal`"),
        (BODY + "a;0.5;1\n", {}, 'line 102, column "bid": "0.5" is not a number with'),
        (BODY + "Total;;7\n", {}, "line 102: .*totals"),
        ("name,bid,n\na,NA,2\n", {}, 'line 2, column "bid".*`null_values`'),
        ("name bid n\na 1 2\n", {}, "`separator`"),
        ("a~1~2\n", {"columns": PARSER.names.used}, "`separator`"),
        ("name,bid,n\n", {"file_encoding": "utf-16-le"}, "`encoding`"),
        ("name,bid,n\n", {"encoding": "utf-16"}, "`encoding`"),
        ("name,bid,n\né,1,2\n", {"encoding": "cp1252"}, "is UTF-8 text.*`encoding`"),
        ("name,bid,n\n", {"encoding": "base64"}, "encoding must be"),
        ("name,bid,n\n", {"separator": "\n"}, "separator must not"),
        ("name::bid::n\n\x1a::1::2\n", {}, "not supported"),
        ('name,bid,n\n"a,1,2\nb,1,2\n', {}, "line 2.*`quoting"),
        ("name,bid,n\na,1,2\nname,n,bid\n", {}, "line 3: a second header"),
    ],
)
def test_ambiguous_file_raises_error_with_line_and_fix(read_text, text, options, message):
    with pytest.raises(UserError, match=message):
        read_text(text, **options)
