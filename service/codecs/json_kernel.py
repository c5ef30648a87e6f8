"""The kernel that parses a `/v1` JSON request in place, after its syntax has been checked.

It stores the features as parsed values, and copies the other fields to a small JSON object for
msgspec. An error in the request's structure stops it. After an invalid value it continues, so that
it reports the same error as `Parser`, which validates the structure first.
"""

from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import (
    get_address,
    jit_inline,
    jit_internal,
    jit_nogil_kernel,
    load_i64,
    load_u8,
    store_i64,
)
from ctrserve.features.parsed_values import ABSENT
from ctrserve.features.readers.json_tokens import (
    ARRAY_END,
    ARRAY_START,
    COMMA,
    IGNORED_NAME,
    NULL_START,
    OBJECT_END,
    OBJECT_START,
    STATE_FIELDS,
    UNKNOWN_NAME,
    append_byte,
    append_text,
    close_container,
    count_elements,
    is_same_text,
    read_name,
    skip_separators,
    skip_value,
)
from ctrserve.features.readers.json_values import store_json_value

CONTEXT, ROWS, COLUMNS, FIRST_OPTION = range(4)  # the indices of the request's fields
NO_INDEX = -1

# Errors in the structure. The error codes of values are negative.
UNKNOWN_KEY, REPEATED_KEY, WRONG_CONTAINER, TOO_MANY_ROWS = range(1, 5)

NO_LENGTHS = _NULL_COLUMN, _ABSENT_COLUMN = -1, -2  # in `column_lengths`
_STOP = 0  # returned in place of an address
_MAX_ROWS = 2**32
_RECENT_KEY_COUNT = 128  # a power of 2

STATE_DTYPE = np.dtype(
    [
        *STATE_FIELDS,
        ("field", "i8"),  # the field being read, or NO_INDEX
        ("row_count", "i8"),
        ("error_code", "i8"),
        ("error_row", "i8"),
        ("error_column", "i8"),
        ("error_address", "i8"),  # an offset in the body, once the kernel returns
        ("error_rank", "i8"),  # the error of lowest rank is reported
        ("recent_keys", "i8", (_RECENT_KEY_COUNT, 3)),  # address, length and index, by position
    ]
)


@jit_internal
def _record_error(state: Any, code: int, rank: int, row: int, column: int, address: int) -> int:
    if not state.error_code or rank < state.error_rank:
        state.error_code, state.error_rank = code, rank
        state.error_row, state.error_column, state.error_address = row, column, address
    return _STOP


@jit_internal
def _stop_with_error(state: Any, code: int, row: int, column: int, address: int) -> int:
    return _record_error(state, code, -1, row, column, address)


@jit_inline
def _mark_absent(plan: Any, row_address: int) -> None:
    for column_index in range(len(plan)):
        store_i64(row_address + plan[column_index].offset, ABSENT)


@jit_inline
def _read_row_key(state: Any, names: Any, position: int, address: int) -> tuple[int, int]:
    """Like `read_name`, but faster if the previous row had the same key at this `position`."""
    keys, slot = state.recent_keys, position & (_RECENT_KEY_COUNT - 1)
    length = keys[slot, 1]
    if 0 < length <= state.end - address - 8 and is_same_text(keys[slot, 0], address, length):
        return skip_separators(address + length), keys[slot, 2]
    value_address, index = read_name(state, names, address)
    keys[slot, 0], keys[slot, 1], keys[slot, 2] = address, value_address - address, index
    return value_address, index


@jit_internal
def _read_row(state: Any, names: Any, plan: Any, row: int, row_address: int, address: int) -> int:
    """Read an object of features. `row` is NO_INDEX for the context."""
    if load_u8(address) != OBJECT_START:
        return _stop_with_error(state, WRONG_CONTAINER, row, NO_INDEX, address)
    _mark_absent(plan, row_address)
    address, position = skip_separators(address + 1), 0
    while load_u8(address) != OBJECT_END:
        value_address, index = _read_row_key(state, names, position, address)
        if index == UNKNOWN_NAME:
            return _stop_with_error(state, UNKNOWN_KEY, row, NO_INDEX, address)
        if index == IGNORED_NAME:
            address = skip_value(state, value_address)
        else:
            column = plan[index]
            destination = row_address + column.offset
            if load_i64(destination) != ABSENT:
                return _stop_with_error(state, REPEATED_KEY, row, NO_INDEX, address)
            address, code = store_json_value(state, column, destination, value_address, False)
            if code:
                store_i64(destination, code)
                _record_error(state, code, (row + 1) * len(plan) + index, row, index, value_address)
        address, position = skip_separators(address), position + 1
    return address + 1


@jit_inline
def _read_rows(state: Any, names: Any, plan: Any, parsed_values: Any, address: int) -> int:
    if load_u8(address) != ARRAY_START:
        return _stop_with_error(state, WRONG_CONTAINER, NO_INDEX, NO_INDEX, address)
    address, row = skip_separators(address + 1), 0
    while load_u8(address) != ARRAY_END:
        if row == len(parsed_values) and load_u8(address) == OBJECT_START:
            state.row_count = row + count_elements(state, address)[1]
            return _stop_with_error(state, TOO_MANY_ROWS, NO_INDEX, NO_INDEX, address)
        row_address = get_address(parsed_values) + row * parsed_values.strides[0]
        address = _read_row(state, names, plan, row, row_address, address)
        if address == _STOP:
            return _STOP
        address, row = skip_separators(address), row + 1
    state.row_count = row
    return address + 1


