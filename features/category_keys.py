"""The key of each type of category. Stored vocabularies depend on these, so they must never change."""

import math
from typing import Any

import numpy as np

from ctrserve.features.kernels.hashing import hash_key, hash_key_inline
from ctrserve.features.kernels.intrinsics import (
    STACK_BUFFER_BYTES,
    allocate_stack_buffer,
    float_bits,
    jit_inline,
    jit_internal,
    store_i64,
    store_u8,
)
from ctrserve.features.parsed_values import FLOAT32, MISSING, NORMALIZE

_TEXT_SEED, _FRACTION_SEED = 0, 1
_MINUS, _ZERO = b"-0"
_MAX_DECIMAL_PLACES = 17


def _pack_words(*strings: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(string, "little") for string in strings)


_TRUE = _pack_words(b"true", b"True", b"TRUE")
_FALSE = _pack_words(b"false", b"False", b"FALSE")
_NAN = _pack_words(b"nan", b"NaN")


@jit_inline
def hash_text(address: int, length: int, prefix: int) -> int:
    """Return the key of text whose first bytes are `prefix`, or MISSING for "nan"."""
    if 3 <= length <= 5:
        if length == 3 and (prefix == _NAN[0] or prefix == _NAN[1]):
            return MISSING
        if length == 4 and (prefix == _TRUE[1] or prefix == _TRUE[2]):
            return hash_boolean(True)
        if prefix == _FALSE[1] or prefix == _FALSE[2]:
            return hash_boolean(False)
    return hash_key_inline(address, length, _TEXT_SEED)


@jit_internal
def hash_boolean(value: bool) -> int:
    return _hash_word(_TRUE[0] if value else _FALSE[0], 4 if value else 5, _TEXT_SEED)


@jit_internal
def hash_integer(value: int, is_unsigned: bool) -> int:
    """Return the key of an integer's decimal text. If `is_unsigned`, `value` holds a uint64."""
    end = allocate_stack_buffer() + STACK_BUFFER_BYTES
    address = format_integer(value, is_unsigned, end)
    return hash_key_inline(address, end - address, _TEXT_SEED)


@jit_inline
def format_integer(value: int, is_unsigned: bool, end: int) -> int:
    """Write an integer's decimal text so that it ends at the address `end`. Return its address."""
    is_negative = value < 0 and not is_unsigned
    magnitude: Any = np.uint64(0) - np.uint64(value) if is_negative else np.uint64(value)
    ten = np.uint64(10)
    address = end
    while address == end or magnitude > 0:
        address -= 1
        store_u8(address, _ZERO + np.int64(magnitude % ten))
        magnitude //= ten
    if is_negative:
        address -= 1
        store_u8(address, _MINUS)
    return address


@jit_internal
def hash_fraction(rules: int, value: float, is_float32: bool) -> int:
    """Return the key of a fraction. If `is_float32`, `value` was widened from a float32."""
    narrowed = float(np.float32(value))
    if rules & FLOAT32 and abs(value) < 2.0**24:
        if narrowed == math.floor(narrowed):
            return hash_integer(int(narrowed), False)
        value = narrowed
    elif is_float32 or (rules & NORMALIZE and narrowed == value):
        value = _round_to_shortest_decimal(value)
    return _hash_word(float_bits(value), 8, _FRACTION_SEED)


@jit_inline
def _round_to_shortest_decimal(value: float) -> float:
    """Return the shortest decimal that rounds to this float32, so that float32 0.1 maps to 0.1."""
    power = 1.0
    for _ in range(_MAX_DECIMAL_PLACES):
        power *= 10.0
        rounded = float(np.rint(value * power)) / power
        if np.float32(rounded) == np.float32(value):
            return rounded
    return value


@jit_inline
def _hash_word(word: int, length: int, seed: int) -> int:
    address = allocate_stack_buffer()
    store_i64(address, word)
    return hash_key(address, length, seed)
