"""Parsing of Arrow columns, with zero-copy access through Arrow's C data interface."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.features.kernels.intrinsics import (
    float_from_bits,
    float_from_bits32,
    get_address,
    jit_inline,
    jit_internal,
    jit_nogil_kernel,
    load_i32,
    load_i64,
    load_u8,
    load_u32,
)
from ctrserve.features.parsed_values import (
    LIST,
    MISSING,
    WRONG_TYPE,
    ParsedValues,
    ParsePlan,
    is_error_code,
)
from ctrserve.features.readers.list_ops import (
    append_list_item,
    finalize_list,
    store_split_text,
    store_value,
)
from ctrserve.features.value_rules import parse_boolean, parse_float, parse_integer, parse_text

_TEXT_VIEW, _TEXT, _LARGE_TEXT = range(3)
_INT32, _INT64, _UINT64, _FLOAT32, _FLOAT64, _BOOLEAN, _UNSUPPORTED = range(3, 10)
_TYPE_CODES = {
    pa.string_view(): _TEXT_VIEW,
    pa.string(): _TEXT,
    pa.binary(): _TEXT,
    pa.large_string(): _LARGE_TEXT,
    pa.large_binary(): _LARGE_TEXT,
    pa.int32(): _INT32,
    pa.int64(): _INT64,
    pa.uint64(): _UINT64,
    pa.float32(): _FLOAT32,
    pa.float64(): _FLOAT64,
    pa.bool_(): _BOOLEAN,
}
# Byte offsets of the fields of `struct ArrowArray`.
_OFFSET, _BUFFERS, _CHILDREN = 16, 40, 48
_MAX_INLINE_VIEW_BYTES = 12
_BLOCK_ROWS = 256  # rows are read in blocks, so that their parsed values stay in the CPU cache

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArrowReader:
    """Reads record batches of one schema. `column_indices` maps each field to a plan index, or -1."""

    def __init__(self, schema: pa.Schema, column_indices: Sequence[int]) -> None:
        self._cast_types: dict[int, pa.DataType] = {}
        field_specs = []
        for field_index, (data_type, column_index) in enumerate(
            zip(schema.types, column_indices, strict=True)
        ):
            if column_index < 0:
                continue
            supported_type = _get_supported_type(data_type)
            if supported_type != data_type:
                self._cast_types[field_index] = supported_type
            is_list = pa.types.is_large_list(supported_type) or pa.types.is_list(supported_type)
            offset_bytes = 0 if not is_list else 8 if pa.types.is_large_list(supported_type) else 4
            item_type = supported_type.value_type if is_list else supported_type
            field_specs.append(
                (field_index, column_index, _TYPE_CODES.get(item_type, _UNSUPPORTED), offset_bytes)
            )
        self._field_specs = np.array(field_specs, np.int64).reshape(-1, 4)

    def read_batch(
        self, batch: pa.RecordBatch, plan: ParsePlan, parsed_values: ParsedValues
    ) -> tuple[int, int, int]:
        """Parse a validated `batch` into `parsed_values`. Return (error code or 0, row, column)."""
        if self._cast_types:
            columns = batch.columns
            for field_index, data_type in self._cast_types.items():
                columns[field_index] = _cast_array(columns[field_index], data_type)
            batch = pa.RecordBatch.from_arrays(columns, names=batch.schema.names)
        _, capsule = batch.__arrow_c_array__()
        array = _get_capsule_pointer(capsule, b"arrow_array")
        return _parse_batch(array, batch.num_rows, self._field_specs, plan, parsed_values)


def _cast_array(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _cast_array(array.dictionary, data_type).take(array.indices)
    if not pa.types.is_decimal(array.type):
        return array.cast(data_type)
    # A decimal's scale does not affect its category: 2.50 is 2.5, and 0E-9 is 0.
    return pc.replace_substring_regex(array.cast(data_type), r"^(0)E.*|(\.\d*[1-9])0+$", r"\1\2")


def _get_supported_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type that `data_type` is cast to, losslessly, for the kernel to read it."""
    types = pa.types
    if types.is_dictionary(data_type):
        value_type = _get_supported_type(data_type.value_type)
        return pa.large_string() if types.is_string_view(value_type) else value_type  # no `take`
    if types.is_list(data_type):
        item_type = _get_supported_type(data_type.value_type)
        return data_type if item_type == data_type.value_type else pa.list_(item_type)
    if types.is_large_list(data_type) or types.is_fixed_size_list(data_type):
        return pa.large_list(_get_supported_type(data_type.value_type))
    if data_type in _TYPE_CODES or types.is_nested(data_type) or types.is_float16(data_type):
        return data_type
    return pa.int64() if types.is_integer(data_type) else pa.large_string()


