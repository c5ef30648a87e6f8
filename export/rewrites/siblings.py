"""Fuse the parallel branches that a Concat joins, such as experts, gates or per-feature layers.

Before: `Concat(f(x @ W_1), f(x @ W_2))`, or `Concat(x_1 @ C_1, x_2 @ C_2)`.
After: `f(x @ [W_1, W_2])`, or `Concat(x_1, x_2) @ block_diagonal(C_1, C_2)`.
"""

from itertools import groupby

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import get_attributes, get_constant
from ctrserve.export.rewrites.matrix_editor import (
    ELEMENTWISE_OPERATORS,
    Affine,
    MatrixEditor,
    get_column_range,
    get_inputs,
    get_width,
    match_affine,
    match_node,
    merge_ranges,
    replace_matrix,
)

_MAX_BLOCK_DIAGONAL_ELEMENTS = 2**16  # its zeros cost more than the separate products save


def fuse_siblings(graph: ir.Graph) -> None:
    editor = MatrixEditor(graph)
    while True:
        concats = [node for node in graph if match_node(node.outputs[0], "Concat")]
        if not sum(_fuse_concat(editor, node) for node in concats if node.graph is not None):
            return


def _fuse_concat(editor: MatrixEditor, node: ir.Node) -> bool:
    parts: list[ir.Value] = []
    for _, group in groupby(get_inputs(node), _get_fusion_key):
        siblings = list(group)
        fused = _fuse_parts(editor, siblings) if len(siblings) > 1 else None
        parts += siblings if fused is None else [fused]
    ranges = merge_ranges([get_column_range(part) for part in parts])
    if len(ranges) == len(node.inputs):
        return False
    replace_matrix(node.outputs[0], editor.add_columns(ranges))
    return True


def _get_fusion_key(part: ir.Value) -> object:
    """Return a key that is equal for parts that the same operator computes from one matrix each."""
    if match_node(part, "Gemm", single_use=True) is not None:
        return "Gemm"
    node = match_node(part, *ELEMENTWISE_OPERATORS, single_use=True)
    if node is None or node.op_type == "Clip":  # whose bounds cannot be vectors
        return object()
    x, *others = get_inputs(node)
    is_unary = x.const_value is None and all(other.const_value is not None for other in others)
    if not is_unary or get_width(x) != get_width(part):
        return object()
    constant_types = [get_constant(other).dtype for other in others]
    return node.op_type, x.dtype, constant_types, get_attributes(node)


def _fuse_parts(editor: MatrixEditor, parts: list[ir.Value]) -> ir.Value | None:
    if affines := list(filter(None, map(match_affine, parts))):
        return _fuse_affines(editor, affines)
    nodes = list(filter(None, map(ir.Value.producer, parts)))
    inputs, *operands = zip(*map(get_inputs, nodes), strict=True)
    widths, constants = list(map(get_width, parts)), []
    for values in operands:
        vector = np.concatenate(
            list(map(np.broadcast_to, map(get_constant, values), widths, strict=True))
        )
        constants.append(editor.add_constant(vector, vector.dtype))
    op_type, attributes = nodes[0].op_type, get_attributes(nodes[0])
    x = editor.add_concat(inputs)
    return editor.add_matrix(op_type, sum(widths), x, *constants, **attributes)


def _fuse_affines(editor: MatrixEditor, affines: list[Affine]) -> ir.Value | None:
    inputs, weights, biases = zip(*affines, strict=True)
    if len(set(inputs)) == 1:
        return editor.add_affine(inputs[0], np.hstack(weights), np.concatenate(biases))
    height, width = np.sum([weight.shape for weight in weights], 0)
    if height * width > _MAX_BLOCK_DIAGONAL_ELEMENTS:
        return None
    blocks = [
        [
            weight if weight is other else np.zeros((len(weight), other.shape[1]))
            for other in weights
        ]
        for weight in weights
    ]
    return editor.add_affine(editor.add_concat(inputs), np.block(blocks), np.concatenate(biases))
