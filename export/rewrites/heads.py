"""Compute the final single-column products as matrix-vector products.

Before: `Concat(a, b) @ [v; w]`.
After: `(vᵀ @ aᵀ + wᵀ @ bᵀ)ᵀ`. ONNX Runtime computes 16 output columns at a time, so the transposed
product is faster, and the towers need not be concatenated.
"""

import numpy as np
import onnx_ir as ir

from ctrserve.export.rewrites.matrix_editor import (
    MatrixEditor,
    get_inputs,
    get_width,
    match_affine,
    match_node,
    replace_matrix,
)

_MIN_PART_WIDTH = 64  # a narrower product gains less than the added node costs


def transpose_heads(graph: ir.Graph) -> None:
    editor = MatrixEditor(graph)
    graph.sort()
    # A reduced precision must recognize every product that feeds another one.
    upstream_nodes: set[ir.Node] = set()
    for node in list(reversed(graph)):
        value, is_upstream = node.outputs[0], node in upstream_nodes
        if is_upstream or node.op_type in ("Gemm", "MatMul"):
            upstream_nodes.update(node.predecessors())
        if is_upstream or (affine := match_affine(value)) is None:
            continue
        if get_width(value) > 1 or get_width(affine.x) < _MIN_PART_WIDTH:
            continue
        concat = match_node(affine.x, "Concat", single_use=True)
        parts = get_inputs(concat) if concat is not None else [affine.x]
        if get_width(affine.x) < _MIN_PART_WIDTH * len(parts):
            parts = [affine.x]
        weights = np.split(affine.weight.T, np.cumsum(list(map(get_width, parts)))[:-1], 1)
        result = editor.add_constant(affine.bias)
        for part, weight in zip(parts, weights, strict=True):
            result = editor.add_node("Gemm", editor.add_weight(weight), part, result, transB=1)
            result.type = value.type
        replace_matrix(value, editor.add_reshape(result, 1))
