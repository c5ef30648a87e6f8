"""Pad the width of a concatenated vector, such as x0, to a multiple of 8.

Before: `Concat(embeddings, numbers) @ W`, which is 429 wide.
After: `Concat(embeddings, numbers @ [I 0]) @ [W; 0]`, which is 432 wide.

cuBLAS uses its fast kernels only if each matrix row starts on a multiple of 16 bytes. The added
columns are zero in every value that has them.
"""

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_attributes, get_constant

_WIDTH_MULTIPLE = 8
_MIN_WIDTH = 128  # a narrower matmul gains less than the added node costs
_MAX_LAST_INPUT_WIDTH = 64  # a matmul pads it


class _UnsupportedUseError(Exception):
    """A node would compute another result from the padded value."""


def _get_width(value: ir.Value | None) -> int | None:
    shape = value.shape if value is not None else None
    return shape[1] if shape is not None and len(shape) == 2 and isinstance(shape[1], int) else None


class _PaddingPlan:
    """The values that must be as wide as `start`, and the inputs and axes to pad for that."""

    def __init__(self, start: ir.Value) -> None:
        self.width = _get_width(start)
        self.values: set[ir.Value] = set()
        self.concats: list[ir.Node] = []
        self.constant_axes: set[tuple[ir.Node, int, int]] = set()  # node, input index, axis
        self._add_value(start)

    def _add_value(self, value: ir.Value | None) -> None:
        if value in self.values:
            return
        producer = value.producer() if value is not None else None
        if value is None or producer is None or _get_width(value) != self.width:
            raise _UnsupportedUseError
        self.values.add(value)
        self._pad_output(producer)
        for node, index in value.uses():
            self._accept_input(node, index)

    def _add_input(self, node: ir.Node, index: int) -> None:
        constant = get_constant(node.inputs[index])
        if constant is None:
            self._add_value(node.inputs[index])
        elif constant.shape[-1:] == (self.width,):
            self.constant_axes.add((node, index, -1))
        else:
            raise _UnsupportedUseError

    def _add_weight(self, node: ir.Node, index: int, axis: int) -> None:
        """`axis` is that of the weight after the node has transposed it."""
        if np.ndim(get_constant(node.inputs[index])) != 2:
            raise _UnsupportedUseError
        is_transposed = get_attributes(node).get(("transA", "transB")[index], 0)
        self.constant_axes.add((node, index, axis ^ is_transposed))

    def _pad_output(self, node: ir.Node) -> None:
        axis, last_width = get_attributes(node).get("axis", 0), _get_width(node.inputs[-1])
        if node.op_type == "Concat" and axis in (1, -1) and last_width is not None:
            if last_width > _MAX_LAST_INPUT_WIDTH or node.outputs[0].dtype != ir.DataType.FLOAT:
                raise _UnsupportedUseError
            self.concats.append(node)
        elif node.op_type in ("Gemm", "MatMul"):
            self._add_weight(node, 1, axis=1)
            if len(node.inputs) == 3:
                self._add_input(node, 2)
        elif node.op_type in ("Add", "Mul"):
            self._add_input(node, 0)
            self._add_input(node, 1)
        elif node.op_type == "Gather" and axis == 0:
            self._add_value(node.inputs[0])
        else:
            raise _UnsupportedUseError

    def _accept_input(self, node: ir.Node, index: int) -> None:
        attributes = get_attributes(node)
        if node.op_type in ("Gemm", "MatMul") and index < 2:
            # The last axis must be the one that the product sums over.
            if attributes.get(("transA", "transB")[index], 0) != index:
                raise _UnsupportedUseError
            self._add_weight(node, 1 - index, axis=index)
        elif node.op_type == "ReduceSum" and len(node.inputs) == 2:
            if np.ravel(get_constant(node.inputs[1])).tolist() not in ([1], [-1]):
                raise _UnsupportedUseError
        elif node.op_type != "Concat":
            self._add_value(node.outputs[0])
        else:
            raise _UnsupportedUseError


def pad_widths(graph: ir.Graph) -> None:
    """Pad each wide Concat whose columns reach only matmuls, sums and elementwise arithmetic."""
    editor = GraphEditor(graph)
    for node in list(graph):
        width = _get_width(node.outputs[0]) or 0
        if node.op_type == "Concat" and width >= _MIN_WIDTH and width % _WIDTH_MULTIPLE:
            try:
                plan = _PaddingPlan(node.outputs[0])
            except _UnsupportedUseError:
                continue
            _apply_plan(editor, plan, width, -width % _WIDTH_MULTIPLE)


def _apply_plan(editor: GraphEditor, plan: _PaddingPlan, width: int, column_count: int) -> None:
    for node, index, axis in sorted(plan.constant_axes, key=lambda s: (s[0].name or "", *s[1:])):
        constant = get_constant(node.inputs[index])
        pads = np.zeros((constant.ndim, 2), int)
        pads[axis, 1] = column_count
        node.replace_input_with(index, editor.add_constant(np.pad(constant, pads)))
    for node in plan.concats:
        last_width = _get_width(node.inputs[-1]) or 0
        identity = editor.add_constant(np.eye(last_width, last_width + column_count))
        padded_input = editor.add_node("MatMul", node.inputs[-1], identity)
        node.replace_input_with(len(node.inputs) - 1, padded_input)
    for value in plan.values:
        assert value.shape is not None
        value.shape = ir.Shape([value.shape[0], width + column_count])
