"""Tests of the compiled encoder against the reference encoder and the documented examples."""

import datetime
import decimal
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrserve import FeatureError, UserError
from ctrserve.features.encoder import MISSING_COUNTS, UNKNOWN_COUNTS, Encoder
from ctrserve.features.schema import NO_ROW, Buckets, Categorical, CategoryList, Numeric, Schema
from ctrserve.features.vocabulary import Vocabulary, compute_category_keys
from tests.support import reference_encoder

CATEGORIES = [
    "a",
    "b",
    "é",
    "0",
    "1",
    "-1",
    "12",
    "012",
    "true",
    "false",
    2.5,
    "1.10",
    str(2**64 + 1),
]
SCHEMA = Schema(
    features=(
        Categorical(name="id", size=2 + len(CATEGORIES)),
        Categorical(name="hashed", size=100_003, hashed=True),
        Numeric(name="scaled", fill=3, shift=1, scale=2, clip=(-5, 5)),
        Numeric(name="logged", log=True, encoding="embedding"),
        Buckets(name="band", source="scaled", size=6, boundaries=(-1, 0, 2.5), rows=(5, 2, 4, 3)),
        CategoryList(name="first", size=2 + len(CATEGORIES), max_length=3),
        CategoryList(
            name="last",
            size=99,
            hashed=True,
            max_length=3,
            keep="last",
            separator="→|",
            padding_row=1,
        ),
    )
)
TABLE_ROWS = {category: row for row, category in enumerate(CATEGORIES, 2)}
ENCODER = Encoder(
    SCHEMA,
    Vocabulary.build(
        SCHEMA,
        dict.fromkeys(["id", "first"], (compute_category_keys(CATEGORIES), [*TABLE_ROWS.values()])),
    ),
)
NULL_ROW = {column.name: None for column in SCHEMA.get_columns()}

LITERALS = [
    *CATEGORIES,
    "",
    "nan",
    "NaN",
    "NA",
    "True",
    "TRUE",
    "FALSE",
    "tRUE",
    "12.0",
    "-0.0",
    "2.5",
]
TEXT = (
    st.sampled_from([str(literal) for literal in LITERALS])
    | st.text("0012.-+e ", max_size=7)
    | st.from_regex(r"-?[0-9]{1,18}\.[0-9]{1,9}", fullmatch=True)
    | st.text(st.characters(codec="utf-8", min_codepoint=33), max_size=70)
)
INTEGERS = st.integers(-2, 13) | st.integers(-(2**63), 2**63 - 1)
FLOATS = st.sampled_from([2.5, 12.0, -0.0, 2.0**53 - 1]) | st.floats(-1e6, 1e6) | st.floats()
SCALARS = st.none() | st.booleans() | TEXT | INTEGERS | st.integers(2**63, 2**65) | FLOATS
DELIMITED_TEXT = st.builds(str.join, st.sampled_from([",", "→|", "|"]), st.lists(TEXT, max_size=8))
VALUES = SCALARS | DELIMITED_TEXT | st.lists(SCALARS, max_size=20) | st.sampled_from([{}, [[]]])


def encode_with_reference(name, values):
    """Return the tensors for rows with only column `name` set, or the first rejected row's index."""
    layout = ENCODER.layout
    ids, numbers = np.empty((len(values), layout.id_width)), np.empty((len(values), 2), np.float32)
    for index, value in enumerate(values):
        for feature in SCHEMA.features:
            try:
                result = reference_encoder.encode_value(
                    feature, TABLE_ROWS, value if feature.column == name else None
                )
            except reference_encoder.InvalidValueError:
                return index
            if isinstance(feature, Numeric):
                numbers[index, layout.number_slots[feature.name]] = result
            else:
                first_id = layout.table_rows[feature.name].start
                joint_ids = [0 if row == NO_ROW else first_id + row for row in result]
                ids[index, layout.id_slots[feature.name]] = joint_ids
    return ids, numbers


def assert_matches_reference(name, values, data, context=None):
    expected = encode_with_reference(name, values)
    if isinstance(expected, int):
        with pytest.raises(FeatureError) as exc_info:
            ENCODER.encode_features(data, context)
        assert (exc_info.value.column, exc_info.value.row) == (name, expected)
    else:
        ids, numbers = ENCODER.encode_features(data, context)
        np.testing.assert_array_equal(ids, expected[0])
        np.testing.assert_allclose(numbers, expected[1], rtol=1e-6, atol=1e-37)


def make_null_context(name):
    return {other: None for other in NULL_ROW if other != name}


@pytest.mark.parametrize("name", NULL_ROW)
@settings(max_examples=250)
@given(values=st.lists(VALUES, min_size=1, max_size=2))
def test_python_values_match_reference_encoder(name, values):
    assert_matches_reference(name, values, [NULL_ROW | {name: value} for value in values])
    assert_matches_reference(name, values, {name: values}, make_null_context(name))


ARROW_TYPES = [
    (TEXT | DELIMITED_TEXT, pa.string()),
    (TEXT, pa.large_string()),
    (TEXT, pa.string_view()),
    (TEXT, pa.dictionary(pa.int8(), pa.string())),
    (TEXT, pa.dictionary(pa.uint32(), pa.large_string())),
    (INTEGERS, pa.int64()),
    (st.integers(0, 2**64 - 1), pa.uint64()),
    (st.integers(-(2**31), 2**31 - 1), pa.int32()),
    (st.integers(-128, 127), pa.int8()),
    (FLOATS, pa.float64()),
    (st.booleans(), pa.bool_()),
    (st.none(), pa.null()),
    (st.lists(st.none() | TEXT, max_size=5), pa.list_(pa.string())),
    (st.lists(st.integers(-2, 13), max_size=5), pa.large_list(pa.int16())),
    (st.lists(INTEGERS, min_size=2, max_size=2), pa.list_(pa.int64(), 2)),
]


