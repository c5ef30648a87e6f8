"""The value rules of a trained model: which representations are equivalent, and which are errors."""

import unicodedata
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ctrserve import FeatureError, UserError
from ctrserve.common.errors import format_value
from ctrserve.features.kernels.unicode import MAX_EXPANSION
from ctrserve.features.parsed_values import MAX_TEXT_BYTES, MISSING
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Categorical, Column, Schema

INSTANT = datetime(2026, 3, 14, 21, 30, 5)
EPOCH_MS = 1_773_523_805_000
EPOCH = datetime(1970, 1, 1)


def parse_value(value, parse_as="text", value_type="categorical", **options):
    """Return the parsed values of a Python value, or of an Arrow array of one element."""
    if value_type == "list":
        options = {"separator": ",", "max_length": 3} | options
    parser = Parser([Column("x", value_type, trimmed=True, parse_as=parse_as, **options)])
    column = value if isinstance(value, pa.Array) else [value]
    return tuple(parser.parse_features({"x": column})[0].tolist())


ISO_INSTANTS = [
    INSTANT,
    INSTANT.replace(tzinfo=UTC),
    INSTANT.replace(tzinfo=UTC, microsecond=7).astimezone(timezone(timedelta(hours=-7))),
    pd.Timestamp(INSTANT),
    pd.Timestamp(INSTANT, tz="UTC").tz_convert("Asia/Kolkata"),
    np.datetime64(INSTANT, "ns"),
    *(pa.array([INSTANT], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
    pa.array([INSTANT], pa.timestamp("us", "America/St_Johns")),
    "2026-03-14T21:30:05",
    "2026-03-14 21:30:05.000000000",
    "2026-03-14T21:30:05.000Z",
    "2026-03-15 03:00:05+05:30",
    "2026-03-14 22:30:05+01",
    "2026-03-14\u00a021:30:05 UTC",
    EPOCH_MS,
]
EQUIVALENT_VALUES = [
    ("text", ["Élm ton", "E\u0301lm\u00a0ton", "\u00a0Élm\u202fton \u3000", "Élm ton".encode()]),
    ("text", ["한글", unicodedata.normalize("NFD", "한글")]),
    ("text", ["ệ", "e\u0323\u0302", "e\u0302\u0323", "ê\u0323"]),
    ("text", [None, "\u00a0", "\u00a0nan", pd.NaT, np.datetime64("NaT", "s")]),
    ("text", [True, "TRUE\u00a0"]),
    ("text", [7, "7\u00a0", "\u00a07.0", "7e+00", Decimal("7.00")]),
    ("text", [1e-05, "1e-05", "1E-5", "0.00001", "1.0e-05", np.float32(1e-05)]),
    ("text", [-1e-05, "-1e-05"]),
    ("text", [2.5, "2.5", Decimal("2.50"), pa.array([Decimal("2.50")])]),
    ("text", [0.1, np.float32(0.1), float(np.float32(0.1)), "0.10000000149011612"]),
    ("text", [2**70, Decimal(2**70), Decimal(f"{2**70}.00")]),
    ("text", ISO_INSTANTS),
    ("text", [date(2026, 3, 14), "2026-03-14", "2026-03-14 00:00:00", np.datetime64("2026-03-14")]),
    ("number", [2.5, "2.50", "2.500000000000000000e+00", "2.5E0"]),
    ("number", [0.1, np.float32(0.1), "0.100000001", 0.1000000015, ".1", "0.100000000000000000"]),
    ("number", [0, "0E-9", "-0.00"]),
    ("padded-integer", ["00123", "123", 123, 123.0, "\u00a00123"]),
    ("time", [*ISO_INSTANTS, str(EPOCH_MS), float(EPOCH_MS), EPOCH_MS * 1000, EPOCH_MS * 10**6]),
    ("time", [INSTANT, "3/14/2026 9:30:05 PM", "3/14/26, 9:30:05\u202fpm", "14.03.2026 21:30:05"]),
    ("time", [pa.array([date(2026, 3, 14)]), "3/14/2026", "14/03/2026", "2026/3/14", "14-03-2026"]),
    ("time", ["2026-04-04", "4/4/2026", "4/4/2026 12:00 AM"]),
    ("time", ["1970-01-20", 19 * 86_400_000]),
    ("time", ["09:30:00", "9:30 AM", pa.array([34_200_000_000], pa.time64("us"))]),
    ("time", [None, "NaT", "0000-00-00", float("nan")]),
]


@pytest.mark.parametrize(("parse_as", "values"), EQUIVALENT_VALUES)
@pytest.mark.parametrize("value_type", ["categorical", "list"])
def test_equivalent_values_have_same_key(parse_as, values, value_type):
    separator = {"separator": "|"} if value_type == "list" else {}
    keys = [parse_value(value, parse_as, value_type, **separator) for value in values]
    assert keys == [keys[0]] * len(values)


@pytest.mark.parametrize(
    ("parse_as", "values"),
    [
        ("text", ["1.1", "1.10", "1e5", 100000, "007", 7, "é", "e", "É", "ﬁ", "fi", "a b", "ab"]),
        (
            "text",
            ["2026-03-14", "2026-03-14T00:00:00.001", "3/14/2026", "2026-02-30", "2026-03-02"],
        ),
        ("version", ["1.1", "1.10", "1.100", "1.1.0", 1]),
        ("float64", [37.7749291, 37.7749292]),
        ("time", ["unknown", "never", -1, 0, None]),
    ],
)
def test_distinct_values_have_distinct_keys(parse_as, values):
    assert len({parse_value(value, parse_as) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ("3/4/2026", {"parse_as": "time"}, "month or the day first"),
        ("14/3/2026", {"parse_as": "time", "date_order": "month-first"}, "opposite order"),
        ("3/14/2026", {"parse_as": "time", "date_order": "day-first"}, "opposite order"),
        *(
            (value, {"parse_as": "time"}, "expected a date or a time")
            for value in ("14-Mar-26", "2026-02-29", "2026-03-14 24:00", "2026-03-14x10:00")
        ),
        *(
            (value, {"parse_as": "time"}, "epoch milliseconds")
            for value in (EPOCH_MS // 1000, 20260314, "46095", "1.77352E+12", float("inf"))
        ),
        (1.1, {"parse_as": "version"}, "send it as text"),
        ("6.40218E+11", {}, "spreadsheet rounded"),
        ("1e+16", {}, "too large"),
        ("2026-03-14", {"parse_as": "number", "value_type": "numeric"}, "expected a number"),
        (pd.Timestamp(INSTANT), {"parse_as": "number", "value_type": "numeric"}, "a number"),
        ("7.6\u200b8", {"value_type": "numeric"}, r'got "7.6\\u200b8"'),
    ],
)
def test_ambiguous_value_raises_error_with_cause(value, options, message):
    with pytest.raises(FeatureError, match=message):
        parse_value(value, **options)


def test_date_order_resolves_ambiguous_date():
    assert parse_value("3/4/2026", "time", date_order="month-first") == parse_value("2026-03-04")
    assert parse_value("3/4/2026", "time", date_order="day-first") == parse_value("2026-04-03")


def test_numeric_feature_accepts_no_break_spaces_and_times():
    assert parse_value("\u202f7.68\u00a0", "number", "numeric") == parse_value(
        7.68, None, "numeric"
    )
    assert parse_value("\u00a0", "number", "numeric") == (MISSING,)
    expected = parse_value(EPOCH_MS, None, "numeric")
    assert {parse_value(value, "time", "numeric") for value in ISO_INSTANTS} == {expected}


@pytest.mark.parametrize(
    ("text", "separator"), [("a\u00a0é b", " "), ("a,\u202fe\u0301, b", ", "), ("a、é、b", "、")]
)
def test_separator_space_matches_any_space(text, separator):
    expected = parse_value(["a", "é", "b"], value_type="list")
    assert parse_value(text, value_type="list", separator=separator) == expected


@pytest.mark.parametrize(
    "value", ["p1:0.5,a:b,7:1e-05", ["p1 :2", "a:b:1\u00a0", 7], "p1,a:b:-3,7.0:1"]
)
def test_weighted_list_keeps_ids(value):
    expected = parse_value(["p1", "a:b", 7], value_type="list")
    assert parse_value(value, value_type="list", weighted=True) == expected


def test_column_without_parse_as_compares_text_verbatim():
    texts = ["é", "e\u0301", "a\u00a0", "1e-05", "2.50", "2026-03-14 00:00:00", "6.40218E+11"]
    expected = [(xxhash.xxh64_intdigest(text.encode()) >> 1,) for text in texts]
    assert [parse_value(text, None) for text in texts] == expected
    assert parse_value(Decimal("2.50"), None) == parse_value("2.50", None)
    with pytest.raises(FeatureError, match="expected a category"):
        parse_value(pd.Timestamp(INSTANT), None)
    with pytest.raises(UserError, match="only to a model that ctrserve trains"):
        Schema(features=(Categorical(name="x", size=2, parse_as="text"),))


def compute_normalized_key(text):
    characters = unicodedata.normalize("NFD", text)
    normalized = "".join(" " if unicodedata.category(c) == "Zs" else c for c in characters)
    return xxhash.xxh64_intdigest(normalized.encode()) >> 1


@settings(max_examples=300)
@given(st.text(st.characters(categories=["Mn", "Mc", "Zs", "Ll", "Lo", "So"]), max_size=12))
@example("\u0f74\u0f73\u0344\u0323\U0001d160\u0334")
@example("ΐ" * (MAX_TEXT_BYTES // 2 - 1))
def test_key_is_hash_of_unicode_decomposition(text):
    assert parse_value(f"<{text}>") == (compute_normalized_key(f"<{text}>"),)


def test_every_character_normalizes_within_buffer():
    characters = [chr(n) for n in range(0x80, 0x30100) if unicodedata.category(chr(n)) != "Cs"]
    assert all(unicodedata.is_normalized("NFD", chr(n)) for n in range(0x30000, 0x110000))
    expansions = (
        len(unicodedata.normalize("NFD", c).encode()) / len(c.encode()) for c in characters
    )
    assert max(expansions) == MAX_EXPANSION
    texts = ["<" + "x".join(characters[n : n + 99]) + ">" for n in range(0, len(characters), 99)]
    parser = Parser([Column("x", "categorical", parse_as="text")])
    keys = parser.parse_features({"x": texts})[:, 0]
    assert keys.tolist() == list(map(compute_normalized_key, texts))


@settings(max_examples=200)
@given(st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30)), st.integers(-720, 840))
def test_time_has_key_of_its_epoch_milliseconds(instant, offset_minutes):
    expected = parse_value((instant - EPOCH) // timedelta(milliseconds=1))
    local_time = instant.replace(tzinfo=UTC).astimezone(timezone(timedelta(minutes=offset_minutes)))
    for value in (instant, local_time, str(local_time), pa.array([instant])):
        assert parse_value(value) == parse_value(value, "time") == expected


def test_absent_key_takes_default_and_null_stays_missing():
    columns = [
        Column("clicks", "numeric", True, default=0),
        Column("tags", "list", True, 2, ",", default=("a", "b")),
        Column("ad", "categorical"),
    ]
    parse = Parser(columns).parse_features
    expected = parse([{"clicks": 0, "tags": "a,b", "ad": 1}])
    for data in ([{"ad": 1}], {"ad": [1]}, pa.table({"ad": [1]}), pd.DataFrame({"ad": [1]})):
        np.testing.assert_array_equal(parse(data), expected)
    assert parse([{"ad": 1, "clicks": None}])[0, 0] == MISSING
    assert parse([{"ad": 1}], {"clicks": 2})[0, 0] == np.float64(2).view(np.int64)
    with pytest.raises(UserError, match=r"features\.clicks\.default: expected a number"):
        Parser([Column("clicks", "numeric", True, default="none")])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("7.68\u00a0", r'"7.68\u00a0"'),
        ("\ufeffid\u200b\x7f\u3164", r'"\ufeffid\u200b\u007f\u3164"'),
        ('é "日本"\t\\', r'"é \"日本\"\t\\"'),
    ],
)
def test_message_shows_invisible_character_as_escape(value, expected):
    assert format_value(value) == expected
