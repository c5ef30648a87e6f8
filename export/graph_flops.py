"""Count the floating-point operations of an ONNX graph, and the size of its intermediate values."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import get_attributes, get_constant
from ctrserve.export.graph_evaluation import GraphEvaluator, repeat_rows
from ctrserve.features.layout import Tensors

INT8_MATMUL_OPERATORS = ("MatMulIntegerToFloat", "QGemm")
MATMUL_OPERATORS = ("Conv", "Einsum", "Gemm", "MatMul", *INT8_MATMUL_OPERATORS)

_ROW_COUNT = 8


class NodeCost(NamedTuple):
    flops: float  # multiplications and additions per row, excluding activations
    output_elements: float  # per row
    is_fp32: bool


def measure_node_costs(model: ir.Model, sample: Tensors) -> dict[ir.Node, NodeCost]:
    """Return the cost of each node outside subgraphs, for rows that share no context."""
    tensors = repeat_rows(sample, _ROW_COUNT)
    arrays = GraphEvaluator(model).evaluate_rows(tensors)
    arrays |= {x: getattr(tensors, x.name or "", None) for x in model.graph.inputs}
    costs = {}
    for node in model.graph:
        if isinstance(output := arrays.get(node.outputs[0]), np.ndarray):
            inputs = [arrays[x] if x in arrays else get_constant(x) for x in node.inputs]
            is_int8 = node.op_type in INT8_MATMUL_OPERATORS
            flops = _count_flops(node, inputs, output) if is_int8 or output.dtype.kind == "f" else 0
            is_fp32 = not is_int8 and output.dtype != np.float16
            costs[node] = NodeCost(flops / _ROW_COUNT, output.size / _ROW_COUNT, is_fp32)
    return costs


def _count_flops(node: ir.Node, inputs: list[Any], output: Any) -> int:
    if node.op_type == "Conv":
        return int(2 * output.size * inputs[1][0].size)
    if node.op_type == "Einsum":
        letters = get_attributes(node)["equation"].replace(" ", "").partition("->")[0].split(",")
        sizes = [
            dict(zip(s[::-1], x.shape[::-1], strict=False))
            for s, x in zip(letters, inputs, strict=True)
        ]
        return 2 * math.prod(max(s.get(c, 1) for s in sizes) for c in set().union(*sizes))
    if node.op_type in MATMUL_OPERATORS:
        return int(2 * output.size * inputs[0].shape[-1 - node.attributes.get_int("transA", 0)])
    if node.op_type in ("ReduceMean", "ReduceSum"):
        return int(inputs[0].size)
    return int(output.size) if node.op_type in ("Add", "Div", "Mul", "Sub") else 0