@pytest.mark.parametrize(
    ("items", "data_type"), ARROW_TYPES, ids=[str(data_type) for _, data_type in ARROW_TYPES]
)
@settings(max_examples=60)
@given(name=st.sampled_from(list(NULL_ROW)), data=st.data())
def test_arrow_columns_match_reference_encoder(items, data_type, name, data):
    values = data.draw(st.lists(st.none() | items, min_size=2, max_size=4))
    sliced = pa.array(values, data_type)[1:]
    assert_matches_reference(
        name, values[1:], pa.record_batch({name: sliced}), make_null_context(name)
    )


def test_category_keys_match_xxh64_at_every_length():
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcé", k=n)) for n in [*range(1, 140), 300, 30_000]]
    assert compute_category_keys(texts).tolist() == [
        reference_encoder.compute_key(text) for text in texts
    ]


@pytest.mark.parametrize(
    "equivalent_values",
    [
        [123, 123.0, "123", "123.0", np.int16(123), np.float32(123), decimal.Decimal(123), b"123"],
        [True, "true", "True", "TRUE", np.bool_(True)],
        [0.1, "0.1", np.float32(0.1), np.float64(0.1)],
        [2**53 + 1, "9007199254740993", "9007199254740993.0", np.uint64(2**53 + 1)],
        [datetime.date(2024, 5, 1), "2024-05-01", np.str_("2024-05-01")],
        [None, "", float("nan"), np.float32("nan"), pd.NA, "NaN"],
    ],
)
def test_equivalent_values_have_same_key(equivalent_values):
    assert len(set(compute_category_keys(equivalent_values))) == 1


def test_distinct_categories_have_distinct_keys():
    values = [
        "123",
        "0123",
        "123 ",
        "+123",
        "1e5",
        100000,
        "1.1",
        "1.10",
        2**53,
        2**53 + 1,
        "NA",
        None,
    ]
    assert len(set(compute_category_keys(values))) == len(values)


@pytest.mark.parametrize(
    "column",
    [
        [2.0**53],
        [np.float32(2**24)],
        np.array([2**24], np.float32),
        pd.Series([2**60, None]),
        ["\ud800"],
        ["1.669650689038738e+18"],
        ["1.23E+18"],
    ],
)
def test_parser_rejects_inexact_id(column):
    with pytest.raises(FeatureError, match=r"columns\.value\[0\]"):
        compute_category_keys(column)


def test_arrays_and_dataframes_encode_like_rows():
    rows = [NULL_ROW | {"id": 12, "scaled": 0.5, "first": ["a"]}, NULL_ROW | {"hashed": 2**60 + 1}]
    columns = {name: [row[name] for row in rows] for name in NULL_ROW}
    frame = pd.DataFrame(columns | {"hashed": pd.array(columns["hashed"], "Int64")})
    arrays = columns | {"id": np.array([12, np.nan], np.float32), "scaled": np.array([0.5, np.nan])}
    expected = ENCODER.encode_features(rows)
    for data in (frame, frame.astype({"id": "category"}), arrays, pa.table(columns), tuple(rows)):
        for actual, expected_tensor in zip(ENCODER.encode_features(data), expected, strict=True):
            np.testing.assert_array_equal(actual, expected_tensor)


def test_encoder_counts_unknown_and_missing_values_per_feature():
    counters = ENCODER.make_counters()
    rows = [NULL_ROW | {"id": "new", "scaled": 1, "first": "a,x,y", "last": []}] * 300
    ENCODER.resolve_values(ENCODER.parser.parse_features(rows), counters)
    assert (counters[UNKNOWN_COUNTS] / 300).tolist() == [1, 0, 0, 0, 0, 2, 0]
    assert (counters[MISSING_COUNTS] / 300).tolist() == [0, 1, 0, 1, 0, 0, 0]


def test_memory_mapped_vocabulary_returns_rows_per_feature(tmp_path):
    names, values = [f"c{n}" for n in range(70)], np.arange(500)
    schema = Schema(features=tuple(Categorical(name=name, size=502) for name in names))
    rows = {name: np.random.default_rng(n).permutation(500) + 2 for n, name in enumerate(names)}
    Vocabulary.build(schema, {n: (compute_category_keys(values), rows[n]) for n in names}).save(
        tmp_path
    )
    encoder = Encoder(schema, Vocabulary.load(tmp_path))
    ids = encoder.encode_features(dict.fromkeys(names, np.arange(600))).ids
    for feature_index, name in enumerate(names):
        table_rows = ids[:, feature_index] - encoder.layout.table_rows[name].start
        assert table_rows.tolist() == [*rows[name], *[0] * 100]


def test_vocabulary_rejects_duplicate_category():
    schema = Schema(features=(Categorical(name="id", size=4),))
    with pytest.raises(UserError, match="two entries"):
        Vocabulary.build(schema, {"id": (compute_category_keys(["7", "7.0"]), [2, 3])})


def test_decimal_scale_and_dictionary_encoding_preserve_keys():
    values = [0, 7, 100, -2.5, 0.25, None]
    decimals = pa.array([v and decimal.Decimal(str(v)) for v in values], pa.decimal128(38, 9))
    views = pa.array([None if v is None else str(v) for v in values], pa.string_view())
    from_polars = pa.DictionaryArray.from_arrays(pa.array(range(6), pa.uint32()), views)
    for column in (decimals, from_polars):
        assert compute_category_keys(column).tolist() == compute_category_keys(values).tolist()
