"""The parsing rules for one raw value, common to files, requests and the Python API.

Each public function returns a parsed value or an error code. `column` is a record of the parse plan,
whose `rules` select what is equivalent. List items are parsed as categories.
"""

import math
from typing import Any

import numpy as np

from ctrserve.features.category_keys import hash_boolean, hash_fraction, hash_integer, hash_text
from ctrserve.features.kernels.intrinsics import (
    call_callback,
    float_bits,
    jit_callback,
    jit_inline,
    jit_internal,
    load_u8,
    make_stack_allocator,
)
from ctrserve.features.kernels.text_scanning import (
    find_weight_suffix,
    has_digit,
    is_ascii,
    is_plain_text,
    load_prefix,
    parse_float_literal,
)
from ctrserve.features.kernels.time_text import convert_epoch, parse_time_text
from ctrserve.features.kernels.unicode import MAX_EXPANSION, normalize_text
from ctrserve.features.parsed_values import (
    AMBIGUOUS_VERSION,
    BOOLEAN_TAG,
    DECIMAL,
    HASH,
    INEXACT_ID,
    INVALID_TIME,
    LOWERCASE,
    MAX_TEXT_BYTES,
    MISSING,
    NORMALIZE,
    RETAIN_TEXT,
    ROUNDED_ID,
    SIGNED_TAG,
    STRIP_ZEROS,
    TIME,
    TOO_LARGE,
    TOO_LONG,
    TRIM,
    UNSIGNED_TAG,
    VERSION,
    WEIGHTED,
    WRONG_TYPE,
)

_PLUS, _MINUS, _POINT, _ZERO, _NINE, _SPACE, _LOWER_E, _UPPER_E = b"+-.09 eE"
_MAX_FLOAT_DIGITS = 17  # enough significant digits to round-trip any float64
_MIN_ROUNDED_ID = 1e11  # spreadsheets print a number of 12 digits or more with an exponent
_NOT_A_TIME = int.from_bytes(b"NaT", "little")
_VERBATIM = HASH | RETAIN_TEXT  # the rules that need each value's exact text
_NOT_A_NUMBER = -100  # neither a parsed value nor an error code
_allocate_text_buffer = make_stack_allocator(MAX_EXPANSION * MAX_TEXT_BYTES + 8)


@jit_internal
def parse_text(column: Any, address: int, length: int) -> int:
    address, length = _trim_text(column.rules, address, length)
    if length == 0:
        return MISSING
    if length > MAX_TEXT_BYTES:
        return TOO_LONG
    if not column.rules & (TIME | WEIGHTED | LOWERCASE | _VERBATIM):
        if column.has_numbers:
            return _parse_numeric_text(column, address, length)
        prefix = load_prefix(address, length)
        if is_plain_text(address, length, prefix):
            return hash_text(address, length, prefix)
    return call_callback(column.special_text_callback, column, address, length)


@jit_inline
def parse_integer(column: Any, value: int, is_unsigned: bool) -> int:
    """Parse an integer. If `is_unsigned`, `value` holds the bits of a uint64."""
    if not column.has_numbers and not column.rules & (TIME | _VERBATIM):
        return hash_integer(value, is_unsigned)
    if column.rules & _VERBATIM:
        tag = UNSIGNED_TAG if is_unsigned else SIGNED_TAG
        return call_callback(column.special_text_callback, column, value, tag)
    number = float(np.uint64(value)) if is_unsigned else float(value)
    return _parse_epoch(column, number) if column.rules & TIME else _encode_number(column, number)


@jit_inline
def parse_float(column: Any, value: float, is_float32: bool) -> int:
    """Parse a float. If `is_float32`, `value` was widened from a float32."""
    if column.has_numbers and not column.rules & TIME:
        return _encode_number(column, value)
    return _parse_special_float(column, value, is_float32)


@jit_internal
def _parse_special_float(column: Any, value: float, is_float32: bool) -> int:
    """Parse a float that is a category or a time."""
    if math.isnan(value):
        return MISSING
    if column.rules & TIME and (column.has_numbers or not is_float32):
        return _parse_epoch(column, value)
    if abs(value) >= (2.0**24 if is_float32 else 2.0**53):
        return INEXACT_ID
    if value == math.floor(value):
        if column.rules & _VERBATIM:
            return call_callback(column.special_text_callback, column, int(value), SIGNED_TAG)
        return hash_integer(int(value), False)
    if column.rules & (VERSION | _VERBATIM):
        return AMBIGUOUS_VERSION
    return hash_fraction(column.rules, value, is_float32)


@jit_internal
def parse_boolean(column: Any, value: bool) -> int:
    if column.rules & _VERBATIM:
        return call_callback(column.special_text_callback, column, 1 if value else 0, BOOLEAN_TAG)
    return WRONG_TYPE if column.has_numbers else hash_boolean(value)


@jit_internal
def parse_instant(column: Any, epoch_ms: int) -> int:
    """Parse a time. It is the same category, or the same number, as its epoch milliseconds."""
    if column.has_numbers:
        return _encode_number(column, float(epoch_ms)) if column.rules & TIME else WRONG_TYPE
    return hash_integer(epoch_ms, False) if column.rules & NORMALIZE else WRONG_TYPE


@jit_inline
def _encode_number(column: Any, value: float) -> int:
    if math.isnan(value):
        return MISSING
    parsed_value: int = float_bits(value) if abs(value) <= column.max_magnitude else TOO_LARGE
    return parsed_value


