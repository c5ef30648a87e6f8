"""Writing one column of one row of parsed values. Lists are split, truncated and padded.

`destination` is the address of the column's first element. Functions that can fail return an error
code, or 0 on success.
"""

from typing import Any

from ctrserve.features.kernels.intrinsics import (
    get_record_address,
    jit_inline,
    jit_internal,
    load_i64,
    load_u8,
    store_i64,
)
from ctrserve.features.kernels.unicode import get_space_length
from ctrserve.features.parsed_values import (
    ABSENT,
    MISSING,
    NORMALIZE,
    PADDING,
    REQUIRED,
    RETAIN_TEXT,
    WRONG_LENGTH,
    is_error_code,
)
from ctrserve.features.value_rules import parse_text

_SPACE = 0x20


@jit_inline
def store_value(column: Any, destination: int, parsed_value: int) -> int:
    """Store `parsed_value`. In a list column it is stored as a list of one item.

    Under the rule RETAIN_TEXT, the text that it was just parsed from follows it.
    """
    store_i64(destination, parsed_value)
    for index in range(1, column.width):
        element = PADDING
        if column.rules & RETAIN_TEXT and parsed_value >= 0:
            element = load_i64(get_record_address(column) + column.text_offset + 8 * (index - 1))
        store_i64(destination + 8 * index, element)
    if is_error_code(parsed_value):
        return parsed_value
    return WRONG_LENGTH if column.is_vector and parsed_value not in (MISSING, ABSENT) else 0


@jit_internal
def store_absent_value(column: Any, destination: int) -> int:
    """Store the value of a column that both a row and its context omit."""
    if not column.default_address:
        return store_value(column, destination, MISSING if column.optional else REQUIRED)
    for offset in range(0, 8 * column.width, 8):
        store_i64(destination + offset, load_i64(column.default_address + offset))
    return 0


@jit_internal
def store_split_text(column: Any, destination: int, address: int, length: int) -> int:
    """Split the text at `address` on the column's separator, and store the items as a list."""
    item_count, item_start, cursor, end = 0, address, address, address + length
    first_byte = column.separator & 0xFF
    while item_start <= end:
        while cursor < end and first_byte != load_u8(cursor) < 0xC0:
            cursor += 1
        separator_length = _match_separator(column, cursor, end)
        if cursor < end and not separator_length:
            cursor += 1
            continue
        parsed_value = parse_text(column, item_start, cursor - item_start)
        if is_error_code(parsed_value):
            return parsed_value
        # Blank text, or a run of spaces between numbers, is not a missing element of a vector.
        is_blank = cursor - item_start == length or (
            cursor == item_start and column.separator == _SPACE
        )
        if parsed_value != MISSING or not is_blank:
            item_count = append_list_item(column, destination, item_count, parsed_value)
        item_start = cursor = cursor + max(separator_length, 1)
    if item_count == 0:
        return store_value(column, destination, MISSING)
    return finalize_list(column, destination, item_count)


@jit_inline
def append_list_item(column: Any, destination: int, item_count: int, parsed_value: int) -> int:
    """Append to a list of `item_count` items and return the new count. Skip a missing item.

    In a vector, a missing item makes the count exceed the width, which `finalize_list` rejects.
    """
    if parsed_value == MISSING:
        return item_count + int(column.is_vector * (column.width + 1))
    if item_count < column.width:
        store_i64(destination + 8 * item_count, parsed_value)
    elif column.keep_last:
        store_i64(destination + 8 * (item_count % column.width), parsed_value)
    return item_count + 1


@jit_internal
def finalize_list(column: Any, destination: int, item_count: int) -> int:
    if column.is_vector and item_count != column.width:
        return WRONG_LENGTH if item_count else store_value(column, destination, MISSING)
    for index in range(item_count, column.width):
        store_i64(destination + 8 * index, PADDING)
    if column.keep_last and item_count > column.width:
        # The items are in a ring buffer; three reversals rotate the oldest to index 0.
        oldest, end = destination + 8 * (item_count % column.width), destination + 8 * column.width
        _reverse_range(destination, oldest)
        _reverse_range(oldest, end)
        _reverse_range(destination, end)
    return 0


@jit_internal
def _reverse_range(start: int, end: int) -> None:
    while end - start > 8:
        end -= 8
        first = load_i64(start)
        store_i64(start, load_i64(end))
        store_i64(end, first)
        start += 8


@jit_inline
def _match_separator(column: Any, address: int, end: int) -> int:
    """Return the byte length of the separator at `address`, or 0. Its spaces match any space."""
    cursor, index = address, 0
    while index < column.separator_length:
        if cursor >= end:
            return 0
        byte, expected_byte = load_u8(cursor), (column.separator >> (8 * index)) & 0xFF
        match_length = int(byte == expected_byte)
        if byte >= 0xC0 and expected_byte == _SPACE and column.rules & NORMALIZE:
            match_length = get_space_length(column.unicode_table, cursor, end)
        if not match_length:
            return 0
        cursor, index = cursor + match_length, index + 1
    return cursor - address
