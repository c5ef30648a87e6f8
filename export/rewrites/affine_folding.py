"""Fold constant scales and shifts, such as batch-norm and biases, into the adjacent Gemm.

Before: `Gemm(x, W, b) * s + t`, or `Gemm(x * s + t, W, b)`.
After: `Gemm(x, W', b')`.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import get_constant
from ctrserve.export.rewrites.matrix_editor import (
    MatrixEditor,
    get_inputs,
    get_width,
    match_affine,
    match_node,
    replace_matrix,
)

# A shift that centers a large input, such as a timestamp, must be applied before the product rounds.
_MAX_FOLDED_SHIFT = 64.0


def fold_scales_and_shifts(graph: ir.Graph) -> None:
    editor = MatrixEditor(graph)
    graph.sort()
    for value in [node.outputs[0] for node in graph]:
        if (match := _match_scale_or_shift(value)) is not None:
            x, scale, shift = match
            if (affine := match_affine(x, single_use=True)) is not None:
                bias = affine.bias * scale + shift
                replace_matrix(value, editor.add_affine(affine.x, affine.weight * scale, bias))
    for value in [node.outputs[0] for node in graph]:
        _fold_input(editor, value)


def _fold_input(editor: MatrixEditor, value: ir.Value) -> None:
    while (affine := match_affine(value)) is not None and len(affine.x.uses()) == 1:
        if (match := _match_scale_or_shift(affine.x)) is None:
            return
        x, scale, shift = match
        if (np.abs(shift) @ np.abs(affine.weight)).max() > _MAX_FOLDED_SHIFT:
            return
        bias = affine.bias + shift @ affine.weight
        folded = editor.add_affine(x, scale[:, None] * affine.weight, bias)
        replace_matrix(value, folded)
        value = folded


def _match_scale_or_shift(value: ir.Value) -> tuple[ir.Value, Any, Any] | None:
    """Return x and the finite vectors for which `value = x * scale + shift`."""
    if (node := match_node(value, "Add", "Div", "Mul", "Sub")) is None:
        return None
    x, operand = get_inputs(node)
    if x.const_value is not None and node.op_type in ("Add", "Mul"):
        x, operand = operand, x
    if (constant := get_constant(operand)) is None or get_width(x) != get_width(value):
        return None
    ones = np.ones(get_width(x))
    with np.errstate(all="ignore"):
        scale = {"Mul": ones * constant, "Div": ones / constant}.get(node.op_type, ones)
        shift = {"Add": ones * constant, "Sub": -ones * constant}.get(node.op_type, 0 * ones)
    return (x, scale, shift) if np.isfinite([scale, shift]).all() else None
