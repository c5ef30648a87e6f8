"""Parsing of one feature's value from JSON text that has passed a syntax check.

Beside JSON's values, the text may have NaN, Infinity and -Infinity, as Python writes them.
"""

import math
from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import fma, jit_inline, jit_internal, load_u8, strtod
from ctrserve.features.parsed_values import LIST, MISSING, WRONG_TYPE, is_error_code
from ctrserve.features.readers.json_tokens import (
    ARRAY_END,
    ARRAY_START,
    LOWER_CASE_BIT,
    NULL_START,
    QUOTE,
    read_string,
    skip_separators,
    skip_value,
)
from ctrserve.features.readers.list_ops import (
    append_list_item,
    finalize_list,
    store_split_text,
    store_value,
)
from ctrserve.features.value_rules import parse_boolean, parse_float, parse_integer, parse_text

_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _LOWER_F, _LOWER_T = b"+-.09eft"
_NAN_START, _INFINITY_START = b"NI"
_MAX_MANTISSA = 10**18  # below it, a mantissa and its nearest float64 both fit in an int64
_MAX_EXACT_EXPONENT = 22
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_EXACT_EXPONENT + 1)])
_ERROR_MARGIN = 2.0**-40  # relative to a correction term, whose own error is below 2**-51


@jit_inline
def store_json_value(
    state: Any, column: Any, destination: int, address: int, is_float32: bool
) -> tuple[int, int]:
    """Store the value at `address`. Return the address after it, and an error code or 0."""
    byte = load_u8(address)
    if column.value_type == LIST and (byte in (QUOTE, ARRAY_START)):
        return _store_list(state, column, destination, address, is_float32)
    address, parsed_value = parse_json_item(state, column, address, is_float32)
    return address, store_value(column, destination, parsed_value)


@jit_inline
def parse_json_item(state: Any, column: Any, address: int, is_float32: bool) -> tuple[int, int]:
    """Parse a scalar. Return the address after it, and its parsed value or an error code."""
    byte = load_u8(address)
    if byte == QUOTE:
        address, text_address, length = read_string(state, address)
        return address, parse_text(column, text_address, length)
    if byte <= _NINE or byte == _INFINITY_START:
        return _parse_number(column, address, is_float32)
    if byte == NULL_START:
        return address + 4, MISSING
    if byte == _NAN_START:
        return address + 3, MISSING
    if byte in (_LOWER_T, _LOWER_F):
        return address + 4 + (byte == _LOWER_F), parse_boolean(column, byte == _LOWER_T)
    return skip_value(state, address), WRONG_TYPE


@jit_internal
def _store_list(
    state: Any, column: Any, destination: int, start: int, is_float32: bool
) -> tuple[int, int]:
    if load_u8(start) == QUOTE:
        address, text_address, length = read_string(state, start)
        return address, store_split_text(column, destination, text_address, length)
    address, item_count = skip_separators(start + 1), 0
    while load_u8(address) != ARRAY_END:
        address, parsed_value = parse_json_item(state, column, address, is_float32)
        if is_error_code(parsed_value):
            return skip_value(state, start), parsed_value
        item_count = append_list_item(column, destination, item_count, parsed_value)
        address = skip_separators(address)
    return address + 1, finalize_list(column, destination, item_count)


@jit_inline
def _read_digits(address: int, value: int) -> tuple[int, int]:
    """Append the digits at `address` to `value`, which saturates at _MAX_MANTISSA."""
    while _ZERO <= load_u8(address) <= _NINE:
        digit = load_u8(address) - _ZERO
        value = 10 * value + digit if value < _MAX_MANTISSA // 10 else _MAX_MANTISSA
        address += 1
    return address, value


@jit_internal
def _parse_number(column: Any, start: int, is_float32: bool) -> tuple[int, int]:
    is_negative = load_u8(start) == _MINUS
    first_digit = start + is_negative
    integer_end, mantissa = _read_digits(first_digit, 0)
    address, exponent = integer_end, 0
    if load_u8(address) == _POINT:
        address, mantissa = _read_digits(address + 1, mantissa)
        exponent = integer_end + 1 - address
    if load_u8(address) | LOWER_CASE_BIT == _LOWER_E:
        sign = load_u8(address + 1)
        address, magnitude = _read_digits(address + 1 + (sign in (_MINUS, _PLUS)), 0)
        exponent += -magnitude if sign == _MINUS else magnitude
    if address == first_digit:
        address, value = address + 8, math.inf  # the length of "Infinity"
    elif address > integer_end:
        value = _convert_decimal(mantissa, exponent, first_digit)
    elif mantissa < _MAX_MANTISSA:
        return address, parse_integer(column, -mantissa if is_negative else mantissa, False)
    else:  # an integer of any size means the same as its text
        return address, parse_text(column, start, address - start)
    if is_float32:
        value = float(np.float64(np.float32(value)))
    return address, parse_float(column, -value if is_negative else value, is_float32)


@jit_inline
def _convert_decimal(mantissa: int, exponent: int, literal_address: int) -> float:
    """Return the float64 nearest to `mantissa * 10**exponent`. `strtod` is the slow general case."""
    if mantissa < _MAX_MANTISSA and abs(exponent) <= _MAX_EXACT_EXPONENT:
        power: float = _POWERS_OF_TEN[abs(exponent)]
        rounded = float(mantissa)
        if mantissa <= 2**53:  # both operands are exact, so the result is rounded only once
            return rounded / power if exponent < 0 else rounded * power
        if exponent <= 0:
            # The remainder of the division is exact. The corrected quotient is the nearest float64
            # unless it is so close to a tie that the correction's own error could matter.
            quotient = rounded / power
            remainder: float = fma(-quotient, power, rounded) + float(mantissa - int(rounded))
            correction = remainder / power
            result = quotient + correction * (1 - _ERROR_MARGIN)
            if result == quotient + correction * (1 + _ERROR_MARGIN):
                return result
    return float(strtod(literal_address, 0))
