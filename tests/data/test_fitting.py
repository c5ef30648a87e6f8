"""Feature type inference, encoder fitting and the spilled log."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from ctrserve.common.errors import UserError
from ctrserve.data.files.loader import open_table, read_rows
from ctrserve.data.fitting import spill
from ctrserve.data.fitting.encoder_builder import KeyCounter
from ctrserve.data.fitting.feature_config import ListConfig
from ctrserve.data.fitting.numeric_transforms import fit_bucket_boundaries, fit_scaling
from ctrserve.data.fitting.type_inference import infer_features, infer_list_lengths
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column

ROW_COUNT = 6000


def write_table(directory, columns, name="log.csv"):
    write_file = pyarrow.csv.write_csv if name.endswith(".csv") else pyarrow.parquet.write_table
    write_file(pa.table(columns), directory / name)
    return open_table(directory / name, ["click"])


def get_feature_types(features):
    return {name: config and config.__struct_config__.tag for name, (config, _) in features.items()}


def test_inference_is_independent_of_file_format_and_column_order(tmp_path):
    rng = np.random.default_rng(0)
    code, level = rng.integers(100, size=(2, ROW_COUNT))
    click_probability = 0.1 + 0.4 * rng.random(100)[code] + 0.004 * level
    lists = [",".join(map(str, rng.integers(9, size=n))) for n in rng.integers(4, size=ROW_COUNT)]
    cases = {
        "": (np.arange(ROW_COUNT), None),
        "index": (np.arange(ROW_COUNT), None),
        "level_0": (rng.permutation(ROW_COUNT), None),
        "Unnamed: 0.1": (code, None),
        "blank": (pa.nulls(ROW_COUNT, pa.string()), None),
        "request": ([f"r{n}" for n in range(ROW_COUNT)], None),
        "userId": (rng.integers(10**6, size=ROW_COUNT) // 500, "categorical"),
        "code_of_kind": (code, "categorical"),
        "level": (level, "numeric"),
        "visits": (rng.geometric(0.05, ROW_COUNT), "numeric"),
        "hour": (pa.array(level % 24 * 1.0, mask=code == 0), "categorical"),
        "padded": ([f" {n} " for n in level], "numeric"),
        "ratio": (rng.random(ROW_COUNT), "numeric"),
        "postcode": ([f"{n:03}" for n in level], "categorical"),
        "city": ([f"Town {n}, Land" for n in code], "categorical"),
        "tags": (lists, "list"),
        "shown_at": ((1_800_000_000 + level * 7).astype("datetime64[s]"), None),
        "iso": ([f"2026-03-01T10:{n // 60:02}:{n % 60:02}.5+01:00" for n in level], None),
        "day": ((level * 86_400).astype("datetime64[s]").astype(str), "categorical"),
    }
    columns = {name: values for name, (values, _) in cases.items()}
    columns["click"] = rng.random(ROW_COUNT) < click_probability
    features = infer_features(write_table(tmp_path, columns), "click")
    feature_types = get_feature_types(features)
    assert feature_types == {name: expected_type for name, (_, expected_type) in cases.items()}
    assert features["tags"].config == ListConfig(separator=",", max_length=3)
    parquet_table = write_table(tmp_path, dict(reversed(columns.items())), "log.parquet")
    assert list(infer_features(parquet_table, "click").items()) == list(features.items())


@pytest.mark.parametrize("prices", [["3,5", "12,25", "1,5"], ["20", "1,050", "7"]])
def test_inference_rejects_numbers_with_commas(tmp_path, prices):
    table = write_table(tmp_path, {"price": prices, "click": [0, 1, 0]})
    with pytest.raises(UserError, match=r'line \d, column "price".*a number or a list'):
        infer_features(table, "click")


@pytest.mark.parametrize(
    "template", ["${}.50", "\N{MINUS SIGN}{}.5", "({}.5)", "{}.5-", "{}%", "{}.5 kg"]
)
def test_inference_rejects_high_cardinality_numbers_with_symbols_or_units(tmp_path, template):
    def infer_column(distinct_count):
        columns = {
            "x": [template.format(n % distinct_count) for n in range(200)],
            "click": [0, 1] * 100,
        }
        return infer_features(write_table(tmp_path, columns), "click")["x"]

    assert infer_column(5).config.__struct_config__.tag == "categorical"
    with pytest.raises(UserError, match=r'line 2, column "x".*a number or a category'):
        infer_column(100)


@pytest.mark.parametrize(
    "template", ["10.0.{}.1", "v1.{}", "{}.03.2024", "+49{}", "10{} AB", "ad-{}"]
)
def test_inference_classifies_digit_codes_as_categorical(tmp_path, template):
    columns = {"x": [template.format(n % 100) for n in range(200)], "click": [0, 1] * 100}
    (feature,) = infer_features(write_table(tmp_path, columns), "click").values()
    assert feature.config.__struct_config__.tag == "categorical"


def test_key_counter_matches_numpy_unique():
    rng, counter = np.random.default_rng(0), KeyCounter()
    key_arrays = [rng.integers(500, size=size) for size in (0, 0, 900, 3, 0, 40, 2000, 7)]
    for keys in key_arrays:
        counter.add_keys(keys)
    np.testing.assert_array_equal(
        counter.compute_counts(), np.unique(np.hstack(key_arrays), return_counts=True)
    )


@pytest.mark.parametrize("scale", [1e-30, 0.1, 1, 2**24, 1e30])
def test_float32_rounding_preserves_bucket_index(scale):
    boundaries = np.array(fit_bucket_boundaries(np.arange(-40, 40, 2) * float(scale), 20))
    assert len(boundaries) == 19
    adjacent_values = [np.nextafter(boundaries, direction) for direction in (-np.inf, np.inf)]
    values = np.hstack([np.arange(-41, 41) * float(scale), boundaries, *adjacent_values])
    rounded_values = values.astype(np.float32).astype(np.float64)
    assert (
        boundaries.searchsorted(values, "right") == boundaries.searchsorted(rounded_values, "right")
    ).all()


def test_scaling_applies_log_to_heavy_tails_and_ignores_outlier():
    normal_values = np.random.default_rng(0).normal(size=5000)
    assert fit_scaling(np.exp(3 * normal_values))["log"]
    fields = fit_scaling(np.append(np.linspace(0, 1, 5000), 1e38))
    assert (fields["log"], fields["shift"]) == (False, pytest.approx(0.5, abs=0.01))
    assert fields["clip"] == pytest.approx((-(3**0.5), 3**0.5), abs=0.02)


def test_splits_partition_sorted_log_into_shuffled_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_CHUNK_BYTES", 2**14)
    monkeypatch.setattr(spill, "_BLOCKS_PER_CHUNK", 128)
    numbers = np.arange(ROW_COUNT + 3)
    table = write_table(tmp_path, {"n": numbers, "click": numbers >= ROW_COUNT / 2})
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        log = spill.SpilledLog(table, Parser([Column("n", "numeric")]), "click", file, 0)
        training_chunks = list(spill.Split(log, min_key=0.5).read_chunks(np.random.default_rng(0)))
        validation_chunks = list(spill.Split(log, max_key=0.5).read_chunks())
    assert len(training_chunks) > 4
    assert all(0.3 < labels.mean() < 0.7 for _, labels in training_chunks)
    parsed_values, labels = map(
        np.concatenate, zip(*training_chunks, *validation_chunks, strict=True)
    )
    values = parsed_values.view(np.float64)[:, 0]
    np.testing.assert_array_equal(np.sort(values), numbers)
    np.testing.assert_array_equal(labels, values >= ROW_COUNT / 2)
    validation_values = values[sum(len(labels) for _, labels in training_chunks) :]
    assert len({row["n"] for row in log.sample} & set(validation_values)) == spill.SAMPLE_ROW_COUNT


@pytest.mark.parametrize("separator", [", ", " | ", "; ", ",", " "])
def test_inference_detects_list_separator_with_surrounding_spaces(tmp_path, separator):
    rng = np.random.default_rng(0)
    tags = [separator.join(rng.choice(list("abcd"), 1 + n % 3)) for n in range(100)]
    table = write_table(tmp_path, {"tags": tags, "click": [0, 1] * 50})
    assert infer_features(table, "click")["tags"].config.separator == (separator.strip() or " ")


@pytest.mark.parametrize("text", ["['a', 'b']", '["a","b"]', "['a' 'b']", "[1]", "[]"])
def test_inference_rejects_list_literals(tmp_path, text):
    table = write_table(tmp_path, {"tags": [None, text], "click": [0, 1]})
    with pytest.raises(UserError, match=r'line 3, column "tags".*printed as text'):
        infer_features(table, "click")


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_inference_resamples_initially_constant_columns(tmp_path, name):
    late_values = np.random.default_rng(0).random(500).tolist()
    columns = {
        "bid": [None] * 70_000 + late_values,
        "cpm": [0] * 70_000 + late_values,
        "one": [1] * 70_500,
    }
    table = write_table(tmp_path, columns | {"click": np.arange(70_500) % 2}, name)
    feature_types = get_feature_types(infer_features(table, "click"))
    assert feature_types == {"bid": "numeric", "cpm": "numeric", "one": "categorical"}


def test_list_length_inference_resamples_initially_empty_column(tmp_path):
    table = write_table(tmp_path, {"tags": [None] * 70_000 + ["a,b,c"], "click": [0] * 70_001})
    assert infer_list_lengths(table, {"tags": ListConfig()}, "click")["tags"].max_length == 3


def test_inference_ignores_single_word_in_integer_column(tmp_path):
    values = ["NA", *map(str, range(5))] * 10
    table = write_table(tmp_path, {"floor": values, "num_views": values, "click": [0, 1] * 30})
    feature_types = get_feature_types(infer_features(table, "click"))
    assert feature_types == {"floor": "categorical", "num_views": "numeric"}


def test_inference_ignores_binary_and_nested_parquet_columns(tmp_path):
    ids = pa.array([b"\xfe" * 16, b"\xff" * 16], pa.binary(16))
    binary = {
        "fixed": ids,
        "uuid": ids.cast(pa.uuid()),
        "bytes": [b"\xff", None],
        "binary_lists": [[b"\xff"], []],
    }
    nested = {
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
        "structs": [[{"a": 1}], None],
        "lists": [[[1]], []],
        "no_structs": pa.nulls(2, pa.struct([("a", pa.int32())])),
    }
    usable = {"large": pa.array([0, 3e7], pa.float32()), "text": [b"a", b"b"]}
    table = write_table(tmp_path, binary | nested | usable | {"click": [0, 1]}, "log.parquet")
    features = infer_features(table, "click")
    feature_types = {name: tag for name, tag in get_feature_types(features).items() if tag}
    assert feature_types == {"large": "numeric", "text": "categorical"}
    for name in binary:
        assert "binary" in features[name].reason
        with pytest.raises(UserError, match=f'column "{name}": contains binary'):
            read_rows(table, Parser([Column(name, "categorical")]), 2)


@pytest.mark.parametrize("scale", [1, 1000, 10**6, 10**9])
def test_inference_ignores_epoch_times_but_not_ids_of_their_magnitude(tmp_path, scale):
    offsets = np.random.default_rng(0).integers(10**6, size=400)
    repeated, unique = ((1_790_000_000 + n) * scale for n in (offsets % 50, offsets))
    columns = {"seen": unique, "event_ts": repeated, "shop": repeated, "order_id": unique}
    features = infer_features(write_table(tmp_path, columns | {"click": offsets % 2}), "click")
    assert [name for name in features if "epoch" in features[name].reason] == ["event_ts", "seen"]


@pytest.mark.parametrize(
    ("template", "separator", "expected_weighted"),
    [
        ("a{}", "\x02", False),
        ("a{}", "::", False),
        ("a{}:0.{}", " ", True),
        ("{}:{}", ",", True),
        ("a{}:1", "|", False),
    ],
)
def test_inference_detects_list_separator_and_weights(
    tmp_path, template, separator, expected_weighted
):
    rng = np.random.default_rng(0)
    lists = [
        separator.join(template.format(*rng.integers([5, 99])) for _ in range(1 + n % 3))
        for n in range(200)
    ]
    table = write_table(tmp_path, {"tags": lists, "click": [0, 1] * 100})
    expected = ListConfig(separator=separator, max_length=3, weighted=expected_weighted)
    assert infer_features(table, "click")["tags"].config == expected


def test_inference_rejects_ids_rounded_by_spreadsheet(tmp_path):
    table = write_table(tmp_path, {"shop": ["1204", "7.3E+13"], "click": [0, 1]})
    with pytest.raises(UserError, match=r'line 3, column "shop".*spreadsheet'):
        infer_features(table, "click")
