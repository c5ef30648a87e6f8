"""Dense matmuls and embedding tables in float16.

Before: `relu(x @ W + b) @ W' + b'`.
After: `float(relu(half(clip(s x)) @ half(W) + half(s b)) @ half(W') + half(s b')) / s`.

The constant s is chosen at export, so that no float16 value overflows while the numbers are within
their bounds, and the clip holds larger numbers there. A matmul stays in float32 if no s suits both
its typical and its largest values, as when its input is a product of two unbounded numbers.
Elementwise products, activations other than ReLU, CIN layers and the heads stay in float32.
"""

import math
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_attributes, get_constant
from ctrserve.export.precision.embeddings import convert_tables_to_fp16
from ctrserve.export.precision.fp16_plan import (
    Conversion,
    Fp16Plan,
    find_fp16_nodes,
    list_fp16_values,
)
from ctrserve.export.precision.fp16_ranges import ValueRange, measure_value_ranges
from ctrserve.export.precision.matmul import Matmul, select_matmuls
from ctrserve.export.tracing import simplify_graph
from ctrserve.features.layout import Layout, Tensors

# Each added node is a kernel launch, and launches are most of a small batch's time on a GPU.
_MAX_ADDED_NODE_FRACTION = 0.3
_MIN_ADDED_NODE_LIMIT = 3  # a clip and two casts, without which no matmul could be converted
_MAX_WEIGHT_ERROR = 2.0**-9  # relative; four times float16's rounding error for a normal value


def convert_to_fp16(
    model: ir.Model, layout: Layout, calibration: Tensors, temporary_directory: Path
) -> None:
    graph, matmuls = model.graph, select_matmuls(model.graph)
    values = list_fp16_values(find_fp16_nodes(graph, [matmul.node for matmul in matmuls]))
    ranges = measure_value_ranges(model, values, layout, calibration, temporary_directory)
    matmuls = [matmul for matmul in matmuls if _has_fp16_weights(matmul, ranges.get(matmul.x))]
    max_added_nodes = max(_MAX_ADDED_NODE_FRACTION * len(graph), _MIN_ADDED_NODE_LIMIT)
    # All the matmuls together may take fewer casts than some of them do.
    plan = _choose_plan(graph, matmuls, ranges, math.inf)
    if plan.added_node_count > max_added_nodes:
        plan = _choose_plan(graph, matmuls, ranges, max_added_nodes)
    editor = GraphEditor(graph)
    _apply_plan(editor, graph, plan)
    convert_tables_to_fp16(editor, graph)


def _has_fp16_weights(matmul: Matmul, x_range: ValueRange | None) -> bool:
    """Return False if a weight overflows, or a tiny weight that multiplies a large input underflows."""
    weight = matmul.weight
    if x_range is None or np.abs(weight).max() > np.finfo(np.float16).max:
        return False
    error = x_range.column_means @ np.abs(weight - weight.astype(np.float16)).sum(1)
    return bool(error <= _MAX_WEIGHT_ERROR * (x_range.column_means @ np.abs(weight).sum(1)))


def _choose_plan(
    graph: ir.Graph,
    matmuls: list[Matmul],
    ranges: dict[ir.Value, ValueRange],
    max_added_nodes: float,
) -> Fp16Plan:
    """Add matmuls, the largest first, while the values stay in range and few nodes are added.

    A rejected matmul is tried again, since it takes fewer casts once its neighbor is in float16.
    """
    candidates = [m.node for m in sorted(matmuls, key=lambda matmul: -matmul.weight.size)]
    selected_nodes: list[ir.Node] = []
    plan = Fp16Plan(graph, [], ranges)
    while True:
        for node in candidates:
            larger_plan = Fp16Plan(graph, [*selected_nodes, node], ranges)
            if larger_plan.is_in_range and larger_plan.added_node_count <= max_added_nodes:
                break
        else:
            return plan
        plan = larger_plan
        candidates.remove(node)
        selected_nodes.append(node)


def _apply_plan(editor: GraphEditor, graph: ir.Graph, plan: Fp16Plan) -> None:
    @cache  # a table that several nodes read is stored once
    def add_constant(value: ir.Value, factor: float, dtype: type) -> ir.Value:
        return editor.add_constant(get_constant(value) * np.float32(factor), dtype)

    for (node, index), factor in plan.constant_factors.items():
        if factor != 1 or node in plan.fp16_nodes:
            dtype = np.float16 if node in plan.fp16_nodes else np.float32
            node.replace_input_with(index, add_constant(node.inputs[index], factor, dtype))
    add_conversion = cache(partial(_add_conversion, editor))
    for slot, conversion in plan.conversions.items():
        result = add_conversion(conversion)
        if slot is not None:
            slot[0].replace_input_with(slot[1], result)
        else:
            output, graph.outputs[0] = graph.outputs[0], result
            result.name, output.name = output.name, f"{output.name}_scaled"
            result.type, result.shape = output.type, output.shape
    for node in plan.fp16_nodes:
        node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT16)


def _add_conversion(editor: GraphEditor, conversion: Conversion) -> ir.Value:
    x, from_fp16, factor, clip_limit, to_fp16 = conversion
    if from_fp16:
        x = editor.add_node("Cast", x, to=ir.DataType.FLOAT)
    if factor != 1:
        x = editor.add_node("Mul", x, editor.add_constant(factor))
    if clip_limit is not None:
        x = editor.add_node("Clip", x, *map(editor.add_constant, (-clip_limit, clip_limit)))
    return editor.add_node("Cast", x, to=ir.DataType.FLOAT16) if to_fp16 else x


def simulate_gpu_rounding(model: ir.Model) -> ir.Model:
    """Return a copy that rounds on the CPU as `model` does on a GPU, to evaluate its accuracy.

    ONNX Runtime's CPU provider computes a float16 matmul in float32 and removes the casts around it.
    It preserves explicit pairs of casts.
    """
    copy = model.clone()
    editor = GraphEditor(copy.graph)
    for node in list(copy.graph):
        weight = get_constant(node.inputs[1]) if node.op_type in ("Gemm", "MatMul") else None
        if weight is not None and weight.dtype == np.float16:
            operands = [editor.add_node("Cast", x, to=ir.DataType.FLOAT) for x in node.inputs]
            fp32_result = editor.add_node(node.op_type, *operands, **get_attributes(node))
            fp16_result = editor.add_node("Cast", fp32_result, to=ir.DataType.FLOAT16)
            editor.replace_value(node.outputs[0], fp16_result)
    simplify_graph(copy)
    return copy
