"""File format variants parse to the same values and labels, or raise an error with the cause."""

import gzip
import json
from itertools import combinations, product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrserve.common.errors import UserError
from ctrserve.data.files.loader import open_table, open_table_for_schema, read_batches, read_rows
from ctrserve.data.metrics import compute_auc, compute_metrics
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Categorical, Column, Schema

PARSER = Parser(
    [
        Column("ad_id", "categorical"),
        Column("price", "numeric"),
        Column("tags", "list", max_length=2, separator="|"),
    ]
)
ROWS = [
    {"ad_id": "007", "price": 1.5, "tags": ["C#", "b"]},
    {"ad_id": "NA", "price": None, "tags": ["b"]},
    {"ad_id": "1e5", "price": -2, "tags": None},
    {"ad_id": 12, "price": 0, "tags": ["b"]},
    {"ad_id": 2**53 + 1, "price": 3, "tags": ["b"]},
]
LABELS = [True, False, False, True, False]
LINES = [
    "ad_id,price,tags,click",
    "007,1.5,C#|b,1",
    "NA,,b,0",
    "1e5,-2,,0",
    "12,0,b,1",
    "9007199254740993,3,b,0",
]
VALID_CSV = "\n".join(LINES) + "\n"


def write_file(directory, content, name="log.csv"):
    data = content.encode() if isinstance(content, str) else content
    (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return directory / name


def parse_file(path, columns=()):
    table = open_table(path, [*PARSER.names.used, "click"], columns)
    batches = list(read_batches(table, PARSER, "click"))
    parsed_values = np.concatenate([batch.parsed_values for batch in batches])
    return parsed_values, np.concatenate([batch.labels for batch in batches])


def assert_parses_to_expected_rows(path, columns=()):
    parsed_values, labels = parse_file(path, columns)
    np.testing.assert_array_equal(parsed_values, PARSER.parse_features(ROWS))
    assert labels.tolist() == LABELS


def replace_labels(positive, negative):
    return VALID_CSV.replace(",1\n", f",{positive}\n").replace(",0\n", f",{negative}\n")


CSV_VARIANTS = {
    "clean": VALID_CSV,
    "semicolons": VALID_CSV.replace(",", ";"),
    "tabs": VALID_CSV.replace(",", "\t"),
    "spaces after commas": VALID_CSV.replace(",", ", "),
    "spaces before quotes": "\n".join('"' + line.replace(",", '", "') + '"' for line in LINES),
    "multiline and full-width names": VALID_CSV.replace(LINES[0], '"Ad\nid",\uff50rice,tags,click'),
    "crlf and a byte-order mark": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "mixed line endings": VALID_CSV.replace("\n", "\r\n", 2),
    "empty rows": "\n" + VALID_CSV.replace("\nNA", "\n\n,,,\n   \n,\nNA") + ",,,\n\n",
    "title": 'click,,,\n"Exported on\nMonday"\n\n' + VALID_CSV,
    "header case and spaces": VALID_CSV.replace(LINES[0], " Ad ID ,PRICE,Tags ,Click"),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in LINES),
    "pandas index": "\n".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(LINES)),
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "float ids": VALID_CSV.replace("\n12,", "\n12.0,"),
    "true and false": replace_labels("TRUE", "False"),
    "yes and no": replace_labels("yes", "No"),
    "plus and minus one": replace_labels("+1", "-1"),
    "float labels": replace_labels("1.0", "0.0"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_parses_to_expected_rows(tmp_path, variant):
    assert_parses_to_expected_rows(write_file(tmp_path, CSV_VARIANTS[variant]))


def test_combined_csv_variants_parse_to_expected_rows(tmp_path):
    lines = replace_labels("Yes", "no").replace("\n12,", "\n12.0,").splitlines()
    rows = [[str(n - 1) if n else "", *line.split(",")[::-1]] for n, line in enumerate(lines)]
    rows[0] = [name.upper().replace("_", " ") for name in rows[0]]
    rows = [["Clicks", "", "", "", ""], [], *rows[:3], [""] * 5, *rows[3:], [""] * 5]
    text = "\ufeff" + "".join(";".join(row) + "\r\n" for row in rows)
    assert_parses_to_expected_rows(write_file(tmp_path, text, "log.csv.gz"))


@pytest.mark.parametrize("name", ["log.CSV.gz", 'it\'s "a" [1]*?.csv', "log"])
def test_loader_accepts_unusual_file_names(tmp_path, name):
    write_file(tmp_path, "a sibling file that a glob would match", 'it\'s "a" 1xy.csv')
    assert_parses_to_expected_rows(write_file(tmp_path, VALID_CSV, name))


@pytest.mark.parametrize("skipped_line_count", [0, 1])
def test_columns_option_applies_with_or_without_header(tmp_path, skipped_line_count):
    assert_parses_to_expected_rows(
        write_file(tmp_path, "\n".join(LINES[skipped_line_count:])), LINES[0].split(",")
    )


def test_headerless_file_may_omit_label_column(tmp_path):
    path = write_file(tmp_path, "\n".join(line.rpartition(",")[0] for line in LINES[1:]))
    table = open_table(path, PARSER.names.used, LINES[0].split(","), "click")
    np.testing.assert_array_equal(
        PARSER.parse_features(read_rows(table, PARSER, 9)), PARSER.parse_features(ROWS)
    )


def test_json_lines_file_parses_to_expected_rows(tmp_path):
    lines = [json.dumps(row | {"click": label}) for row, label in zip(ROWS, LABELS, strict=True)]
    text = "\ufeff" + "\r\n\r\n".join(lines).replace('"price": null', '"price": NaN')
    assert_parses_to_expected_rows(write_file(tmp_path, text, "log.jsonl.gz"))


@pytest.mark.parametrize("extra_key", ["note", 'a "note"'])
def test_json_lines_reader_handles_new_keys_after_first_chunk(tmp_path, extra_key):
    rows = [{"price": 1, "other": [{}]}] * 20_000
    rows += [{"Price": 2}, {"price": 3, "PRICE": 9}, {"price": 4, extra_key: 1}]
    path = write_file(tmp_path, "\n".join(map(json.dumps, rows)), "log.jsonl")
    prices = [
        value
        for chunk in open_table(path, ["price"]).read_chunks(["price"])
        for value in chunk["price"]
    ]
    assert prices == [1] * 20_000 + [2, 3, 4]
    *_, last_chunk = open_table(path, ["price"], scan_all_rows=True).read_chunks([extra_key])
    assert last_chunk[extra_key][-1] == 1


def test_parquet_rows_convert_to_equivalent_json_values(tmp_path):
    columns = {
        "AD_ID": pa.array([0.1, float("nan"), 7], pa.float32()),
        "price": pa.array([1, None, 3], pa.int16()),
        "tags": pa.array([[1, 2], None, []]),
        "click": [True, False, True],
    }
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table(columns), path)
    rows = read_rows(open_table(path, PARSER.names.used), PARSER, 9)
    assert rows == [
        {"ad_id": 0.1, "price": 1, "tags": [1, 2]},
        {"ad_id": None, "price": None, "tags": None},
        {"ad_id": 7, "price": 3, "tags": []},
    ]
    np.testing.assert_array_equal(parse_file(path)[0], PARSER.parse_features(rows))


