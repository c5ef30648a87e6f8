"""Inference of `parse_as` and `date_order` from a training column."""

from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrserve.data.files.loader import open_table
from ctrserve.data.files.table import CHUNK_ROW_COUNT
from ctrserve.data.fitting.feature_config import CategoricalConfig, ListConfig, NumericConfig
from ctrserve.data.fitting.type_inference import infer_features
from ctrserve.data.fitting.value_formats import infer_value_formats

CATEGORICAL, NUMERIC = CategoricalConfig(), NumericConfig()


def infer_format(directory, values, config=CATEGORICAL, name="x"):
    pq.write_table(pa.table({name: values}), directory / "log.parquet")
    table = open_table(directory / "log.parquet", [name])
    inferred = infer_value_formats(table, {name: config})[name]
    return inferred.parse_as, inferred.date_order


@pytest.mark.parametrize(
    ("values", "config", "expected"),
    [
        (["a", "b1", None], CATEGORICAL, "text"),
        ([1, 2, 1_773_523_805_123], CATEGORICAL, "number"),
        ([None, None], CATEGORICAL, "text"),
        (["007", "7"], CATEGORICAL, "number"),
        (["2024-13-45", "2024-03-14"], CATEGORICAL, "text"),
        (["1.2.10", "1.1.10"], CATEGORICAL, "text"),
        (["01234", "98765", ""], CATEGORICAL, "padded-integer"),
        (["012", "00345", "6789"], CATEGORICAL, "padded-integer"),
        (["01234", "SW1A 1AA", "98765"], CATEGORICAL, "padded-integer"),
        (["012", "00345"] * 10_000 + ["12"], CATEGORICAL, "number"),
        (["12", "345"] * 10_000 + ["0678"], CATEGORICAL, "padded-integer"),
        (["1.1", "1.10", "1.2"], CATEGORICAL, "version"),
        (["1.10", "1.2.3"], CATEGORICAL, "version"),
        (["2.50", "1.25\u00a0", "3.00", "none"], CATEGORICAL, "number"),
        (["1.1", "1.2"], CATEGORICAL, "text"),
        ([Decimal("2.50"), Decimal("1.00")], CATEGORICAL, "number"),
        ([0.1, float(np.float32(0.1)), 1e-05], CATEGORICAL, "number"),
        ([37.7749291, 37.7749292], CATEGORICAL, "float64"),
        ([[0.5], [1.25, None]], ListConfig(), "number"),
        (["a:0.50|b:0.25", "7:0.1"], ListConfig(separator="|", weighted=True), "text"),
        (["2026-03-14|2026-03-15"], ListConfig(separator="|"), "time"),
        ([date(2026, 3, 4)], CATEGORICAL, "time"),
        (["2026-03-04 10:00:00", "unknown", "-1"], CATEGORICAL, "time"),
        ([1_773_523_805_000], CATEGORICAL, "time"),
        ([None] * 300 + [datetime(2026, 3, 4, 5)], NUMERIC, "time"),
        ([1_773_523_805_123], NUMERIC, "time"),
        ([-86_400_000, 864_000_000], NUMERIC, "time"),
        ([1.5, 2026], NUMERIC, "number"),
        (["1.1", "1.10"], CategoricalConfig(parse_as="number"), "number"),
    ],
)
def test_values_determine_parse_as(tmp_path, values, config, expected):
    assert infer_format(tmp_path, values, config) == (expected, None)


@pytest.mark.parametrize("text", ["x,y\n1.1,a\n1.25,b\n", "x;y\n1,50;a\n1,25;b\n"])
def test_fractions_in_delimited_text_are_numbers(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    table = open_table(tmp_path / "log.csv", ["x"])
    assert infer_value_formats(table, {"x": CATEGORICAL})["x"].parse_as == "number"


def test_type_inference_ignores_no_break_spaces(tmp_path):
    lines = [f"{index % 2},{index}.5\u00a0\n" for index in range(40)]
    (tmp_path / "log.csv").write_text("y,x\n" + "".join(lines), encoding="utf-8")
    assert infer_features(open_table(tmp_path / "log.csv", ["y"]), "y")["x"].config == NUMERIC


def test_version_name_keeps_trailing_zeros_significant(tmp_path):
    assert infer_format(tmp_path, ["1.1", "1.2"], name="appVersion") == ("text", None)
    assert infer_format(tmp_path, ["1.10", "1.11"], name="os") == ("version", None)
    assert infer_format(tmp_path, [1.1, 1.2], name="os") == ("number", None)


@pytest.mark.parametrize(
    ("early_value", "late_value", "expected"),
    [
        ("1.1", "1.10", ("version", None)),
        ("3/4/2026", "3/14/2026", ("time", "month-first")),
        ("3/4/2026", "14/4/2026", ("time", "day-first")),
        ("3/4/2026", "3/5/2026", ("time", None)),
        (None, "2026-03-04", ("time", None)),
    ],
)
def test_late_rows_decide_ambiguous_column(tmp_path, early_value, late_value, expected):
    assert infer_format(tmp_path, [early_value] * 2 * CHUNK_ROW_COUNT + [late_value]) == expected