@jit_inline
def _get_buffer(array: int, buffer_index: int) -> int:
    return load_i64(load_i64(array + _BUFFERS) + 8 * buffer_index)


@jit_inline
def _get_bit(bitmap: int, index: int) -> bool:
    return bool((load_u8(bitmap + (index >> 3)) >> (index & 7)) & 1)


@jit_inline
def _is_null(array: int, index: int) -> bool:
    validity = _get_buffer(array, 0)
    return validity != 0 and not _get_bit(validity, index)


@jit_inline
def _get_offsets(array: int, index: int, offset_bytes: int) -> tuple[int, int]:
    address = _get_buffer(array, 1) + offset_bytes * index
    if offset_bytes == 4:
        return load_i32(address), load_i32(address + 4)
    return load_i64(address), load_i64(address + 8)


@jit_inline
def _get_text_span(array: int, index: int, type_code: int) -> tuple[int, int]:
    if type_code == _TEXT_VIEW:  # a length, then short text or else a buffer index and an offset
        view = _get_buffer(array, 1) + 16 * index
        length = load_i32(view)
        if length <= _MAX_INLINE_VIEW_BYTES:
            return view + 4, length
        return _get_buffer(array, 2 + load_i32(view + 8)) + load_i32(view + 12), length
    start, end = _get_offsets(array, index, 4 if type_code == _TEXT else 8)
    return _get_buffer(array, 2) + start, end - start


@jit_inline
def _parse_element(column: Any, array: int, index: int, type_code: int) -> int:
    if type_code == _UNSUPPORTED:
        return WRONG_TYPE
    if _is_null(array, index):
        return MISSING
    if type_code <= _LARGE_TEXT:
        address, length = _get_text_span(array, index, type_code)
        return parse_text(column, address, length)
    values = _get_buffer(array, 1)
    if type_code == _FLOAT64:
        return parse_float(column, float_from_bits(load_i64(values + 8 * index)), False)
    if type_code == _FLOAT32:
        return parse_float(column, float_from_bits32(load_u32(values + 4 * index)), True)
    if type_code == _BOOLEAN:
        return parse_boolean(column, _get_bit(values, index))
    value = load_i32(values + 4 * index) if type_code == _INT32 else load_i64(values + 8 * index)
    return parse_integer(column, value, type_code == _UINT64)


@jit_internal
def _store_list(
    column: Any, destination: int, array: int, index: int, type_code: int, offset_bytes: int
) -> int:
    """Store an Arrow list or, if `offset_bytes` is 0, delimited text. Return an error code or 0."""
    if _is_null(array, index):
        return store_value(column, destination, MISSING)
    if column.value_type != LIST:
        return WRONG_TYPE
    if offset_bytes == 0:
        address, length = _get_text_span(array, index, type_code)
        return store_split_text(column, destination, address, length)
    items = load_i64(load_i64(array + _CHILDREN))
    start, end = _get_offsets(array, index, offset_bytes)
    item_count = 0
    for item_index in range(start, end):
        parsed_value = _parse_element(
            column, items, item_index + load_i64(items + _OFFSET), type_code
        )
        if is_error_code(parsed_value):
            return parsed_value
        item_count = append_list_item(column, destination, item_count, parsed_value)
    return finalize_list(column, destination, item_count)


@jit_nogil_kernel
def _parse_batch(
    batch: int, row_count: int, field_specs: Any, plan: Any, parsed_values: Any
) -> tuple[int, int, int]:
    for block_start in range(0, row_count, _BLOCK_ROWS):
        for spec_index in range(len(field_specs)):
            array = load_i64(load_i64(batch + _CHILDREN) + 8 * field_specs[spec_index, 0])
            column_index, type_code, offset_bytes = (
                field_specs[spec_index, 1],
                field_specs[spec_index, 2],
                field_specs[spec_index, 3],
            )
            column, array_offset = plan[column_index], load_i64(array + _OFFSET)
            is_list_input = offset_bytes != 0 or (
                column.value_type == LIST and type_code <= _LARGE_TEXT
            )
            for row_index in range(block_start, min(block_start + _BLOCK_ROWS, row_count)):
                destination = (
                    get_address(parsed_values)
                    + row_index * parsed_values.strides[0]
                    + column.offset
                )
                if is_list_input:
                    error_code = _store_list(
                        column,
                        destination,
                        array,
                        array_offset + row_index,
                        type_code,
                        offset_bytes,
                    )
                else:
                    error_code = store_value(
                        column,
                        destination,
                        _parse_element(column, array, array_offset + row_index, type_code),
                    )
                if error_code:
                    return error_code, row_index, column_index
    return 0, 0, 0
