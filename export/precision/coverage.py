"""The fraction of a reduced-precision graph's FLOPs that stayed in fp32, and the reasons."""

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from ctrserve.export.graph_editor import get_constant
from ctrserve.export.graph_flops import MATMUL_OPERATORS, measure_node_costs
from ctrserve.export.precision.matmul import find_matmuls, is_large_weight
from ctrserve.features.layout import Tensors


def measure_fp32_flops(model: ir.Model, sample: Tensors) -> dict[str, Any]:
    """Return the `fraction` of the FLOPs that is in fp32, and its part for each of the `reasons`."""
    costs = measure_node_costs(model, sample)
    total_flops = sum(cost.flops for cost in costs.values())
    weights = {matmul.node: matmul.weight for matmul in find_matmuls(model.graph)}
    fractions: dict[str, float] = defaultdict(float)
    for node, cost in costs.items():
        if cost.is_fp32 and cost.flops:
            fractions[_find_reason(node, weights.get(node))] += cost.flops / total_flops
    reasons = dict(sorted(fractions.items(), key=lambda item: -item[1]))
    has_loop = any(node.op_type in ("If", "Loop", "Scan") for node in model.graph)
    return {"fraction": sum(reasons.values()), "reasons": reasons, "omits_subgraphs": has_loop}


def _find_reason(node: ir.Node, weight: Any) -> str:
    if node.op_type not in MATMUL_OPERATORS:
        return "elementwise arithmetic and sums"
    constants = [array for x in node.inputs[:2] if (array := get_constant(x)) is not None]
    if not constants:
        return "products of two computed tensors"
    if not is_large_weight(constants[0]):
        return "heads and matrices too small to gain"
    if weight is None:
        return "products that are not of the form x @ W with one matrix W"
    return "matrices whose range or added casts rule out the conversion"
