"""Tokens of JSON text, read in place by kernels.

The text must have passed a syntax check: these functions rely on every string, array and object
being closed. `state` is a NumPy record.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.hashing import hash_key
from ctrserve.features.kernels.intrinsics import (
    count_trailing_zeros,
    get_address,
    jit_inline,
    jit_internal,
    jit_kernel,
    load_i64,
    load_u8,
    store_u8,
)

QUOTE, BACKSLASH, COMMA, COLON, SPACE = b'"\\,: '
ARRAY_START, ARRAY_END, OBJECT_START, OBJECT_END, NULL_START = b"[]{}n"
LOWER_CASE_BIT = 0x20  # also the only difference between a bracket and its brace
UNKNOWN_NAME, IGNORED_NAME = -2, -1

STATE_FIELDS = [
    ("end", "i8"),  # the address after the text
    ("scratch", "i8"),  # the address of free memory, for unescaped strings and for copied tokens
]
"""The fields that `state` must have."""

NameTable = NDArray[np.int64]
"""A hash table of (key, index) pairs with linear probing. Its length is a power of 2."""

_LOW_BITS = 0x0101010101010101
_HIGH_BITS = (_LOW_BITS << 7) - 2**64
_LOWER_U = ord("u")
_ESCAPED_BYTES = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_STRING_PREFIX = re.compile(rb'"(?:[^"\\]|\\u....|\\.){0,256}')
_LITERAL_PREFIX = re.compile(rb"-?(?:\d{1,4000}(?:\.\d{1,999})?(?:[eE][+-]?\d{1,999})?|[A-Za-z]+)")


def decode_value_prefix(text: bytes, offset: int) -> Any:
    """Decode enough of the value at `offset` for an error message. Containers are left empty."""
    if match := _STRING_PREFIX.match(text, offset):
        return json.loads(match[0].decode(errors="ignore") + '"')
    if match := _LITERAL_PREFIX.match(text, offset):
        return json.loads(match[0])
    return [] if text[offset] == ARRAY_START else {}


def make_name_table(index_by_name: Mapping[str, int]) -> NameTable:
    table = np.full((4 << len(index_by_name).bit_length(), 2), UNKNOWN_NAME, np.int64)
    for name, index in index_by_name.items():
        _insert_name(table, name.encode(errors="surrogatepass"), index)
    return table


@jit_kernel
def _insert_name(table: Any, name: bytes, index: int) -> None:
    key = hash_key(get_address(name), len(name), 0)
    slot = _find_slot(table, key)
    table[slot, 0], table[slot, 1] = key, index


@jit_inline
def _find_slot(table: Any, key: int) -> int:
    slot = key & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 0] >= 0:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@jit_inline
def read_name(state: Any, table: Any, address: int) -> tuple[int, int]:
    """Read an object's key. Return the address of its value, and its index in `table`."""
    address, text_address, length = read_string(state, address)
    return skip_separators(address), table[_find_slot(table, hash_key(text_address, length, 0)), 1]


@jit_inline
def is_same_text(first: int, second: int, length: int) -> bool:
    """Compare `length` bytes, at least 1. This reads up to 7 bytes after them."""
    while length > 8:
        if load_i64(first) != load_i64(second):
            return False
        first, second, length = first + 8, second + 8, length - 8
    return int(count_trailing_zeros(load_i64(first) ^ load_i64(second))) >= 8 * length


@jit_inline
def skip_separators(address: int) -> int:
    """Skip whitespace, commas and colons."""
    byte = load_u8(address)
    while byte <= SPACE or byte in (COMMA, COLON):
        address += 1
        byte = load_u8(address)
    return address


@jit_inline
def find_quote_or_backslash(address: int, end: int) -> int:
    """Return the address of the next such byte, or `end`. This tests 8 bytes at a time."""
    while address + 8 <= end:
        word = load_i64(address)
        quotes, backslashes = word ^ (QUOTE * _LOW_BITS), word ^ (BACKSLASH * _LOW_BITS)
        zero_bytes = (quotes - _LOW_BITS) & ~quotes | (backslashes - _LOW_BITS) & ~backslashes
        if zero_bytes & _HIGH_BITS:
            return address + (int(count_trailing_zeros(zero_bytes & _HIGH_BITS)) >> 3)
        address += 8
    while address < end and load_u8(address) != QUOTE and load_u8(address) != BACKSLASH:
        address += 1
    return address


