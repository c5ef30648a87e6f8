"""A pure-Python reference implementation of the encoder: the test oracle for the compiled one."""

import math
import re
import struct
from bisect import bisect_right

import xxhash

from ctrserve.features.schema import FLOAT32_MAX, Buckets, CategoryList, Numeric


class InvalidValueError(Exception):
    pass


def parse_category(value):
    """Return the category as text, as a float if it is fractional, or None if it is missing."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if math.isnan(value):
            return None
        if abs(value) >= 2**53:
            raise InvalidValueError
        return str(int(value)) if value.is_integer() else value
    if isinstance(value, int):
        return str(value)
    if value in (None, "", "nan", "NaN"):
        return None
    if not isinstance(value, str):
        raise InvalidValueError
    if value in ("True", "TRUE", "False", "FALSE"):
        return value.lower()
    if integer_match := re.fullmatch(r"(-?(?:0|[1-9][0-9]*))\.0+", value):
        return str(int(integer_match[1]))
    if re.fullmatch(r"-?[0-9]\.[0-9]*[eE]\+[0-9]+ *", value) and abs(float(value)) >= 2**53:
        raise InvalidValueError
    digits = re.sub(r"\D", "", value).lstrip("0")
    if re.fullmatch(r"-?(0|[1-9][0-9]*)\.[0-9]*[1-9]", value) and len(digits) <= 17:
        return float(value)
    return value


def parse_number(value):
    if value is None or value == "":
        return None
    if isinstance(value, bool | list | dict):
        raise InvalidValueError
    if isinstance(value, str) and (not value.isascii() or "_" in value):
        raise InvalidValueError
    try:
        result = float(value)
    except ValueError, OverflowError:
        raise InvalidValueError from None
    if abs(result) > FLOAT32_MAX:
        raise InvalidValueError
    return None if math.isnan(result) else result


def compute_key(category):
    if isinstance(category, float):
        return xxhash.xxh64_intdigest(struct.pack("<d", category), seed=1) >> 1
    return xxhash.xxh64_intdigest(category.encode()) >> 1


def _get_table_row(feature, vocabulary, category):
    if category is None:
        return feature.missing_row
    if feature.hashed:
        return 2 + compute_key(category) % (feature.size - 2)
    return vocabulary.get(category, feature.unknown_row)


def encode_value(feature, vocabulary, value):
    """Return the scaled number, or the row indices in the feature's embedding table."""
    if isinstance(feature, Numeric):
        x = feature.fill if parse_number(value) is None else parse_number(value)
        x = math.copysign(math.log1p(abs(x)), x) if feature.log else x
        clip_min, clip_max = feature.clip or (-math.inf, math.inf)
        return min(max((x - feature.shift) / feature.scale, clip_min), clip_max)
    if isinstance(feature, Buckets):
        x = parse_number(value)
        return [
            feature.missing_row if x is None else feature.rows[bisect_right(feature.boundaries, x)]
        ]
    if not isinstance(feature, CategoryList):
        return [_get_table_row(feature, vocabulary, parse_category(value))]
    items = value.split(feature.separator) if isinstance(value, str) else value
    categories = [parse_category(item) for item in (items if isinstance(items, list) else [items])]
    categories = [item for item in categories if item is not None] or (
        [] if isinstance(value, list) else [None]
    )
    categories = (
        categories[: feature.max_length]
        if feature.keep == "first"
        else categories[-feature.max_length :]
    )
    padding = [feature.padding_row] * (feature.max_length - len(categories))
    return [_get_table_row(feature, vocabulary, item) for item in categories] + padding