@jit_internal
def _parse_numeric_text(column: Any, address: int, length: int) -> int:
    value, is_valid = parse_float_literal(address, length)
    if is_valid:
        return _encode_number(column, value)
    return call_callback(column.special_text_callback, column, address, length)


@jit_internal
def _parse_epoch(column: Any, value: float) -> int:
    epoch_ms, error_code = convert_epoch(value)
    return error_code or parse_instant(column, epoch_ms)


@jit_inline
def _trim_text(rules: int, address: int, length: int) -> tuple[int, int]:
    if rules & TRIM:
        while length > 0 and load_u8(address + length - 1) == _SPACE:
            length -= 1
        while length > 0 and load_u8(address) == _SPACE:
            address, length = address + 1, length - 1
    if rules & STRIP_ZEROS:
        while length > 1 and load_u8(address) == _ZERO and _ZERO <= load_u8(address + 1) <= _NINE:
            address, length = address + 1, length - 1
    return address, length


@jit_callback
def parse_special_text(column: Any, address: int, length: int) -> int:
    """Parse text that may need normalization, or may be a time, a fraction or a weighted item.

    `parse_text` calls it by address, so that its large call tree is compiled once for all kernels.
    """
    rules = column.rules
    if rules & NORMALIZE and not is_ascii(address, length):
        buffer = _allocate_text_buffer()
        address, length = buffer, normalize_text(column.unicode_table, address, length, buffer)
    if rules & WEIGHTED:
        length = find_weight_suffix(address, length)
    address, length = _trim_text(rules, address, length)
    if length == 0:
        return MISSING
    prefix = load_prefix(address, length)
    if rules & NORMALIZE and (rules & TIME or prefix >> 32 & 0xFF == _MINUS):
        epoch_ms, status = parse_time_text(rules, address, address + length)
        if status == 0:
            return parse_instant(column, epoch_ms)
        if rules & TIME and (status != INVALID_TIME or prefix == _NOT_A_TIME):
            return MISSING if prefix == _NOT_A_TIME else status
    # Among times, a word such as "unknown" is a category, but an unsupported date format is not.
    if column.has_numbers or (rules & TIME and has_digit(address, length)):
        value, is_valid = parse_float_literal(address, length)
        if not is_valid:
            return INVALID_TIME if rules & TIME else WRONG_TYPE
        if prefix >> 8 & 0xFF == _POINT and rules & TIME:  # as a spreadsheet's 1.77345E+12 has
            return INVALID_TIME
        return parse_float(column, value, False)
    parsed_value = _parse_decimal_text(column, address, length)
    return hash_text(address, length, prefix) if parsed_value == _NOT_A_NUMBER else parsed_value


@jit_internal
def _parse_decimal_text(column: Any, address: int, length: int) -> int:
    """Return the key of the number that a canonical literal denotes, or else `_NOT_A_NUMBER`.

    "12.0" is 12 and "2.5" is 2.5, but "012.0" stays text. Without the rule DECIMAL, so does "1.10".
    """
    end = address + length
    first_digit = address + (load_u8(address) == _MINUS)
    point_address = last_nonzero = digit_count = 0
    for cursor in range(first_digit, end):
        byte = load_u8(cursor)
        if byte == _POINT and not point_address:
            point_address = cursor
        elif _ZERO <= byte <= _NINE:
            last_nonzero = last_nonzero if byte == _ZERO else cursor
            digit_count += last_nonzero != 0
        elif (byte in (_LOWER_E, _UPPER_E)) and (
            point_address == first_digit + 1
            or (column.rules & NORMALIZE and cursor == first_digit + 1)
        ):
            return _parse_exponent_text(column, address, end, cursor, digit_count)
        else:
            return _NOT_A_NUMBER
    is_canonical = first_digit < point_address < end - 1 and (
        point_address == first_digit + 1 or load_u8(first_digit) != _ZERO
    )
    if is_canonical and last_nonzero < point_address:
        start = address if last_nonzero else first_digit  # zero has no sign
        return hash_text(start, point_address - start, 0)
    is_shortest = is_canonical and last_nonzero == end - 1 and digit_count <= _MAX_FLOAT_DIGITS
    if is_shortest or (column.rules & DECIMAL and 0 < point_address < last_nonzero):
        value, is_valid = parse_float_literal(address, length)
        if is_valid:
            return hash_fraction(column.rules, value, False)
    return _NOT_A_NUMBER


@jit_inline
def _parse_exponent_text(
    column: Any, address: int, end: int, exponent_address: int, digit_count: int
) -> int:
    """Parse text such as 1e-05. An unsigned exponent, as in the hexadecimal id 1e5, is no number."""
    value, is_valid = parse_float_literal(address, end - address)
    if not is_valid:
        return _NOT_A_NUMBER
    sign = load_u8(exponent_address + 1)
    if sign == _PLUS and abs(value) >= 2.0**53:
        return INEXACT_ID
    if not (column.rules & DECIMAL or (column.rules & NORMALIZE and _PLUS <= sign <= _MINUS)):
        return _NOT_A_NUMBER
    lacks_digits = abs(value) >= max(_MIN_ROUNDED_ID, 10.0**digit_count)
    if lacks_digits and sign == _PLUS and load_u8(exponent_address) == _UPPER_E:
        return ROUNDED_ID
    return parse_float(column, value, False)
