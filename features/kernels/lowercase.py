"""`str.lower` in a kernel. The table has the layout of `unicode`'s, with flags in bits 0-7."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import jit_internal, load_u8, load_u32, store_u8
from ctrserve.features.kernels.unicode import CODE_POINT_COUNT, get_replacement, read_character

# A capital sigma takes its final form after a cased letter, unless one follows. Case-ignorable
# characters, such as accents, are skipped on both sides.
_CASED, _CASE_IGNORABLE, _IS_SIGMA = 1, 2, 4
_SIGMA, _FINAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"
_FINAL_SIGMA_LAST_BYTE, _SIGMA_LAST_BYTE = 0x82, 0x83


@cache
def build_lowercase_table() -> NDArray[np.uint8]:
    """Return the table, which stays at one address for the life of the process."""
    entries, replacements = np.zeros(CODE_POINT_COUNT, np.uint32), bytearray()
    for code_point, character in enumerate(map(chr, range(CODE_POINT_COUNT))):
        if f"a{character}{_SIGMA}".lower()[-1] != _FINAL_SIGMA:
            continue
        is_cased = (character + _SIGMA).lower()[-1] == _FINAL_SIGMA
        entry = (_CASED if is_cased else _CASE_IGNORABLE) | _IS_SIGMA * (character == _SIGMA)
        replacement = character.lower().encode()
        entries[code_point] = entry | len(replacement) << 8 | len(replacements) << 12
        replacements += replacement
    return np.frombuffer(entries.tobytes() + replacements, np.uint8)


@jit_internal
def lowercase_text(table: int, address: int, length: int, output: int) -> int:
    """Write the lower-case text to `output`, of `2 * length` bytes. Return its length."""
    end, cursor, follows_cased, final_sigma_end = address + length, output, False, 0
    while address < end:
        size, entry = 1, load_u32(table + 4 * load_u8(address))
        if load_u8(address) >= 0x80:
            size, entry = read_character(table, address, end)
        source = get_replacement(table, entry) if entry else address
        for index in range(entry >> 8 & 15 if entry else size):
            store_u8(cursor, load_u8(source + index))
            cursor += 1
        address += size
        if not entry & _CASE_IGNORABLE:
            if final_sigma_end and entry & _CASED:
                store_u8(final_sigma_end - 1, _SIGMA_LAST_BYTE)
            final_sigma_end = cursor if entry & _IS_SIGMA and follows_cased else 0
            if final_sigma_end:
                store_u8(cursor - 1, _FINAL_SIGMA_LAST_BYTE)
            follows_cased = entry & _CASED != 0
    return cursor - output
