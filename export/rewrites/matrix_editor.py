"""Build and match the nodes of the matrix form, in which each value has the shape [rows, width].

Its nodes are Gemm with a constant [inputs, outputs] weight, Slice and Concat of columns, Softmax of
all columns, elementwise operators whose constants are scalars or vectors, and table lookups. The
matchers accept only nodes that a `MatrixEditor` added, so they need not check for other variants.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import GraphEditor, get_constant, remove_if_unused
from ctrserve.export.graph_evaluation import ROWS

ELEMENTWISE_OPERATORS = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "LeakyRelu", "Log", "Max"),
    *("Min", "Mod", "Mul", "Neg", "Pow", "Relu", "Selu", "Sigmoid", "Sign", "Softplus", "Sqrt"),
    *("Sub", "Tanh"),
)
_MATRIX_FORM_KEY = "matrix_form"
# Weight decay leaves values so small that their products are denormal, which is slow on many CPUs.
FLUSH_TO_ZERO_THRESHOLD = 1e-18


class Affine(NamedTuple):
    """`x @ weight + bias`."""

    x: ir.Value
    weight: NDArray[np.float64]
    bias: NDArray[np.float64]


class ColumnRange(NamedTuple):
    matrix: ir.Value
    start: int
    stop: int


def get_width(matrix: ir.Value) -> int:
    assert matrix.shape is not None
    width = matrix.shape[1]
    assert isinstance(width, int)
    return width


def get_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def match_node(value: ir.Value, *op_types: str, single_use: bool = False) -> ir.Node | None:
    """Return the producer of `value` if it is a node of the matrix form with one of `op_types`."""
    node = value.producer()
    if node is None or node.op_type not in op_types or not node.meta.get(_MATRIX_FORM_KEY):
        return None
    return None if node.graph is None or (single_use and len(value.uses()) != 1) else node


def match_affine(value: ir.Value, *, single_use: bool = False) -> Affine | None:
    if (node := match_node(value, "Gemm", single_use=single_use)) is None:
        return None
    x, weight, *bias = get_inputs(node)
    bias_array = get_constant(bias[0]) if bias else np.zeros(get_width(value))
    return Affine(x, get_constant(weight).astype(np.float64), bias_array.astype(np.float64))


def match_lookup(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Return the table and the matrix of indices whose table rows `value` concatenates."""
    if (node := match_node(value, "Reshape")) is None:
        return None
    gather = match_node(get_inputs(node)[0], "Gather")
    return None if gather is None else (get_inputs(gather)[0], get_inputs(gather)[1])


def get_column_range(value: ir.Value) -> ColumnRange:
    """Return the columns that `value` slices, or else all of its own."""
    if (node := match_node(value, "Slice")) is None:
        return ColumnRange(value, 0, get_width(value))
    matrix, start, stop, _ = get_inputs(node)
    return ColumnRange(matrix, get_constant(start).item(), get_constant(stop).item())


def replace_matrix(old: ir.Value, new: ir.Value) -> None:
    """Redirect the uses of `old`, and remove unused nodes so that use counts stay exact."""
    old.replace_all_uses_with(new)
    if (node := old.producer()) is not None:
        remove_if_unused(node)


class MatrixEditor(GraphEditor):
    def add_matrix(
        self, op_type: str, width: int, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """Add a node whose output has the type of its first input, unless it is a Cast."""
        value = self.add_node(op_type, *inputs, **attributes)
        node, first_input = value.producer(), inputs[0]
        assert node is not None
        assert first_input is not None
        node.meta[_MATRIX_FORM_KEY] = True
        source = first_input if first_input.const_value is None else first_input.const_value
        value.type = ir.TensorType(ir.DataType(attributes.get("to") or source.dtype or 0))
        value.shape = ir.Shape([ROWS, width])
        return value

    def add_weight(self, weight: NDArray[Any]) -> ir.Value:
        return self.add_constant(np.where(np.abs(weight) < FLUSH_TO_ZERO_THRESHOLD, 0, weight))

    def add_affine(self, x: ir.Value, weight: NDArray[Any], bias: Any = 0.0) -> ir.Value:
        width = weight.shape[1]
        addend = [self.add_weight(np.broadcast_to(bias, width))] if np.any(bias) else []
        return self.add_matrix("Gemm", width, x, self.add_weight(weight), *addend)

    def add_arithmetic(self, op_type: str, first: ir.Value, *others: ir.Value) -> ir.Value:
        """Combine matrices of equal width, or of width 1, from left to right."""
        for other in others:
            first = self.add_matrix(op_type, max(map(get_width, (first, other))), first, other)
        return first

    def add_reshape(self, value: ir.Value, *sizes: int) -> ir.Value:
        """Reshape `value` to [rows, *sizes]."""
        shape = self.add_constant([-1, *sizes], np.int64)
        result = self.add_matrix("Reshape", 0, value, shape)
        result.shape = ir.Shape([ROWS, *sizes])
        return result

    def add_lookup(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        count, dim = get_width(indices), get_constant(table).shape[1]
        vectors = self.add_matrix("Gather", 0, table, indices)
        vectors.shape = ir.Shape([ROWS, count, dim])
        return self.add_reshape(vectors, count * dim)

    def add_columns(self, ranges: Sequence[ColumnRange]) -> ir.Value:
        """Concatenate `ranges`, with one Slice for ranges that are adjacent in their matrix."""
        parts = []
        for matrix, start, stop in merge_ranges(ranges):
            if stop - start < get_width(matrix):
                bounds = [self.add_constant([index], np.int64) for index in (start, stop, 1)]
                matrix = self.add_matrix("Slice", stop - start, matrix, *bounds)
            parts.append(matrix)
        if len(parts) == 1:
            return parts[0]
        return self.add_matrix("Concat", sum(map(get_width, parts)), *parts, axis=1)

    def add_selection(self, matrix: ir.Value, columns: Iterable[int]) -> ir.Value:
        return self.add_columns([ColumnRange(matrix, int(i), int(i) + 1) for i in columns])

    def add_concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        return self.add_columns([get_column_range(part) for part in parts])


def merge_ranges(ranges: Sequence[ColumnRange]) -> list[ColumnRange]:
    merged: list[ColumnRange] = []
    for current in ranges:
        if merged and merged[-1].matrix is current.matrix and merged[-1].stop == current.start:
            merged[-1] = merged[-1]._replace(stop=current.stop)
        else:
            merged.append(current)
    return merged
