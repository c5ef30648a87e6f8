"""The parse plan: a record for each column, with its options in the form that kernels read."""

from collections.abc import Sequence

import numpy as np

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.custom_rules import HASH_FUNCTIONS, HASH_SIGNS, parse_custom_value
from ctrserve.features.kernels.intrinsics import compile_callback
from ctrserve.features.kernels.lowercase import build_lowercase_table
from ctrserve.features.kernels.unicode import build_unicode_table
from ctrserve.features.parsed_values import (
    CATEGORY,
    DAY_FIRST,
    DECIMAL,
    FLOAT32,
    HASH,
    LIST,
    LOWERCASE,
    MAX_TEXT_BYTES,
    MONTH_FIRST,
    NORMALIZE,
    NUMBER,
    RETAIN_TEXT,
    STRIP_ZEROS,
    TIME,
    TRIM,
    VERSION,
    WEIGHTED,
    ParsePlan,
    make_column_slots,
)
from ctrserve.features.schema import MAX_SEPARATOR_BYTES, RETAINED_TEXT_WIDTH, Column
from ctrserve.features.value_rules import parse_special_text

_TYPE_CODES = {"categorical": CATEGORY, "numeric": NUMBER, "list": LIST}
_RULES_BY_OPTION = {
    None: 0,
    "text": NORMALIZE,
    "version": NORMALIZE | VERSION,
    "padded-integer": NORMALIZE | STRIP_ZEROS,
    "number": NORMALIZE | DECIMAL | FLOAT32,
    "float64": NORMALIZE | DECIMAL,
    "time": NORMALIZE | TIME,
    "month-first": MONTH_FIRST,
    "day-first": DAY_FIRST,
}
_COMMON_FIELDS = [
    ("value_type", "i8"),
    ("offset", "i8"),  # of the column's first element in a row, in bytes
    ("width", "i8"),
    ("max_magnitude", "f8"),
    ("separator", "i8"),  # UTF-8 bytes, little-endian
    ("separator_length", "i8"),
    ("rules", "i8"),
    ("special_text_callback", "i8"),  # of `parse_special_text` or `parse_custom_value`
    ("unicode_table", "i8"),  # its address, if the column has the rule NORMALIZE
    ("default_address", "i8"),  # of the parsed values of the column's default, or 0
    ("optional", "?"),
    ("keep_last", "?"),
    ("has_numbers", "?"),  # its values, or the items of its lists, are numbers
    ("is_vector", "?"),
]
_CUSTOM_FIELDS = [
    ("hashes_integers", "?"),
    ("hash_function", "i8"),
    ("hash_sign", "i8"),
    ("seed", "i8"),
    ("bucket_count", "i8"),
    ("integer_bytes", "i8"),
    ("key_callback", "i8"),  # the address of `parse_special_text`
    ("lowercase_table", "i8"),
    ("text_offset", "i8"),  # of the next field, in the record
    ("text", f"S{8 * RETAINED_TEXT_WIDTH}"),  # the last parsed text, under the rule RETAIN_TEXT
]
_PLAN_DTYPE = np.dtype([*_COMMON_FIELDS, *_CUSTOM_FIELDS], align=True)
_INTEGER_BYTES = {"text": 0, "int32": 4, "int64": 8}


def make_parse_plan(columns: Sequence[Column]) -> ParsePlan:
    """Convert `columns` to a record array that kernels can read."""
    plan = np.zeros(len(columns), _PLAN_DTYPE)
    records = []
    for column, slot in zip(columns, make_column_slots(columns).values(), strict=True):
        rules = _compute_rules(column)
        separator = column.separator.encode()
        if column.value_type == "list" and not 1 <= len(separator) <= MAX_SEPARATOR_BYTES:
            raise UserError(
                f"{format_value(column.name)}: separator must be 1 to {MAX_SEPARATOR_BYTES} bytes,"
                f" got {format_value(column.separator)}"
            )
        if column.max_length < 1:
            raise UserError(
                f"{format_value(column.name)}: max_length must be at least 1,"
                f" got {column.max_length}"
            )
        records.append(
            (
                _TYPE_CODES[column.value_type],
                8 * slot.start,
                column.max_length,
                column.max_magnitude,
                int.from_bytes(separator.ljust(8, b"\0"), "little", signed=True),
                len(separator),
                rules,
                compile_callback(parse_special_text, _PLAN_DTYPE),
                build_unicode_table().ctypes.data if rules & NORMALIZE else 0,
                0,
                column.optional,
                column.keep == "last",
                column.value_type == "numeric" or column.is_vector,
                column.is_vector,
            )
        )
    plan[[name for name, _ in _COMMON_FIELDS]] = records
    for record, column in zip(plan, columns, strict=True):
        if record["rules"] & (LOWERCASE | HASH | RETAIN_TEXT):
            _set_custom_fields(record, column)
    return plan


def compute_bucket(column: Column, text: str) -> int:
    """Return the parsed value of `text`, which may be empty, in a column that has a hash."""
    buffer = np.frombuffer(text.encode(), np.uint8)[:MAX_TEXT_BYTES]
    return parse_custom_value(make_parse_plan([column])[0], buffer.ctypes.data, len(buffer))


def _set_custom_fields(record: np.void, column: Column) -> None:
    record["key_callback"] = record["special_text_callback"]
    record["special_text_callback"] = compile_callback(parse_custom_value, _PLAN_DTYPE)
    record["text_offset"] = _PLAN_DTYPE.fields["text"][1]  # type: ignore[index]
    if column.lowercase:
        record["lowercase_table"] = build_lowercase_table().ctypes.data
    if column.hash:
        record["hashes_integers"] = column.hash.takes_integers
        record["hash_function"] = HASH_FUNCTIONS.index(column.hash.function)
        record["hash_sign"] = HASH_SIGNS.index(column.hash.sign)
        record["seed"] = column.hash.seed % 2**32
        record["bucket_count"] = column.hash.bucket_count
        record["integer_bytes"] = _INTEGER_BYTES[column.hash.input]


def _compute_rules(column: Column) -> int:
    rules = _RULES_BY_OPTION[column.parse_as] | _RULES_BY_OPTION[column.date_order]
    rules |= (
        LOWERCASE * column.lowercase | HASH * bool(column.hash) | RETAIN_TEXT * column.retains_text
    )
    return rules | TRIM * column.trimmed | WEIGHTED * column.weighted