@jit_inline
def skip_string(address: int, end: int) -> int:
    """Return the address after the string. It exceeds `end` if the string is not closed."""
    address = find_quote_or_backslash(address + 1, end)
    while address < end and load_u8(address) == BACKSLASH:
        address = find_quote_or_backslash(address + 2, end)
    return address + 1


@jit_inline
def read_string(state: Any, address: int) -> tuple[int, int, int]:
    """Return the address after the string, and the address and length of its unescaped text."""
    start = address + 1
    address = find_quote_or_backslash(start, state.end)
    if load_u8(address) == QUOTE:
        return address + 1, start, address - start
    address, length = _unescape_text(start, state.scratch)
    return address + 1, state.scratch, length


@jit_internal
def skip_value(state: Any, address: int) -> int:
    depth = 0
    while True:
        byte = load_u8(address)
        if byte == QUOTE:
            address = skip_string(address, state.end)
        elif byte | LOWER_CASE_BIT == OBJECT_START:
            address, depth = address + 1, depth + 1
        elif byte | LOWER_CASE_BIT == OBJECT_END:
            address, depth = address + 1, depth - 1
        elif depth:
            address += 1
        else:
            while byte > SPACE and byte != COMMA and byte | LOWER_CASE_BIT != OBJECT_END:
                address += 1
                byte = load_u8(address)
        if not depth:
            return address


@jit_internal
def count_elements(state: Any, address: int) -> tuple[int, int]:
    """Count an array's elements from the one at `address`. Return the address of "]" too."""
    element_count = 0
    while load_u8(address) != ARRAY_END:
        address, element_count = skip_separators(skip_value(state, address)), element_count + 1
    return address, element_count


@jit_inline
def append_byte(state: Any, byte: int) -> None:
    store_u8(state.scratch, byte)
    state.scratch += 1


@jit_internal
def append_text(state: Any, start: int, end: int) -> None:
    destination = state.scratch
    for offset in range(end - start):
        store_u8(destination + offset, load_u8(start + offset))
    state.scratch = destination + end - start


@jit_internal
def close_container(state: Any, bracket: int) -> None:
    """Append `bracket`, in place of a trailing comma if there is one."""
    state.scratch -= load_u8(state.scratch - 1) == COMMA
    append_byte(state, bracket)


@jit_internal
def _unescape_text(address: int, destination: int) -> tuple[int, int]:
    """Copy a string's text as UTF-8. Return the address of its closing quote, and the length."""
    length = 0
    while load_u8(address) != QUOTE:
        if load_u8(address) != BACKSLASH:
            store_u8(destination + length, load_u8(address))
            address, length = address + 1, length + 1
        elif load_u8(address + 1) != _LOWER_U:
            store_u8(destination + length, _ESCAPED_BYTES[load_u8(address + 1)])
            address, length = address + 2, length + 1
        else:
            code_point, address = _read_hex_digits(address + 2), address + 6
            if 0xD800 <= code_point < 0xDC00:  # the syntax check ensures that a pair follows
                low_bits, address = _read_hex_digits(address + 2) & 0x3FF, address + 6
                code_point = 0x10000 + ((code_point & 0x3FF) << 10) + low_bits
            length += _store_utf8(destination + length, code_point)
    return address, length


@jit_internal
def _read_hex_digits(address: int) -> int:
    value = 0
    for offset in range(4):
        byte = load_u8(address + offset)
        value = 16 * value + (byte & 15) + 9 * (byte >> 6)  # only letters have bit 6
    return value


@jit_inline
def _store_utf8(destination: int, code_point: int) -> int:
    length = 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
    for offset in range(length - 1, 0, -1):
        store_u8(destination + offset, 0x80 | code_point & 0x3F)
        code_point >>= 6
    store_u8(destination, code_point if length == 1 else (0xF00 >> length) & 0xFF | code_point)
    return length
