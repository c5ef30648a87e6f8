"""Parsing of Open Inference Protocol inputs: one tensor per feature, with one row for context."""

from typing import Annotated, Any

import msgspec
import numpy as np

from ctrserve.common.errors import FeatureError, format_value, truncate_text
from ctrserve.features.parsed_values import ABSENT, ParsedValues
from ctrserve.features.readers.json_tokens import STATE_FIELDS, decode_value_prefix
from ctrserve.features.readers.parser import Parser
from ctrserve.service.codecs.base import check_row_count
from ctrserve.service.codecs.v2_tensors import (
    COUNT_MISMATCH,
    DESCRIPTOR_LENGTH,
    JSON_MATRIX,
    JSON_VECTOR,
    ROW_MISMATCH,
    SIZE_MISMATCH,
    TYPE_CODES,
    parse_tensors,
    read_element,
)
from ctrserve.service.errors import MalformedRequestError

_STATE_DTYPE = np.dtype(STATE_FIELDS)
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]


class _InputParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_size: _Size | None = None


class InputTensor(msgspec.Struct, gc=False):
    name: str
    shape: list[_Size]
    datatype: str
    parameters: _InputParameters | None = None
    data: tuple[int] | None = None  # the offset of the array in the body; see `v2_envelope`


def _make_input_error(name: str, reason: str) -> MalformedRequestError:
    return MalformedRequestError(f"inputs.{truncate_text(name)}: {reason}")


def parse_inputs(
    inputs: list[InputTensor], body: bytes, json_length: int, parser: Parser, max_rows: int
) -> ParsedValues:
    """Parse JSON and binary tensors. The binary data starts at `json_length` in `body`."""
    columns, index_by_name = parser.columns, parser.names.index_by_name
    is_sent, offset = [False] * len(columns), json_length
    descriptor_fields: list[int] = []
    row_count, row_count_source = 1, ""
    for tensor in inputs:
        name, shape = tensor.name, tensor.shape
        size = None if tensor.parameters is None else tensor.parameters.binary_data_size
        if (size is None) == (tensor.data is None):
            raise _make_input_error(name, "set either data or the parameter binary_data_size")
        if size:
            offset += size
            if offset > len(body):
                raise _make_input_error(name, f"binary_data_size {size} exceeds the remaining body")
        if (index := index_by_name.get(name)) is None:
            raise parser.names.make_unknown_name_error(name, "inputs")
        if index < 0:
            continue
        if is_sent[index]:
            raise FeatureError(f"inputs.{name}", "duplicate input name")
        is_sent[index] = True
        if (type_code := TYPE_CODES.get(tensor.datatype)) is None:
            supported, received = ", ".join(TYPE_CODES), format_value(tensor.datatype)
            raise _make_input_error(name, f"datatype must be one of {supported}; got {received}")
        length, width = (
            (shape[0], 1) if len(shape) == 1 else _parse_shape(tensor, columns[index].value_type)
        )
        if length != row_count and length != 1:
            if row_count_source:
                reason = f"has {length} rows, but {row_count_source} has {row_count}"
                raise FeatureError(f"inputs.{name}", reason)
            check_row_count(length, max_rows)
            row_count, row_count_source = length, name
        if size is not None:
            descriptor_fields += index, type_code, length, width, offset - size, size
        elif tensor.data:
            layout = JSON_MATRIX if len(shape) == 2 else JSON_VECTOR
            descriptor_fields += index, type_code, length, width, tensor.data[0], layout
    if offset != len(body):
        raise MalformedRequestError(
            f"the body has {len(body) - offset} bytes that belong to no input"
        )
    descriptors = np.array(descriptor_fields, np.int64).reshape(-1, DESCRIPTOR_LENGTH)
    matrix = np.full((1 + row_count, parser.width), ABSENT, np.int64)
    context, parsed_values = matrix[:1], matrix[1:]
    scratch, states = np.empty(json_length, np.uint8), np.empty(1, _STATE_DTYPE)
    error_code, tensor_index, row_index, error_offset = parse_tensors(
        body, descriptors, parser.plan, context, parsed_values, scratch, states
    )
    if error_code:
        descriptor = descriptors[tensor_index].tolist()
        raise _make_tensor_error(parser, body, descriptor, error_code, row_index, error_offset)
    return parser.complete_rows(parsed_values, context, "inputs")


def _parse_shape(tensor: InputTensor, value_type: str) -> tuple[int, int]:
    """Return the tensor's row count and its element count per row."""
    length, width = [*tensor.shape[:2], 1, 1][:2]
    if len(tensor.shape) > 2 or (width != 1 and value_type != "list"):
        expected = "[rows] or [rows, items]" if value_type == "list" else "[rows] or [rows, 1]"
        received = truncate_text(str(tensor.shape[:20]))
        raise FeatureError(f"inputs.{tensor.name}", f"the shape must be {expected}, got {received}")
    return length, width


def _make_tensor_error(
    parser: Parser, body: bytes, descriptor: list[int], error_code: int, row_index: int, offset: int
) -> Exception:
    """Return the exception for an error of `parse_tensors`."""
    index, type_code, length, width, _, size = descriptor
    if error_code > 0:
        reason = {
            SIZE_MISMATCH: "binary_data_size does not match shape and datatype",
            COUNT_MISMATCH: f"shape requires {length * width} values, but data has {row_index}",
            ROW_MISMATCH: f"each row of data must be an array of length {width}",
        }[error_code]
        return _make_input_error(parser.columns[index].name, reason)
    value: Any = (
        decode_value_prefix(body, offset) if size < 0 else read_element(body, offset, type_code)
    )
    is_category = not parser.plan[index]["has_numbers"]
    if type_code == TYPE_CODES["FP32"] and is_category and isinstance(value, float):
        with np.errstate(over="ignore"):
            value = np.float32(value)
    return parser.make_error(error_code, "inputs", row_index, index, value)