MULTI_BLOCK_ROWS = f"1,1,{'a' * 1000},1\n" * 3000  # more than one block of the file
INVALID_FILES = [
    ("log.csv", "", "is empty"),
    ("log.jsonl", "\n", "is empty"),
    ("log.csv", VALID_CSV.replace("price", "prize"), 'no column "price".*did you mean "prize"'),
    ("log.csv", "\n".join(LINES[1:]), "if it has no header"),
    ("log.csv", VALID_CSV.replace("click", "price"), 'two columns named "price"'),
    (
        "log.csv",
        f'T\n{VALID_CSV}\n"a\nb",1,a,1\n1,abc,a,1',
        'line 11, column "price": .* got "abc"',
    ),
    ("log.csv", f"{VALID_CSV}{MULTI_BLOCK_ROWS}1,1,a,2", 'line 3007, column "click": .* got "2"'),
    ("log.csv", VALID_CSV + "1,1,a,", 'line 7, column "click": expected a label'),
    ("log.csv", VALID_CSV + "1,1,a,-1", "line 7.*both 0 and -1"),
    (
        "log.csv",
        VALID_CSV + "1,1,[UNK],1\n1,1,['a' 'b'],1",
        'line 8, column "tags".*printed as text',
    ),
    ("log.jsonl", '{"ad_id":1,"price":1,"tags":"[1, 2]","click":1}', "line 1.*printed as text"),
    ("log.csv", VALID_CSV + "1,1\n", "line 7: expected 4 values, got 2"),
    ("log.csv", VALID_CSV + "1,1,a,b,1\n", "line 7: expected 4 values"),
    ("log.csv", VALID_CSV + '"1,1,a,1\n2,2,b,0\n', "line 7: a quoted value is not closed"),
    (
        "log.csv",
        VALID_CSV + '1,1,"a,1\n3,3,c,0\n2,2,b",0\n',
        "line 7: a quoted value is not closed",
    ),
    (
        "log.csv",
        VALID_CSV + '1,1,a,"1\n' + MULTI_BLOCK_ROWS * 2,
        "line 7: a quoted value is not closed",
    ),
    ("log.csv", VALID_CSV.encode("utf-16"), "not UTF-8.*`encoding`"),
    ("log.csv", f"{VALID_CSV}{MULTI_BLOCK_ROWS}é,1,a,1".encode("latin-1"), "not UTF-8"),
    ("log.parquet", VALID_CSV, "not a valid Parquet file"),
    ("log.json", '[{"a": 1}]', "line 1: .*got an array"),
    ("log.txt", '{"ad_id": 1, "click": 0}', "use the file extension .jsonl"),
    ("log.jsonl", '{"ad_id":1,"price":Infinity,"tags":[],"click":1}', "line 1.*too large"),
    ("log.jsonl", '{"ad_id":1,"price":1,"tags":[],"click":1}\n' * 17_000 + "7", "line 17001"),
    (
        "log.csv",
        VALID_CSV.replace(",", ", ") + '1, 1, "a,b", 1',
        "line 7.*no space before the quote",
    ),
    ("log.xlsx", VALID_CSV, "save it as CSV"),
    ("log.jsonl", '{"a": 1}\n\n{"a"', "line 3: expected one JSON object"),
    ("log.jsonl", '{"ad_id":1,"price":1,"tags":[],"click":1}\n{"click":0}', "line 2.*required"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), INVALID_FILES, ids=[message for *_, message in INVALID_FILES]
)
def test_invalid_file_raises_error_with_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        parse_file(write_file(tmp_path, content, name))