@jit_inline
def _read_column(
    state: Any, plan: Any, index: int, parsed_values: Any, address: int
) -> tuple[int, int]:
    """Store as many of an array's elements as fit. Return the address after it, and its length."""
    column, row = plan[index], 0
    destination = get_address(parsed_values) + column.offset
    address = skip_separators(address + 1)
    while row < len(parsed_values) and load_u8(address) != ARRAY_END:
        value_end, code = store_json_value(state, column, destination, address, False)
        if code:
            _record_error(state, code, (index + 1) * _MAX_ROWS + row, row, index, address)
        address, row = skip_separators(value_end), row + 1
        destination += parsed_values.strides[0]
    address, remaining_count = count_elements(state, address)
    return address + 1, row + remaining_count


@jit_inline
def _read_columns(
    state: Any, names: Any, plan: Any, parsed_values: Any, column_lengths: Any, address: int
) -> int:
    """Read an object of arrays. The caller must verify that `column_lengths` are equal."""
    if load_u8(address) != OBJECT_START:
        return _stop_with_error(state, WRONG_CONTAINER, NO_INDEX, NO_INDEX, address)
    for index in range(len(plan)):
        column_lengths[index] = _ABSENT_COLUMN
    address, row_count, max_ignored_length = skip_separators(address + 1), -1, 0
    while load_u8(address) != OBJECT_END and row_count <= len(parsed_values):
        key_address = address
        address, index = read_name(state, names, address)
        byte = load_u8(address)
        if index == UNKNOWN_NAME:
            return _stop_with_error(state, UNKNOWN_KEY, NO_INDEX, NO_INDEX, key_address)
        if index == IGNORED_NAME and byte == ARRAY_START:
            address, length = count_elements(state, skip_separators(address + 1))
            address, max_ignored_length = address + 1, max(max_ignored_length, length)
        elif index == IGNORED_NAME:
            address = skip_value(state, address)
        elif column_lengths[index] != _ABSENT_COLUMN:
            return _stop_with_error(state, REPEATED_KEY, NO_INDEX, NO_INDEX, key_address)
        elif byte == NULL_START:
            address, column_lengths[index] = address + 4, _NULL_COLUMN
        elif byte == ARRAY_START:
            address, column_lengths[index] = _read_column(
                state, plan, index, parsed_values, address
            )
            row_count = column_lengths[index] if row_count < 0 else row_count
        else:
            return _stop_with_error(state, WRONG_CONTAINER, NO_INDEX, index, address)
        address = skip_separators(address)
    state.row_count = max_ignored_length if row_count < 0 else row_count
    if state.row_count > len(parsed_values):
        return _stop_with_error(state, TOO_MANY_ROWS, NO_INDEX, NO_INDEX, address)
    for index in range(len(plan)):
        if column_lengths[index] < 0:
            for row in range(state.row_count):
                parsed_values[row, plan[index].offset >> 3] = ABSENT
    return address + 1


@jit_nogil_kernel
def count_object_starts(body: bytes) -> int:
    """Return `body.count(b"{")`. Unlike that method, this loop is vectorized."""
    address, count = get_address(body), 0
    for offset in range(len(body)):
        count += load_u8(address + offset) == OBJECT_START
    return count


@jit_nogil_kernel
def read_request(
    body: bytes,
    fields: Any,
    names: Any,
    plan: Any,
    context: Any,
    parsed_values: Any,
    column_lengths: Any,
    scratch: Any,
    states: Any,
) -> tuple[int, int, int, int]:
    """Fill `context` and `parsed_values`, and write the options to `scratch`.

    `scratch` must be 2 bytes larger than `body`, and `states` one zeroed record. Return the error
    code or 0, the row count, a bit mask of the fields that are not null, and the options' length.
    """
    state = states[0]
    state.end, state.scratch = get_address(body) + len(body), get_address(scratch)
    state.field = NO_INDEX
    append_byte(state, OBJECT_START)
    _mark_absent(plan, get_address(context))
    address, seen_fields, set_fields = skip_separators(get_address(body)), 0, 0
    if load_u8(address) == OBJECT_START:
        address = skip_separators(address + 1)
    else:
        address = _stop_with_error(state, WRONG_CONTAINER, NO_INDEX, NO_INDEX, address)
    while address != _STOP and load_u8(address) != OBJECT_END:
        key_address = address
        address, field = read_name(state, fields, address)
        if field == UNKNOWN_NAME or seen_fields >> field & 1:
            state.field, code = NO_INDEX, UNKNOWN_KEY if field == UNKNOWN_NAME else REPEATED_KEY
            _stop_with_error(state, code, NO_INDEX, NO_INDEX, key_address)
            break
        is_null = load_u8(address) == NULL_START
        state.field, seen_fields = field, seen_fields | 1 << field
        set_fields |= 0 if is_null else 1 << field
        if is_null:
            address += 4
        elif field == CONTEXT:
            address = _read_row(state, names, plan, NO_INDEX, get_address(context), address)
        elif field == ROWS:
            address = _read_rows(state, names, plan, parsed_values, address)
        elif field == COLUMNS:
            address = _read_columns(state, names, plan, parsed_values, column_lengths, address)
        else:
            address = skip_value(state, address)
            append_text(state, key_address, address)
            append_byte(state, COMMA)
        address = address and skip_separators(address)
    close_container(state, OBJECT_END)
    state.error_address -= get_address(body)
    return state.error_code, state.row_count, set_fields, state.scratch - get_address(scratch)
