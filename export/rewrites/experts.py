"""Fuse the gated experts of a mixture layer.

Before: `Σ g_k * x0 * (h_k @ U_k + b_k)`, with every term as wide as x0.
After: `x0 * ([g_1 h_1, ..., g_K h_K] @ [U_1; ...; U_K] + Σ g_k b_k)`, gated at the width of h.

`siblings` then fuses the layers that compute the concatenated h_k and g_k.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ctrserve.export.rewrites.matrix_editor import (
    Affine,
    MatrixEditor,
    get_inputs,
    get_width,
    match_affine,
    match_node,
    replace_matrix,
)


class _Expert(NamedTuple):
    """`term = gate * affine * factors`."""

    term: ir.Value
    gate: ir.Value
    affine: Affine
    factors: tuple[ir.Value, ...]


def fuse_experts(graph: ir.Graph) -> None:
    editor = MatrixEditor(graph)
    graph.sort()
    for value in [node.outputs[0] for node in reversed(graph)]:  # a sum before its partial sums
        if (node := match_node(value, "Add")) is None or get_width(value) == 1:
            continue
        terms = [term for x in get_inputs(node) for term in _list_operands(x, "Add")]
        if any(term.const_value is not None for term in terms):
            continue
        mixtures = defaultdict(list)
        for expert in filter(None, map(_match_expert, terms)):
            mixtures[expert.factors, expert.affine.weight.shape].append(expert)
        fused_terms = []
        for experts in mixtures.values():
            if len(experts) > 1:
                fused_terms.append(_add_mixture(editor, experts))
                terms = [term for term in terms if all(term is not e.term for e in experts)]
        if fused_terms:
            replace_matrix(value, editor.add_arithmetic("Add", *fused_terms, *terms))


def _list_operands(value: ir.Value, op_type: str) -> list[ir.Value]:
    """Return the operands of a tree of `op_type` whose partial results nothing else reads."""
    if (node := match_node(value, op_type, single_use=True)) is None:
        return [value]
    return [operand for x in get_inputs(node) for operand in _list_operands(x, op_type)]


def _match_expert(term: ir.Value) -> _Expert | None:
    factors = _list_operands(term, "Mul")
    if any(factor.const_value is not None for factor in factors):
        return None
    gates = [factor for factor in factors if get_width(factor) == 1]
    for factor in factors if len(gates) == 1 else ():
        if factor is not gates[0] and (affine := match_affine(factor, single_use=True)):
            others = tuple(x for x in factors if x is not factor and x is not gates[0])
            return _Expert(term, gates[0], affine, others)
    return None


def _add_mixture(editor: MatrixEditor, experts: list[_Expert]) -> ir.Value:
    inputs, weights, biases = zip(*(expert.affine for expert in experts), strict=True)
    count, rank = len(experts), get_width(inputs[0])
    gates = editor.add_concat([expert.gate for expert in experts])
    hidden = editor.add_reshape(editor.add_concat(inputs), count, rank)
    gated = editor.add_node("Mul", hidden, editor.add_reshape(gates, count, 1))
    gated.type, gated.shape = hidden.type, hidden.shape
    gated = editor.add_reshape(gated, count * rank)
    gates_sum_to_one = match_node(gates, "Softmax") is not None
    if not np.any(biases) or (gates_sum_to_one and not np.ptp(biases, axis=0).any()):
        mixture = editor.add_affine(gated, np.vstack(weights), biases[0])
    else:
        mixture = editor.add_affine(editor.add_concat([gated, gates]), np.vstack(weights + biases))
    return editor.add_arithmetic("Mul", *experts[0].factors, mixture)