@pytest.mark.parametrize(
    ("has_header", "line_ending"), [(True, "\n"), (True, "\r\n"), (False, "\n")]
)
def test_unbalanced_quotes_never_drop_rows(tmp_path, has_header, line_ending):
    """Insert one quote, or two in one column, before or after any field, including unread ones."""
    names = ["a", "b", "c"]
    quote_positions = list(product(range(3), range(3), ['"{}', '{}"']))
    rejected_count = 0
    same_column_pairs = [
        pair for pair in combinations(quote_positions, 2) if pair[0][1] == pair[1][1]
    ]
    cases = [*combinations(quote_positions, 1), *same_column_pairs]
    for quotes in cases:
        lines = [list(names) if has_header else ["x"] * 3, *(["x"] * 3 for _ in range(4))]
        for line_index, column_index, template in quotes:
            lines[line_index][column_index] = template.format(lines[line_index][column_index])
        path = write_file(tmp_path, "".join(",".join(line) + line_ending for line in lines))
        try:
            chunks = open_table(path, ["a"], () if has_header else names).read_chunks(["a"])
            assert sum(len(chunk["a"]) for chunk in chunks) == len(lines) - has_header, quotes
        except UserError:
            rejected_count += 1
    assert 0 < rejected_count < len(cases)


def test_quoted_value_may_contain_line_breaks_and_delimiters(tmp_path):
    path = write_file(tmp_path, 'a,b,c,d\n1,2,"Hello,\nworld",4\n')
    assert next(open_table(path, ["c"]).read_chunks(["c"]))["c"].to_pylist() == ["Hello,\nworld"]


def test_loader_rejects_truncated_gzip_file(tmp_path):
    path = write_file(
        tmp_path, VALID_CSV + "".join(f"{n},1,a,1\n" for n in range(50_000)), "log.csv.gz"
    )
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UserError, match=r"(?i)gzip"):
        parse_file(path)


def test_auc_matches_pairwise_comparison_with_ties():
    rng = np.random.default_rng(0)
    labels, scores = rng.random(300) < 0.3, rng.integers(10, size=300)
    comparisons = np.sign(scores[labels][:, None] - scores[~labels])
    assert compute_auc(labels, scores) == pytest.approx((comparisons.mean() + 1) / 2)


def test_metrics_match_reference_values():
    expected_logloss = -np.log([0.8, 0.5, 0.9, 0.6]).mean()
    assert compute_metrics([1, 0, 0, 0], [0.8, 0.5, 0.1, 0.4]) == pytest.approx(
        (4, 1, expected_logloss, 1.8)
    )
    with pytest.raises(UserError, match="one class"):
        compute_metrics([0, 0], [0.1, 0.2])


def open_unlabeled_table(path, names, file_columns=()):
    features = tuple(Categorical(name=name, size=3) for name in names)
    return open_table_for_schema(
        path, Schema(features=features, file_columns=file_columns, label="y")
    )


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("a,p\nx,1\n,\n\n , \ny,2\n,\n\n,\n", "ap", ["x", "", "", "y", "", ""]),
        ('a\r\n\r\nx\r\n""\r\n\r\ny\r\n\r\n', "a", ["", "x", "", "", "y", ""]),
        ("\nx\n\ny", "a", ["", "x", "", "y"]),
        ("a,p\nx,1\n" + (" " * 999 + ",\n") * 5000 + "y,2\n", "ap", ["x", *[""] * 5000, "y"]),
    ],
    ids=["two columns", "one column", "no header", "across blocks"],
)
def test_unlabeled_file_keeps_empty_rows(tmp_path, text, names, expected):
    table = open_unlabeled_table(write_file(tmp_path, text), names, tuple(names))
    assert [
        value for chunk in table.read_chunks(["a"]) for value in chunk["a"].to_pylist()
    ] == expected
    line_number = text[: text.index("y")].count("\n") + 1
    assert table.format_row_location(expected.index("y")) == f"line {line_number}"


def test_labeled_file_skips_empty_rows_with_warning(tmp_path, caplog):
    table = open_unlabeled_table(write_file(tmp_path, "a,Y\nx,1\n,\n,0\nz,0\n,\n"), "a")
    assert [value for chunk in table.read_chunks(["a"]) for value in chunk["a"].to_pylist()] == [
        "x",
        "",
        "z",
    ]
    assert "(2) are skipped" in caplog.text
