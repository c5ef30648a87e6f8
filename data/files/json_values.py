"""Conversion of a chunk's raw values to equivalent JSON values and strings."""

import math
from typing import Any

import pyarrow as pa

from ctrserve.features.readers.msgpack import NOT_SENT


def to_json_values(column: Any) -> list[Any]:
    """Convert a column to JSON values. Null, NaN and an absent key all become None."""
    if isinstance(column, list):
        return [_to_json_value(value) for value in column]
    values: list[Any] = _cast_to_json_type(column).to_pylist()
    if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
        return to_json_values(values)
    return values


def to_distinct_json_values(column: Any) -> list[Any]:
    """Convert a column like `to_json_values`, dropping duplicates if it is a flat Arrow array."""
    if isinstance(column, list) or pa.types.is_nested(column.type):
        return to_json_values(column)
    return to_json_values(_cast_to_json_type(column).unique())


def to_text_items(column: Any) -> tuple[pa.Array, bool]:
    """Return a column's distinct scalars and list items as text, and whether any has a float type.

    A decimal counts as a float. Nested objects and binary values are omitted.
    """
    if isinstance(column, list):
        items = [
            item for value in column for item in (value if isinstance(value, list) else (value,))
        ]
        item_types = set(map(type, items))
        texts = {str(item) for item in items if type(item) in (str, int, float)}
        encoded_texts = [text.encode(errors="replace") for text in texts]
        return pa.array(encoded_texts, pa.large_string()), float in item_types
    dtype = getattr(column.type, "value_type", column.type)
    has_float_type = pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
    values = _cast_to_json_type(column)
    values = values.flatten() if pa.types.is_large_list(values.type) else values
    if pa.types.is_nested(values.type) or pa.types.is_large_binary(values.type):
        values = pa.array([], pa.large_string())
    return values.unique().drop_null().cast(pa.large_string()), has_float_type


def has_binary_values(column: Any) -> bool:
    """Return True if `column` contains bytes that are not UTF-8, which JSON cannot represent."""
    if isinstance(column, list) or column.type == pa.string() or pa.types.is_primitive(column.type):
        return False
    dtype = _cast_to_json_type(column).type
    return bool(getattr(dtype, "value_type", dtype) == pa.large_binary())


def format_scalar(value: Any) -> str:
    """Format a JSON scalar as a CSV field."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return to_json_values(value)
    return None if value is NOT_SENT or (isinstance(value, float) and math.isnan(value)) else value


def _cast_to_json_type(column: pa.Array) -> pa.Array:
    dtype, types = column.type, pa.types
    if isinstance(dtype, pa.BaseExtensionType):
        return _cast_to_json_type(column.storage)
    if types.is_dictionary(dtype):
        return _cast_to_json_type(column.dictionary_decode())
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        lists = column.cast(pa.large_list(dtype.value_type))
        lists = pa.concat_arrays([lists])  # the `values` of a slice are those of its parent array
        items = _cast_to_json_type(lists.values)
        return pa.LargeListArray.from_arrays(lists.offsets, items, mask=lists.is_null())
    if types.is_float32(dtype):  # through a string, so that float32 0.1 becomes float64 0.1
        return column.cast(pa.string()).cast(pa.float64())
    json_type_predicates = (types.is_integer, types.is_floating, types.is_boolean, types.is_nested)
    if any(predicate(dtype) for predicate in json_type_predicates):
        return column
    try:
        return column.cast(pa.large_string())
    except pa.ArrowInvalid:  # bytes that are not UTF-8
        return column.cast(pa.large_binary())
