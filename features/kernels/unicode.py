"""Unicode normalization in a kernel: the canonical decomposition (NFD), with every space as U+0020.

NFD unifies the same texts as NFC, and needs only a table lookup for each character. The table has a
uint32 for each code point: its combining class in bits 0-7, the byte length of its replacement in
bits 8-11, and the replacement's offset after the last entry in the other bits.
"""

import unicodedata
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import (
    jit_inline,
    jit_internal,
    load_u8,
    load_u32,
    store_u8,
)

MAX_EXPANSION = 3
"""The greatest ratio of a normalized text's UTF-8 length to the original's."""

CODE_POINT_COUNT = 0x30000  # higher code points have no decomposition or combining class
_REPLACEMENTS_OFFSET = 4 * CODE_POINT_COUNT
_SPACE = 0x20
_SPACES = "\u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))  # category Zs
_MAX_SORT_PASSES = 30  # Unicode's stream-safe limit on consecutive marks; keeps the time linear


@cache
def build_unicode_table() -> NDArray[np.uint8]:
    """Return the table, which stays at one address for the life of the process."""
    code_points = np.arange(CODE_POINT_COUNT, dtype="<u4")
    characters = code_points.tobytes().decode("utf-32-le", "surrogatepass")
    entries = np.fromiter(map(unicodedata.combining, characters), np.uint32)
    replacements = bytearray()
    for character in characters:
        if not unicodedata.is_normalized("NFD", character) or character in _SPACES:
            replacement = normalize_string(character).encode()
            entries[ord(character)] |= len(replacement) << 8 | len(replacements) << 12
            replacements += replacement
    return np.frombuffer(entries.tobytes() + replacements, np.uint8)


_SPACE_TRANSLATION = dict.fromkeys(map(ord, _SPACES), _SPACE)


def normalize_string(text: str) -> str:
    """Return what `normalize_text` writes for `text`."""
    return unicodedata.normalize("NFD", text).translate(_SPACE_TRANSLATION)


@jit_internal
def read_character(table: int, address: int, end: int) -> tuple[int, int]:
    """Return a character's byte length and table entry. An invalid byte is a character."""
    lead = load_u8(address)
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    if lead < 0xC0 or address + size > end:
        return 1, 0
    code_point = lead & (0xFF >> (size + 1))
    code_point = code_point << 6 | load_u8(address + 1) & 0x3F
    if size > 2:
        code_point = code_point << 6 | load_u8(address + 2) & 0x3F
    if size > 3:
        code_point = code_point << 6 | load_u8(address + 3) & 0x3F
    return size, load_u32(table + 4 * code_point) if code_point < CODE_POINT_COUNT else 0


@jit_inline
def get_space_length(table: int, address: int, end: int) -> int:
    """Return the byte length of the non-ASCII space at `address`, or 0 if there is none."""
    size, entry = read_character(table, address, end)
    is_space = entry & 0xF00 == 0x100 and load_u8(get_replacement(table, entry)) == _SPACE
    return size * is_space


@jit_inline
def get_replacement(table: int, entry: int) -> int:
    return table + _REPLACEMENTS_OFFSET + (entry >> 12)


@jit_inline
def _is_tibetan(address: int) -> bool:
    return load_u8(address) == 0xE0 and load_u8(address + 1) == 0xBD


@jit_internal
def normalize_text(table: int, address: int, length: int, output: int) -> int:
    """Write the normalized text to `output`, of `MAX_EXPANSION * length` bytes. Return its length."""
    end, cursor, needs_sorting, previous_entry = address + length, output, False, 0
    while address < end:
        if load_u8(address) < 0x80:
            store_u8(cursor, load_u8(address))
            address, cursor, previous_entry = address + 1, cursor + 1, 0
            continue
        size, entry = read_character(table, address, end)
        source, source_end = address, address + size
        if entry >> 8:
            source = get_replacement(table, entry)
            source_end = source + (entry >> 8 & 15)
        # A mark must follow another entry to be out of order. Three Tibetan vowels of class 0
        # decompose to marks.
        needs_sorting |= previous_entry != 0 and (
            entry & 0xFF != 0 or (entry != 0 and _is_tibetan(source))
        )
        while source < source_end:
            store_u8(cursor, load_u8(source))
            source, cursor = source + 1, cursor + 1
        address, previous_entry = address + size, entry
    pass_count = 0
    while needs_sorting and pass_count < _MAX_SORT_PASSES:
        needs_sorting, pass_count = _swap_unordered_marks(table, output, cursor), pass_count + 1
    return cursor - output


@jit_internal
def _swap_unordered_marks(table: int, address: int, end: int) -> bool:
    """Run one pass of a bubble sort by combining class. Return True if it changed the text."""
    has_swapped, previous_size, previous_class = False, 0, 0
    while address < end:
        size, entry = read_character(table, address, end)
        if 0 < entry & 0xFF < previous_class:
            has_swapped, start = True, address - previous_size
            pair = load_u32(address) & ((1 << 8 * size) - 1) | load_u32(start) << 8 * size
            for index in range(previous_size + size):
                store_u8(start + index, pair >> 8 * index)
        else:
            previous_size, previous_class = size, entry & 0xFF
        address += size
    return has_swapped
