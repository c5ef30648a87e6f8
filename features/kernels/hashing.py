"""XXH64, the hash of category keys. Stored vocabularies depend on it, so it must never change."""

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
_i64: Any = np.int64
_PRIME_1 = _u64(0x9E3779B185EBCA87)
_PRIME_2 = _u64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = _u64(0x165667B19E3779F9)
_PRIME_4 = _u64(0x85EBCA77C2B2AE63)
_PRIME_5 = _u64(0x27D4EB2F165667C5)


@jit_inline
def _rotate_left(value: Any, bit_count: int) -> Any:
    return (value << _u64(bit_count)) | (value >> _u64(64 - bit_count))


@jit_inline
def _mix_word(state: Any, word: Any) -> Any:
    return _rotate_left(state + _u64(word) * _PRIME_2, 31) * _PRIME_1


@jit_inline
def _merge_lane(state: Any, lane: Any) -> Any:
    return (state ^ _mix_word(_u64(0), lane)) * _PRIME_1 + _PRIME_4


@jit_internal
def hash_key(address: int, length: int, seed: int) -> int:
    return hash_key_inline(address, length, seed)


@jit_inline
def hash_key_inline(address: int, length: int, seed: int) -> int:
    """Return the top 63 bits of XXH64, which reserves negative values for sentinels and error codes."""
    end = address + length
    initial_state = _u64(seed)
    state = initial_state + _PRIME_5
    if length >= 32:
        a, b = initial_state + _PRIME_1 + _PRIME_2, initial_state + _PRIME_2
        c, d = initial_state, initial_state - _PRIME_1
        while address + 32 <= end:
            a, b = _mix_word(a, load_i64(address)), _mix_word(b, load_i64(address + 8))
            c, d = _mix_word(c, load_i64(address + 16)), _mix_word(d, load_i64(address + 24))
            address += 32
        state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
        state = _merge_lane(_merge_lane(_merge_lane(_merge_lane(state, a), b), c), d)
    state += _u64(length)
    while address + 8 <= end:
        state = (
            _rotate_left(state ^ _mix_word(_u64(0), load_i64(address)), 27) * _PRIME_1 + _PRIME_4
        )
        address += 8
    if address + 4 <= end:
        state = _rotate_left(state ^ (_u64(load_u32(address)) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
        address += 4
    while address < end:
        state = _rotate_left(state ^ (_u64(load_u8(address)) * _PRIME_5), 11) * _PRIME_1
        address += 1
    state = (state ^ (state >> _u64(33))) * _PRIME_2
    state = (state ^ (state >> _u64(29))) * _PRIME_3
    key: int = _i64((state ^ (state >> _u64(32))) >> _u64(1))
    return key
