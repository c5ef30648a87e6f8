"""Restate a graph as operations on [rows, width] matrices.

Before: `Squeeze(x0 * (MatMul(W, Unsqueeze(x, 2)) + b))`, one matrix-vector product for each row.
After: `x0 * (Gemm(x, Wᵀ) + b)`, one matrix product for the batch.

Reshapes, transposes, slices and stacks add no node: they change which columns a view refers to. A
node without a matrix form stays, and reads its inputs in their original shapes.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import get_attributes, get_constant, remove_if_unused
from ctrserve.export.rewrites.column_views import (
    MAX_STACK_SIZE,
    ColumnViews,
    NoMatrixFormError,
    View,
    get_row_axis,
    get_view_shape,
    require_row_major,
)
from ctrserve.export.rewrites.contraction import Operand, label_operands
from ctrserve.export.rewrites.indexing import INDEXING_OPERATORS, index_views, require_constant
from ctrserve.export.rewrites.matrix_editor import (
    ELEMENTWISE_OPERATORS,
    MatrixEditor,
    get_inputs,
    get_width,
)

_Input = View | ir.Value | None
"""A view, a constant, or an omitted optional input."""


def flatten_graph(graph: ir.Graph) -> None:
    """Rewrite `graph`, whose shapes `annotate_shapes` has set."""
    nodes, flattener = list(graph), _Flattener(graph)
    for node in nodes:
        with suppress(NoMatrixFormError):
            flattener.flatten_node(node)
    for node in reversed(nodes):
        for value in node.outputs:
            is_read = value.uses() and not value.is_graph_output()
            if is_read and value in flattener.views.computed_views:
                with suppress(NoMatrixFormError):
                    value.replace_all_uses_with(flattener.views.build_tensor(value))
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            # Only this node: a matrix that is unused so far may replace an earlier value.
            graph.remove(node, safe=True)
    for node in list(graph):
        remove_if_unused(node)


class _Flattener:
    def __init__(self, graph: ir.Graph) -> None:
        self._editor = MatrixEditor(graph)
        self.views = ColumnViews(self._editor)

    def flatten_node(self, node: ir.Node) -> None:
        if node.domain:
            return
        if node.op_type == "Shape":
            self._detach_shape(node)
            return
        shapes = [get_view_shape(value) for value in node.outputs]
        if node.op_type == "Gather" and get_constant(node.inputs[0]) is not None:
            results = [self._flatten_lookup(node)]
        elif node.op_type in INDEXING_OPERATORS:
            results = index_views(node, self.views)
        elif len(shapes) == 1:
            results = [self._flatten_arithmetic(node, shapes[0])]
        else:
            return
        for value, view, shape in zip(node.outputs, results, shapes, strict=True):
            self.views.computed_views[value] = view.reshape(shape)

    def _detach_shape(self, node: ir.Node) -> None:
        """Read the row count from a graph input, so that no tensor is computed only for its shape."""
        editor, attributes, (x,) = self._editor, get_attributes(node), get_inputs(node)
        axes = slice(attributes.get("start"), attributes.get("end"))
        is_row_axis = np.arange(len(get_view_shape(x)))[axes] == get_row_axis(x)
        assert node.graph is not None
        row_count = editor.add_node("Shape", node.graph.inputs[0], end=1)
        sizes = [
            row_count if is_rows else editor.add_constant([size], np.int64)
            for is_rows, size in zip(is_row_axis, get_view_shape(x)[axes], strict=True)
        ]
        node.outputs[0].replace_all_uses_with(editor.add_node("Concat", *sizes, axis=0))

    def _get_input(self, value: ir.Value | None) -> _Input:
        is_variable = value is not None and value.const_value is None
        return self.views.get_view(value) if value is not None and is_variable else value

    def _flatten_lookup(self, node: ir.Node) -> View:
        table, indices = get_inputs(node)
        if get_constant(table).ndim != 2 or node.attributes.get_int("axis", 0) != 0:
            raise NoMatrixFormError
        require_row_major(indices)
        index_matrix = self.views.build_matrix(self.views.get_view(indices))
        return self.views.add_view(self._editor.add_lookup(table, index_matrix))

    def _flatten_arithmetic(self, node: ir.Node, shape: tuple[int, ...]) -> View:
        op_type, attributes = node.op_type, get_attributes(node)
        if op_type in ELEMENTWISE_OPERATORS:
            inputs = [self._get_input(value) for value in node.inputs]
            return self._apply_elementwise(op_type, shape, *inputs, **attributes)
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            raise NoMatrixFormError
        if op_type in ("Einsum", "Gemm", "MatMul"):
            return self._flatten_product(node, shape)
        if op_type == "BatchNormalization" and not attributes.get("training_mode"):
            return self._flatten_batch_norm(node, shape)
        if op_type == "Softmax" and shape[attributes.get("axis", -1)] == math.prod(shape) > 1:
            x = self.views.build_matrix(self.views.get_view(get_inputs(node)[0]))
            return self.views.add_view(self._editor.add_matrix("Softmax", get_width(x), x, axis=1))
        if op_type == "ReduceSum" and len(node.inputs) == 2:
            view, axes = self.views.get_view(get_inputs(node)[0]), require_constant(node.inputs[1])
            if axes.size == 1:
                return self._sum_stack(view, axes.item() % view.ndim)
        raise NoMatrixFormError

    def _apply_elementwise(
        self, op_type: str, shape: tuple[int, ...], *inputs: _Input, **attributes: Any
    ) -> View:
        """Apply an operator to whole tensors, or to each matrix of a stack, to keep them apart."""
        views = [np.broadcast_to(x, shape) for x in inputs if isinstance(x, np.ndarray)]
        axis = self.views.find_stack_axis(views)
        keys: list[Any] = (
            [()] if axis is None else [(*[slice(None)] * axis, i) for i in range(shape[axis])]
        )
        result = np.empty(shape, np.int64)
        for key in keys:
            operands = [self._build_operand(x, shape, key) for x in inputs]
            width = result[key].size
            sizes = [
                get_width(x) if x.const_value is None else x.const_value.size
                for x in operands
                if x is not None
            ]
            if max(sizes) != width or not views:
                raise NoMatrixFormError
            matrix = self._editor.add_matrix(op_type, width, *operands, **attributes)
            result[key] = self.views.add_view(matrix).reshape(result[key].shape)
        return result

    def _build_operand(self, x: _Input, shape: tuple[int, ...], key: Any) -> ir.Value | None:
        if x is None:
            return None
        if isinstance(x, np.ndarray):
            columns = np.broadcast_to(x, shape)[key].ravel()
            return self.views.build_matrix(columns[:1] if np.ptp(columns) == 0 else columns)
        array = get_constant(x)
        elements = (
            array.reshape(()) if array.size == 1 else np.broadcast_to(array, shape)[key].ravel()
        )
        return self._editor.add_constant(elements, array.dtype)

    def _sum_stack(self, view: View, axis: int) -> View:
        if self.views.find_stack_axis([view]) != axis:
            raise NoMatrixFormError
        terms = map(self.views.build_matrix, np.moveaxis(view, axis, 0))
        return self.views.add_view(self._editor.add_arithmetic("Add", *terms))

    def _flatten_batch_norm(self, node: ir.Node, shape: tuple[int, ...]) -> View:
        x, *parameters = get_inputs(node)
        weight, bias, mean, variance = (
            require_constant(value).astype(np.float64).reshape(-1, *[1] * (len(shape) - 2))
            for value in parameters
        )
        scale = weight / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        scale_value, shift_value = map(self._editor.add_constant, (scale, bias - mean * scale))
        scaled = self._apply_elementwise("Mul", shape, self.views.get_view(x), scale_value)
        return self._apply_elementwise("Add", shape, scaled, shift_value)

    def _flatten_product(self, node: ir.Node, shape: tuple[int, ...]) -> View:
        attributes, values = get_attributes(node), get_inputs(node)
        if not attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
            raise NoMatrixFormError
        factors, addends = (values[:2], values[2:]) if node.op_type == "Gemm" else (values, [])
        is_weight = [value.const_value is not None for value in factors]
        arrays = [
            get_constant(x) if x.const_value is not None else self.views.get_view(x)
            for x in factors
        ]
        first, second, letters = label_operands(node, arrays)
        if any(is_weight):
            x, weight = (second, first) if is_weight[0] else (first, second)
            result = self._multiply_by_weight(x, weight, letters, node)
        else:
            result = self._multiply_views(first, second, letters)
        result = result.reshape(shape)
        for addend in addends:
            result = self._apply_elementwise("Add", shape, result, self._get_input(addend))
        return result

    def _multiply_by_weight(self, x: Operand, weight: Operand, letters: str, node: ir.Node) -> View:
        """Add one Gemm, or one for each expert if the weight is a stack of matrices."""
        stacked = "".join(c for c in letters if c in x.letters)
        summed = "".join(c for c in x.letters if c not in letters)
        produced = "".join(c for c in letters if c not in x.letters)
        inputs = x.align_axes(stacked + summed)
        weights: NDArray[Any] = weight.align_axes(stacked + summed + produced)
        stack_shape = inputs.shape[: len(stacked)]
        # One weight for many vectors of a row is a single large product already.
        if weights.shape[: len(stacked)] != stack_shape or math.prod(stack_shape) > MAX_STACK_SIZE:
            raise NoMatrixFormError
        result = np.empty(stack_shape + weights.shape[len(stacked + summed) :], np.int64)
        for key in np.ndindex(stack_shape):
            matrix = self.views.build_matrix(inputs[key])
            product = self._editor.add_affine(matrix, weights[key].reshape(get_width(matrix), -1))
            product.meta.update(node.outputs[0].meta)  # has the weight's name, for `inspect`
            result[key] = self.views.add_view(product).reshape(result[key].shape)
        return Operand(result, stacked + produced).align_axes(letters)

    def _multiply_views(self, first: Operand, second: Operand, letters: str) -> View:
        """Return an elementwise product, or its sum over a stack, such as gated experts."""
        summed = "".join(c for c in first.letters if c not in letters)
        views = [operand.align_axes(summed + letters) for operand in (first, second)]
        shape = np.broadcast_shapes(*(view.shape for view in views))
        if len(summed) > 1:
            raise NoMatrixFormError
        products = self._apply_elementwise("Mul", shape, *views)
        return self._sum_stack(products, 0) if summed else products
