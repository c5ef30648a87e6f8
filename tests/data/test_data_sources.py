"""DATA as part files, globs, lists and tables in memory gives the rows of a single file."""

import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrserve.common.errors import UserError
from ctrserve.data.files.loader import open_table, read_rows
from ctrserve.data.files.source import DataSource
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column

PARSER = Parser(
    [Column("ad", "categorical"), Column("bid", "numeric"), Column("site", "categorical")]
)
COLUMNS = {"ad": [1, 2, 3, 4], "bid": [0.5, 1.5, None, 2.0], "site": ["a b", "a b", "c/d", None]}


def write_files(directory, contents):
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def parse_data(data):
    return PARSER.parse_features(read_rows(open_table(data, PARSER.names.used), PARSER, 99))


@pytest.mark.parametrize("pattern", ["log", "log/*", "log/*/*", "log/**", "l?g/site=*"])
def test_partitioned_directory_reads_as_one_table(tmp_path, pattern):
    write_files(
        tmp_path / "log",
        {
            "site=%61 b/part-2": {
                "bid": pa.array([0.5], pa.float32()),
                "ad": pa.array([1], "int8"),
            },
            "site=%61 b/part-10.csv.gz": gzip.compress(b"AD;Bid\n2;1,5\n"),
            "site=%61 b/part-11.csv": "",
            "site=%61 b/part-12.csv": "ad,bid\n",
            "site=%61 b/.part-2.crc": b"\xff",
            "site=%63%2Fd/part-0.json": json.dumps({"ad": 3, "bid": float("nan")}),
            "site=__HIVE_DEFAULT_PARTITION__/000000_0": "ad\x01bid\n4\x012\n",
            "_SUCCESS": "done",
            "_temporary/part-0.csv": "ad,bid\n9,9\n",
        },
    )
    np.testing.assert_array_equal(parse_data(tmp_path / pattern), PARSER.parse_features(COLUMNS))


def test_directories_above_data_are_columns_only_if_requested(tmp_path):
    write_files(tmp_path, {"run=7/site=x/0.csv": "ad,bid\n1,2\n", "run=7/site=y/0.csv": "ad,bid\n"})
    first, second = sorted(tmp_path.glob("*/*/0.csv"))
    assert open_table(first, ["ad"]).names == ["ad", "bid"]
    assert open_table(first, ["ad", "site"]).names == ["ad", "bid", "site"]
    assert open_table([first, str(second)], ["ad"]).names == ["ad", "bid", "site"]


@pytest.mark.parametrize("convert", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_table_in_memory_reads_like_its_columns(convert):
    np.testing.assert_array_equal(parse_data(convert(COLUMNS)), PARSER.parse_features(COLUMNS))


def test_pandas_table_keeps_mixed_objects_and_named_index():
    columns = COLUMNS | {"ad": [2**53 + 1, 2.0, None, 7], "site": ["a", 1, None, 2.5]}
    table = pd.DataFrame(columns, dtype=object).set_index("site")
    np.testing.assert_array_equal(parse_data(table), PARSER.parse_features(columns))


HEADER = "ad,bid,site\n"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"0.csv": HEADER + "1,1,a\n" * 3, "1.csv": HEADER + "1,x,a\n"}, r"1\.csv, line 2, col"),
        ({"0.csv": HEADER + "1,1,a\n", "1.csv": "ad,bid\n1,1\n"}, r'1\.csv, line 2, column "site"'),
        ({"_SUCCESS": ""}, "no data files"),
        ({"_delta_log/0.json": "{}", "0.csv": HEADER}, "Delta Lake"),
    ],
)
def test_invalid_directory_raises_error_with_part_and_cause(tmp_path, contents, message):
    write_files(tmp_path, contents)
    with pytest.raises(UserError, match=message):
        parse_data(tmp_path)


@pytest.mark.parametrize("data", [[], [{"ad": 1}], 7, None])
def test_data_source_rejects_other_types(data):
    with pytest.raises(UserError, match="data must be a path"):
        DataSource(data)


def test_digest_of_parts_depends_on_content_and_not_on_names(tmp_path):
    write_files(tmp_path, {"a/0": "x", "a/1": "y", "b/5": "y", "b/6": "x", "c/0": "x", "c/1": "z"})
    first, renamed, changed = (DataSource(tmp_path / name).compute_sha256() for name in "abc")
    assert first == renamed != changed


TFRECORD = (5).to_bytes(8, "little") + b"\xaa\xbb\xcc\xdd\n\x03abc\x81\x82\x83\x84"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-0", TFRECORD, "TFRecord"),
        ("log.tfrecord.gz", gzip.compress(TFRECORD), "TFRecord"),
        ("log.txt", "0\t1:7:1\t2:90:0.25\n", "libffm"),
        ("log.txt", "# comment\n-1 3:1 17:2.5e-3\n", "libsvm"),
        ("log.txt", "2 qid:1 3:1\n", "libsvm"),
        ("log.vw", "-1 |user u7 |ad a3\n", "Vowpal Wabbit"),
        ("000000_0", b"ORC\n\xff", "ORC"),
    ],
)
def test_unsupported_format_is_rejected_by_name(tmp_path, name, content, message):
    write_files(tmp_path, {name: content})
    with pytest.raises(UserError, match=message):
        open_table(tmp_path / name, ["click"])
