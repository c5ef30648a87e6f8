"""The envelope of a `/v2` request: its JSON without the tensors' data, small enough for msgspec.

Each input's `data` array is replaced by `[offset]`, its position in the body, where a kernel later
parses it in place. Fields that the server does not read are dropped.
"""

from functools import cache
from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import (
    get_address,
    jit_internal,
    jit_nogil_kernel,
    load_u8,
    store_u8,
)
from ctrserve.features.readers.json_tokens import (
    ARRAY_END,
    ARRAY_START,
    COMMA,
    OBJECT_END,
    OBJECT_START,
    SPACE,
    STATE_FIELDS,
    UNKNOWN_NAME,
    NameTable,
    append_byte,
    append_text,
    close_container,
    decode_value_prefix,
    make_name_table,
    read_name,
    skip_separators,
    skip_value,
)
from ctrserve.service.codecs.base import MAX_ENVELOPE_BYTES, check_envelope_size
from ctrserve.service.codecs.json_syntax import make_repeated_key_error

_STATE_DTYPE = np.dtype(
    [
        *STATE_FIELDS,
        ("start", "i8"),  # the address of the text
        ("scratch_limit", "i8"),  # the kernel stops when the envelope exceeds this address
        ("repeated_key", "i8"),  # the offset of one, or 0
    ]
)
_ARRAY_FIELD = 0  # the index of "inputs" and of "data"
_OFFSET_DIGITS = 12
_ZERO = ord("0")


@cache
def _make_field_tables(
    request_fields: tuple[str, ...], input_fields: tuple[str, ...]
) -> tuple[NameTable, ...]:
    return tuple(
        make_name_table({name: 0 if name == array else 1 + i for i, name in enumerate(names)})
        for names, array in ((request_fields, "inputs"), (input_fields, "data"))
    )


def extract_envelope(
    text: bytes, request_fields: tuple[str, ...], input_fields: tuple[str, ...]
) -> Any:
    """Return a buffer with the envelope of `text`, which has passed the syntax check."""
    # An offset can triple the size of its member, and the last member can exceed the limit.
    scratch = np.empty(min(3 * len(text), MAX_ENVELOPE_BYTES) + len(text) + 64, np.uint8)
    request_table, input_table = _make_field_tables(request_fields, input_fields)
    length, repeated_key = _copy_request(
        text, request_table, input_table, scratch, MAX_ENVELOPE_BYTES, np.zeros(1, _STATE_DTYPE)
    )
    if repeated_key:
        raise make_repeated_key_error(decode_value_prefix(text, repeated_key))
    check_envelope_size(length)
    return scratch[:length]


@jit_internal
def _copy_value(state: Any, address: int) -> int:
    value_end = skip_value(state, address)
    append_text(state, address, value_end)
    return value_end


@jit_internal
def _copy_next_key(state: Any, fields: Any, address: int, seen: int) -> tuple[int, int, int]:
    """Copy an object's next key that is in `fields`. `seen` is a bit mask of the earlier ones.

    Return its value's address, its index and the new mask. At the object's end, close the copy and
    return the address after it and UNKNOWN_NAME.
    """
    address = skip_separators(address)
    while load_u8(address) != OBJECT_END:
        value_address, field = read_name(state, fields, address)
        if field == UNKNOWN_NAME or state.scratch > state.scratch_limit:
            address = skip_separators(skip_value(state, value_address))
            continue
        if seen >> field & 1:
            state.repeated_key = state.repeated_key or address - state.start
        append_text(state, address, value_address)
        return value_address, field, seen | 1 << field
    close_container(state, OBJECT_END)
    return address + 1, UNKNOWN_NAME, seen


@jit_internal
def _append_offset(state: Any, offset: int) -> None:
    append_byte(state, ARRAY_START)
    for index in range(_OFFSET_DIGITS - 1, -1, -1):
        store_u8(state.scratch + index, _ZERO + offset % 10 if offset else SPACE)
        offset //= 10
    state.scratch += _OFFSET_DIGITS
    append_byte(state, ARRAY_END)


@jit_internal
def _copy_input(state: Any, fields: Any, address: int) -> int:
    if load_u8(address) != OBJECT_START:
        return _copy_value(state, address)
    append_byte(state, OBJECT_START)
    address, field, seen = _copy_next_key(state, fields, address + 1, 0)
    while field != UNKNOWN_NAME:
        if field == _ARRAY_FIELD and load_u8(address) == ARRAY_START:
            _append_offset(state, address - state.start)
            address = skip_value(state, address)
        else:
            address = _copy_value(state, address)
        append_byte(state, COMMA)
        address, field, seen = _copy_next_key(state, fields, address, seen)
    return address


@jit_internal
def _copy_inputs(state: Any, fields: Any, address: int) -> int:
    append_byte(state, ARRAY_START)
    address = skip_separators(address + 1)
    while load_u8(address) != ARRAY_END:
        if state.scratch > state.scratch_limit:
            address = skip_value(state, address)
        else:
            address = _copy_input(state, fields, address)
            append_byte(state, COMMA)
        address = skip_separators(address)
    close_container(state, ARRAY_END)
    return address + 1


@jit_nogil_kernel
def _copy_request(
    text: bytes, request_fields: Any, input_fields: Any, scratch: Any, max_bytes: int, states: Any
) -> tuple[int, int]:
    """Write the envelope to `scratch`. Return its length, and the offset of a repeated key or 0."""
    state = states[0]
    state.start, state.end = get_address(text), get_address(text) + len(text)
    state.scratch = get_address(scratch)
    state.scratch_limit = state.scratch + max_bytes
    address = skip_separators(state.start)
    if load_u8(address) != OBJECT_START:  # msgspec reports its type
        append_text(state, address, state.end)
        return state.scratch - get_address(scratch), 0
    append_byte(state, OBJECT_START)
    address, field, seen = _copy_next_key(state, request_fields, address + 1, 0)
    while field != UNKNOWN_NAME:
        if field == _ARRAY_FIELD and load_u8(address) == ARRAY_START:
            address = _copy_inputs(state, input_fields, address)
        else:
            address = _copy_value(state, address)
        append_byte(state, COMMA)
        address, field, seen = _copy_next_key(state, request_fields, address, seen)
    return state.scratch - get_address(scratch), state.repeated_key
