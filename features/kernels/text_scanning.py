"""Scans of UTF-8 text, given as an address and a length, that do not depend on a column's rules."""

from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import (
    STACK_BUFFER_BYTES,
    allocate_stack_buffer,
    jit_inline,
    jit_internal,
    load_i64,
    load_u8,
    load_u32,
    store_u8,
    strtod,
)

_MINUS, _POINT, _ZERO, _COLON, _SPACE, _LOWER_X = b"-.0: x"
_LOWER_CASE_BIT = 0x20
_u64: Any = np.uint64
_LOW_BITS, _HIGH_BITS = _u64(0x0101010101010101), _u64(0x8080808080808080)
_POINTS = _LOW_BITS * _u64(_POINT)
_EXPONENT_MASK, _EXPONENT_BITS = 0xF9DF, 0x2945  # matches "e" or "E", then "+" or "-"


@jit_inline
def load_prefix(address: int, length: int) -> int:
    """Return the first 8 bytes of non-empty text as a little-endian integer, padded with zeros."""
    if length >= 8:
        return load_i64(address)
    if length >= 4:
        return load_u32(address) | load_u32(address + length - 4) << 8 * (length - 4)
    middle, last = length >> 1, length - 1
    return (
        load_u8(address)
        | load_u8(address + middle) << 8 * middle
        | load_u8(address + last) << 8 * last
    )


@jit_inline
def _scan_words(address: int, length: int, prefix: int) -> tuple[bool, bool]:
    """Return whether the text is ASCII and, if so, whether it has a ".", testing 8 bytes at a time."""
    high_bits, point_bits = _u64(prefix), (_u64(prefix) ^ _POINTS) - _LOW_BITS
    cursor = address + length - 8
    while cursor > address:
        word = _u64(load_i64(cursor))
        high_bits, point_bits = high_bits | word, point_bits | (word ^ _POINTS) - _LOW_BITS
        cursor -= 8
    return high_bits & _HIGH_BITS == 0, point_bits & _HIGH_BITS != 0


@jit_inline
def is_plain_text(address: int, length: int, prefix: int) -> bool:
    """Return True for ASCII text that is no fraction, exponent literal or ISO date, as most ids are."""
    is_ascii_text, has_point = _scan_words(address, length, prefix)
    has_exponent = (prefix >> 8 & _EXPONENT_MASK == _EXPONENT_BITS) | (
        prefix >> 16 & _EXPONENT_MASK == _EXPONENT_BITS
    )
    has_date = prefix >> 32 & 0xFF0000FF == _MINUS | _MINUS << 24
    starts_like_number = prefix & 0xFF < _COLON
    return is_ascii_text & (not (starts_like_number & (has_point | has_exponent | has_date)))


@jit_inline
def is_ascii(address: int, length: int) -> bool:
    return _scan_words(address, length, load_prefix(address, length))[0]


@jit_inline
def has_digit(address: int, length: int) -> bool:
    end = address + length
    while address < end and not 0 <= load_u8(address) - _ZERO <= 9:
        address += 1
    return address < end


@jit_internal
def parse_float_literal(address: int, length: int) -> tuple[float, bool]:
    """Return the text's numeric value, and whether the entire text is a valid float literal."""
    while length > 1 and load_u8(address + length - 1) == _SPACE:
        length -= 1
    if length >= STACK_BUFFER_BYTES:
        return 0.0, False
    # strtod needs a null-terminated copy.
    buffer, end_pointer = allocate_stack_buffer(), allocate_stack_buffer()
    for i in range(length):
        if load_u8(address + i) | _LOWER_CASE_BIT == _LOWER_X:  # strtod would accept hexadecimal
            return 0.0, False
        store_u8(buffer + i, load_u8(address + i))
    store_u8(buffer + length, 0)
    value = strtod(buffer, end_pointer)
    return value, load_i64(end_pointer) == buffer + length


@jit_inline
def find_weight_suffix(address: int, length: int) -> int:
    """Return the length of the id in "id:weight", or `length` if no number follows the last colon."""
    id_length = length - 1
    while id_length > 0 and load_u8(address + id_length) != _COLON:
        id_length -= 1
    weight_length = length - id_length - 1
    has_weight = id_length > 0 and parse_float_literal(address + id_length + 1, weight_length)[1]
    return id_length if has_weight else length
