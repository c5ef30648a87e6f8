"""Parsing of the Open Inference Protocol's binary and JSON tensors, with no copy of the request body."""

from typing import Any

import numpy as np

from ctrserve.features.kernels.intrinsics import (
    float_from_bits,
    float_from_bits32,
    get_address,
    jit_inline,
    jit_internal,
    jit_nogil_kernel,
    load_i64,
    load_u8,
    load_u32,
)
from ctrserve.features.parsed_values import LIST, is_error_code
from ctrserve.features.readers.json_tokens import (
    ARRAY_END,
    ARRAY_START,
    count_elements,
    skip_separators,
)
from ctrserve.features.readers.json_values import parse_json_item, store_json_value
from ctrserve.features.readers.list_ops import (
    append_list_item,
    finalize_list,
    store_split_text,
    store_value,
)
from ctrserve.features.value_rules import parse_boolean, parse_float, parse_integer, parse_text

# A type code is a type class plus the byte size of an element or, for text, of its length prefix.
_TEXT, _BOOLEAN, _FLOAT, _SIGNED, _UNSIGNED = range(0, 80, 16)
_SIZE_MASK = 15
TYPE_CODES = {
    "BYTES": _TEXT + 4,
    "BOOL": _BOOLEAN + 1,
    "FP32": _FLOAT + 4,
    "FP64": _FLOAT + 8,
    **{f"INT{8 * size}": _SIGNED + size for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": _UNSIGNED + size for size in (1, 2, 4, 8)},
}
_NUMPY_TYPE_CHARACTERS = {_BOOLEAN: "b", _FLOAT: "f", _SIGNED: "i", _UNSIGNED: "u"}

# Error codes for data that does not match its shape. Those for values are negative.
SIZE_MISMATCH, COUNT_MISMATCH, ROW_MISMATCH = 1, 2, 3

# The fields of a tensor's descriptor. The width is the number of elements in a row.
DESCRIPTOR_LENGTH = 6
_COLUMN, _TYPE_CODE, _ROW_COUNT, _WIDTH, _OFFSET, _BYTE_SIZE = range(DESCRIPTOR_LENGTH)
JSON_VECTOR, JSON_MATRIX = -1, -2  # in place of the byte size

_MAX_DISPLAY_BYTES = 256


def read_element(body: bytes, offset: int, type_code: int) -> Any:
    """Return the element at `offset` as a Python value, for an error message."""
    size = type_code & _SIZE_MASK
    if type_code - size == _TEXT:
        length = min(int.from_bytes(body[offset : offset + size], "little"), _MAX_DISPLAY_BYTES)
        return body[offset + size : offset + size + length].decode(errors="replace")
    dtype = f"<{_NUMPY_TYPE_CHARACTERS[type_code - size]}{size}"
    value = np.frombuffer(body, dtype, 1, offset)[0]
    # float32 keeps its type, because it represents fewer integer IDs exactly.
    return value if type_code == TYPE_CODES["FP32"] else value.item()


@jit_inline
def _find_element_end(address: int, end: int, type_code: int) -> int:
    """Return the address after the element. It exceeds `end` if the element is truncated."""
    fixed_end = address + (type_code & _SIZE_MASK)
    is_text = type_code < _BOOLEAN
    return fixed_end + load_u32(address) if is_text and fixed_end <= end else fixed_end


@jit_internal
def _parse_element(column: Any, address: int, type_code: int) -> int:
    size = type_code & _SIZE_MASK
    type_class = type_code - size
    if type_class == _TEXT:
        return parse_text(column, address + size, load_u32(address))
    if type_class == _BOOLEAN:
        return parse_boolean(column, load_u8(address) != 0)
    if type_class == _FLOAT:
        if size == 4:
            return parse_float(column, float_from_bits32(load_u32(address)), True)
        return parse_float(column, float_from_bits(load_i64(address)), False)
    value, unused_bits = 0, 64 - 8 * size
    for byte_index in range(size):
        value |= load_u8(address + byte_index) << (8 * byte_index)
    if type_class == _SIGNED:
        value = (value << unused_bits) >> unused_bits
    return parse_integer(column, value, type_class == _UNSIGNED)


@jit_inline
def _parse_row(
    column: Any, destination: int, address: int, end: int, type_code: int, width: int
) -> tuple[int, int]:
    """Return an error code and its element's address, or 0 and the address after the row."""
    item_count, row_start = 0, address
    for _ in range(width):
        element_end = _find_element_end(address, end, type_code)
        if element_end > end:
            return SIZE_MISMATCH, address
        if width > 1:
            parsed_value = _parse_element(column, address, type_code)
            if is_error_code(parsed_value):
                return parsed_value, address
            item_count = append_list_item(column, destination, item_count, parsed_value)
        else:
            if type_code < _BOOLEAN and column.value_type == LIST:
                text_start = address + 4
                error_code = store_split_text(
                    column, destination, text_start, element_end - text_start
                )
            else:
                parsed_value = _parse_element(column, address, type_code)
                error_code = store_value(column, destination, parsed_value)
            return error_code, address if error_code else element_end
        address = element_end
    error_code = finalize_list(column, destination, item_count)
    return error_code, row_start if error_code else address


@jit_inline
def _parse_binary_tensor(
    column: Any, destination: int, stride: int, descriptor: Any, address: int
) -> tuple[int, int, int]:
    end = address + descriptor[_BYTE_SIZE]
    for row_index in range(descriptor[_ROW_COUNT]):
        error_code, address = _parse_row(
            column, destination, address, end, descriptor[_TYPE_CODE], descriptor[_WIDTH]
        )
        if error_code:
            return error_code, row_index, address
        destination += stride
    return SIZE_MISMATCH if address != end else 0, 0, address


@jit_internal
def _parse_json_row(
    state: Any, column: Any, destination: int, address: int, width: int, is_float32: bool
) -> tuple[int, int]:
    """Return an error code and its element's address, or 0 and the address of the next token."""
    if width == 1 and load_u8(address) != ARRAY_END:
        value_end, error_code = store_json_value(state, column, destination, address, is_float32)
        return error_code, address if error_code else skip_separators(value_end)
    item_count, row_start = 0, address
    for _ in range(width):
        if load_u8(address) == ARRAY_END:
            return COUNT_MISMATCH, address
        item_end, parsed_value = parse_json_item(state, column, address, is_float32)
        if is_error_code(parsed_value):
            return parsed_value, address
        item_count = append_list_item(column, destination, item_count, parsed_value)
        address = skip_separators(item_end)
    error_code = finalize_list(column, destination, item_count)
    return error_code, row_start if error_code else address


@jit_inline
def _parse_json_tensor(
    state: Any, column: Any, destination: int, stride: int, descriptor: Any, start: int
) -> tuple[int, int, int]:
    """Parse `data`, which is flat or nested like the shape. COUNT_MISMATCH comes with its count."""
    # An id that is declared as FP32 may already be rounded.
    is_float32 = descriptor[_TYPE_CODE] == _FLOAT + 4 and not column.has_numbers
    address = start = skip_separators(start + 1)
    is_nested = descriptor[_BYTE_SIZE] == JSON_MATRIX and load_u8(start) == ARRAY_START
    row_index, row_count = 0, descriptor[_ROW_COUNT]
    while row_index < row_count and not (is_nested and load_u8(address) == ARRAY_END):
        if is_nested:
            if load_u8(address) != ARRAY_START:
                return ROW_MISMATCH, row_index, address
            address = skip_separators(address + 1)
        error_code, address = _parse_json_row(
            state, column, destination, address, descriptor[_WIDTH], is_float32
        )
        if error_code < 0:
            return error_code, row_index, address
        if is_nested:
            if error_code or load_u8(address) != ARRAY_END:
                return ROW_MISMATCH, row_index, address
            address = skip_separators(address + 1)
        elif error_code:
            break
        row_index, destination = row_index + 1, destination + stride
    if row_index == row_count and load_u8(address) == ARRAY_END:
        return 0, 0, address
    element_count = count_elements(state, start)[1]
    return COUNT_MISMATCH, element_count * (descriptor[_WIDTH] if is_nested else 1), address


@jit_nogil_kernel
def parse_tensors(
    body: bytes,
    descriptors: Any,
    plan: Any,
    context: Any,
    parsed_values: Any,
    scratch: Any,
    states: Any,
) -> tuple[int, int, int, int]:
    """Fill the tensors' columns. Return an error code or 0, tensor index, row index and offset.

    A tensor of one row goes to `context`. Preconditions: the others have as many rows as
    `parsed_values`; each lies within `body`, and is checked JSON no larger than `scratch` unless
    it is binary; only the tensor of a list feature has a width other than 1.
    """
    state, body_address, stride = states[0], get_address(body), 8 * context.shape[1]
    state.end, state.scratch = body_address + len(body), get_address(scratch)
    for index in range(len(descriptors)):
        descriptor = descriptors[index]
        column, address = plan[descriptor[_COLUMN]], body_address + descriptor[_OFFSET]
        is_context = descriptor[_ROW_COUNT] == 1
        destination = get_address(context if is_context else parsed_values) + column.offset
        if descriptor[_BYTE_SIZE] < 0:
            result = _parse_json_tensor(state, column, destination, stride, descriptor, address)
        else:
            result = _parse_binary_tensor(column, destination, stride, descriptor, address)
        if result[0]:
            return result[0], index, result[1], result[2] - body_address
    return 0, 0, 0, 0
