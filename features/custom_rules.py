"""The parsing rules that reproduce a user's own preprocessing: lower-casing and hash functions.

Kernels call them by address, so they are compiled only for a model that has such a column. A hashed
column's parsed value is its bucket index, or its bucket count if the value has no bucket.
"""

from typing import Any

import numpy as np

from ctrserve.features.category_keys import format_integer
from ctrserve.features.kernels.intrinsics import (
    STACK_BUFFER_BYTES,
    allocate_stack_buffer,
    call_callback,
    get_record_address,
    jit_callback,
    jit_inline,
    jit_internal,
    load_u8,
    make_stack_allocator,
    store_i64,
    store_u8,
)
from ctrserve.features.kernels.library_hashes import (
    compute_crc32,
    compute_fingerprint64,
    compute_murmur3,
)
from ctrserve.features.kernels.lowercase import lowercase_text
from ctrserve.features.kernels.text_scanning import load_prefix
from ctrserve.features.parsed_values import (
    BOOLEAN_TAG,
    LOWERCASE,
    MAX_TEXT_BYTES,
    MISSING,
    RETAIN_TEXT,
    TOO_LONG_TO_CROSS,
    UNSIGNED_TAG,
)
from ctrserve.features.schema import MAX_CROSSED_BYTES

HASH_FUNCTIONS = (None, "crc32", "murmur3", "murmur3-spark", "fingerprint64", "modulo", "index")
HASH_SIGNS = ("unsigned", "signed", "absolute")
_NO_HASH, _CRC32, _MURMUR3, _MURMUR3_SPARK, _FINGERPRINT64, _MODULO, _INDEX = range(7)
_UNSIGNED, _SIGNED, _ABSOLUTE = range(3)

_u64: Any = np.uint64
_MINUS, _POINT, _ZERO = b"-.0"
_TRUE, _FALSE, _NAN = (int.from_bytes(text, "little") for text in (b"True", b"False", b"nan"))
_LOWER_CASE_BITS = 0x202020
_allocate_text_buffer = make_stack_allocator(2 * MAX_TEXT_BYTES)


@jit_callback
def parse_custom_value(column: Any, address: int, length: int) -> int:
    """Parse text, or what `str` prints for the integer `address` if `length` is a type tag."""
    if length < 0:
        value, is_unsigned = address, length == UNSIGNED_TAG and address < 0
        if column.hashes_integers and not is_unsigned and not column.rules & RETAIN_TEXT:
            return _hash_integer(column, value)
        address = allocate_stack_buffer()
        if length == BOOLEAN_TAG and not column.hashes_integers:
            store_i64(address, _TRUE if value else _FALSE)
            length = 5 - value
        else:
            end = address + STACK_BUFFER_BYTES
            address = format_integer(value, is_unsigned, end)
            length = end - address
    if column.rules & RETAIN_TEXT:
        if length > MAX_CROSSED_BYTES:
            return TOO_LONG_TO_CROSS
        _retain_text(get_record_address(column) + column.text_offset, address, length)
    if column.hashes_integers:
        return _hash_integer_text(column, address, length)
    if column.rules & LOWERCASE:
        buffer = _allocate_text_buffer()
        address, length = buffer, lowercase_text(column.lowercase_table, address, length, buffer)
    if column.hash_function == _NO_HASH:
        return call_callback(column.key_callback, column, address, length)
    return _hash_bytes(column, address, length)


@jit_inline
def _retain_text(destination: int, address: int, length: int) -> None:
    for offset in range(0, MAX_CROSSED_BYTES + 1, 8):
        store_i64(destination + offset, 0)
    store_u8(destination, length)
    for index in range(length):
        store_u8(destination + 1 + index, load_u8(address + index))


@jit_internal
def _hash_bytes(column: Any, address: int, length: int) -> int:
    if column.hash_function == _FINGERPRINT64:
        return int(np.int64(compute_fingerprint64(address, length) % _u64(column.bucket_count)))
    if column.hash_function == _CRC32:
        digest = compute_crc32(address, length, column.seed)
    else:
        digest = compute_murmur3(
            address, length, column.seed, column.hash_function == _MURMUR3_SPARK
        )
    if column.hash_sign != _UNSIGNED:
        digest = (digest ^ 2**31) - 2**31
    return int((abs(digest) if column.hash_sign == _ABSOLUTE else digest) % column.bucket_count)


@jit_internal
def _hash_integer(column: Any, value: int) -> int:
    if column.hash_function == _MODULO:
        return int(value % column.bucket_count)
    if column.hash_function == _INDEX:
        return value if 0 <= value < column.bucket_count else int(column.bucket_count)
    address = allocate_stack_buffer()
    store_i64(address, value)
    return _hash_bytes(column, address, column.integer_bytes)


@jit_internal
def _hash_integer_text(column: Any, address: int, length: int) -> int:
    """Hash the integer in text such as "-12" or "12.0". The modulo is exact for any digit count."""
    no_bucket: int = column.bucket_count
    if length == 3 and load_prefix(address, length) | _LOWER_CASE_BITS == _NAN:
        return MISSING
    is_negative = length > 0 and load_u8(address) == _MINUS
    cursor, end, magnitude = address + is_negative, address + length, _u64(0)
    while cursor < end and 0 <= load_u8(cursor) - _ZERO <= 9:
        if magnitude >= _u64(10**18):
            if column.hash_function != _MODULO:
                return no_bucket
            magnitude %= _u64(column.bucket_count)
        magnitude = magnitude * _u64(10) + _u64(load_u8(cursor) - _ZERO)
        cursor += 1
    if cursor == address + is_negative:
        return no_bucket
    for fraction_cursor in range(cursor, end):
        if load_u8(fraction_cursor) != (_POINT if fraction_cursor == cursor else _ZERO):
            return no_bucket
    if column.hash_function == _MODULO:
        magnitude %= _u64(column.bucket_count)
    if magnitude > _u64(2**63 - 1) + _u64(is_negative):
        return no_bucket
    return _hash_integer(column, int(np.int64(_u64(0) - magnitude if is_negative else magnitude)))
