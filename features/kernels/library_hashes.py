"""The hash functions of other libraries: CRC-32, MurmurHash3 and FarmHash's Fingerprint64.

Variable names follow the reference implementations. The arithmetic is unsigned, so that it wraps.
"""

import zlib
from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import (
    jit_inline,
    jit_internal,
    load_i64,
    load_u8,
    load_u32,
)

_u64: Any = np.uint64
_LOW_32_BITS = 0xFFFFFFFF
_MASK = _u64(_LOW_32_BITS)
# Row i has the remainder of each byte followed by i zero bytes, to process 4 bytes in one step.
_CRC_TABLES = np.array(
    [
        [zlib.crc32(bytes([byte, *[0] * i]), _LOW_32_BITS) ^ _LOW_32_BITS for byte in range(256)]
        for i in range(4)
    ],
    np.uint32,
)
_K0, _K1, _K2 = _u64(0xC3A5C85C97CB3127), _u64(0xB492B66FBE98F273), _u64(0x9AE16A3B2F90404F)


@jit_internal
def compute_crc32(address: int, length: int, seed: int) -> int:
    """Return `zlib.crc32(text, seed)`."""
    end, crc = address + length, seed ^ _LOW_32_BITS
    while address + 4 <= end:
        word, crc = crc ^ load_u32(address), 0
        for index in range(4):
            crc ^= _CRC_TABLES[3 - index, word >> 8 * index & 0xFF]
        address += 4
    for cursor in range(address, end):
        crc = _CRC_TABLES[0, (crc ^ load_u8(cursor)) & 0xFF] ^ crc >> 8
    return crc ^ _LOW_32_BITS


@jit_inline
def _scramble_block(block: int) -> Any:
    k = _u64(block) * _u64(0xCC9E2D51) & _MASK
    return (k << _u64(15) | k >> _u64(17)) * _u64(0x1B873593) & _MASK


@jit_inline
def _mix_block(state: Any, block: int) -> Any:
    h = state ^ _scramble_block(block)
    return (h << _u64(13) | h >> _u64(19)) * _u64(5) + _u64(0xE6546B64) & _MASK


@jit_internal
def compute_murmur3(address: int, length: int, seed: int, is_spark_sql: bool) -> int:
    """Return MurmurHash3_x86_32, unsigned. Spark SQL mixes each trailing byte as a signed block."""
    h, tail_address, tail = _u64(seed), address + (length & ~3), 0
    for cursor in range(address, tail_address, 4):
        h = _mix_block(h, load_u32(cursor))
    for index in range(length & 3):
        byte = load_u8(tail_address + index)
        if is_spark_sql:
            h = _mix_block(h, (byte ^ 0x80) - 0x80)
        else:
            tail |= byte << 8 * index
    h ^= _scramble_block(tail) ^ _u64(length)
    h = (h ^ h >> _u64(16)) * _u64(0x85EBCA6B) & _MASK
    h = (h ^ h >> _u64(13)) * _u64(0xC2B2AE35) & _MASK
    return int(np.int64(h ^ h >> _u64(16)))


@jit_inline
def _load_word(address: int) -> Any:
    return _u64(load_i64(address))


@jit_inline
def _rotate_right(value: Any, bit_count: int) -> Any:
    return value >> _u64(bit_count) | value << _u64(64 - bit_count)


@jit_inline
def _fold_high_bits(value: Any) -> Any:
    return value ^ value >> _u64(47)


@jit_inline
def _hash_pair(u: Any, v: Any, multiplier: Any) -> Any:
    return _fold_high_bits((v ^ _fold_high_bits((u ^ v) * multiplier)) * multiplier) * multiplier


@jit_internal
def compute_fingerprint64(address: int, length: int) -> Any:
    """Return FarmHash's Fingerprint64, as a uint64."""
    end, size = address + length, _u64(length)
    multiplier = _K2 + size + size
    if length > 64:
        return _fingerprint_long_text(address, length)
    if length > 16:
        a, b = _load_word(address) * (_K2 if length > 32 else _K1), _load_word(address + 8)
        c, d = _load_word(end - 8) * multiplier, _load_word(end - 16) * _K2
        y = _rotate_right(a + b, 43) + _rotate_right(c, 30) + d
        z = _hash_pair(y, a + _rotate_right(b + _K2, 18) + c, multiplier)
        if length <= 32:
            return z
        e, f = _load_word(address + 16) * multiplier, _load_word(address + 24)
        g, h = (y + _load_word(end - 32)) * multiplier, (z + _load_word(end - 24)) * multiplier
        u = _rotate_right(e + f, 43) + _rotate_right(g, 30) + h
        return _hash_pair(u, e + _rotate_right(f + a, 18) + g, multiplier)
    if length >= 8:
        a, b = _load_word(address) + _K2, _load_word(end - 8)
        u, v = _rotate_right(b, 37) * multiplier + a, (_rotate_right(a, 25) + b) * multiplier
        return _hash_pair(u, v, multiplier)
    if length >= 4:
        u, v = _u64(length + (load_u32(address) << 3)), _u64(load_u32(end - 4))
        return _hash_pair(u, v, multiplier)
    if length == 0:
        return _K2
    y = _u64(load_u8(address) + (load_u8(address + (length >> 1)) << 8))
    return _fold_high_bits(y * _K2 ^ _u64(length + (load_u8(end - 1) << 2)) * _K0) * _K2


@jit_inline
def _hash_32_bytes(address: int, a: Any, b: Any) -> tuple[Any, Any]:
    c, z = a + _load_word(address), _load_word(address + 24)
    total = c + _load_word(address + 8) + _load_word(address + 16)
    return total + z, _rotate_right(b + c + z, 21) + _rotate_right(total, 44) + c


@jit_internal
def _fingerprint_long_text(address: int, length: int) -> Any:
    x, y = _u64(81) * _K2 + _load_word(address), _u64(81) * _K1 + _u64(113)
    z = _fold_high_bits(y * _K2 + _u64(113)) * _K2
    v0 = v1 = w0 = w1 = _u64(0)
    multiplier, factor = _K1, _u64(1)
    for offset in range(0, length, 64):
        block = address + min(offset, length - 64)
        if offset + 64 >= length:
            multiplier, factor = _K1 + (z & _u64(0xFF)) * _u64(2), _u64(9)
            w0 += _u64((length - 1) & 63)
            v0 += w0
            w0 += v0
        x = _rotate_right(x + y + v0 + _load_word(block + 8), 37) * multiplier ^ w1 * factor
        y = _rotate_right(y + v1 + _load_word(block + 48), 42) * multiplier
        y += v0 * factor + _load_word(block + 40)
        z = _rotate_right(z + w0, 33) * multiplier
        v0, v1 = _hash_32_bytes(block, v1 * multiplier, x + w0)
        w0, w1 = _hash_32_bytes(block + 32, z + w1, y + _load_word(block + 16))
        x, z = z, x
    u = _hash_pair(v0, w0, multiplier) + _fold_high_bits(y) * _K0 + z
    return _hash_pair(u, _hash_pair(v1, w1, multiplier) + x, multiplier)
