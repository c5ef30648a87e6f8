"""Dense matmuls in 8-bit integers, and embedding tables in float16.

Before: `x @ W + b`.
After: `MatMulIntegerToFloat(QuantizeLinear(x / s), round(s W), b)`, with a scale per output column.
If only other matmuls read the result, directly or through a ReLU, one `QGemm` computes it in uint8.

Every scale is fixed at export, so a row's score does not depend on its batch. `s` equalizes x's
columns, where embeddings and numeric features differ by orders of magnitude, by moving the square root
of that ratio into W.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_constant
from ctrserve.export.precision.embeddings import convert_tables_to_fp16
from ctrserve.export.precision.matmul import (
    FloatArray,
    InputStatistics,
    Matmul,
    compute_column_magnitudes,
    group_by_input,
)

# Without VNNI, x86 adds two uint8 by int8 products in a saturating int16, and 2 * 255 * 64 fits it.
# ONNX Runtime keeps its fast kernel for weights in this range, even with `x64quantprecision`.
_MAX_WEIGHT_LEVEL = 64
_MAX_BIAS_LEVEL = 2**30  # leaves half of the int32 accumulator for the products
_RANGE_MARGIN = 1.2  # for values outside the calibration range
_MAX_COLUMN_RATIO = 1e3  # a column that was near zero in calibration still gets a usable range


class _Quantization(NamedTuple):
    """`x = (uint8 value - zero_point) * scale * column_scales`."""

    scale: float
    zero_point: int
    column_scales: FloatArray
    mean: FloatArray  # of x, per column


def convert_to_int8(
    graph: ir.Graph, matmuls: list[Matmul], statistics: dict[ir.Value, InputStatistics]
) -> None:
    """Convert `matmuls`, which are in topological order."""
    editor = GraphEditor(graph)
    consumers = group_by_input(matmuls)
    quantizations = {x: _choose_quantization(x, statistics[x], consumers[x]) for x in consumers}
    quantized_values: dict[ir.Value, ir.Value] = {}
    replacements = {}
    for matmul in matmuls:
        x, quantization = matmul.x, quantizations[matmul.x]
        if x not in quantized_values:
            quantized_values[x] = _add_quantization(editor, x, quantization)
        add_matmul = partial(_add_int8_matmul, editor, matmul, quantized_values[x], quantization)
        if (y := _find_integer_output(matmul, consumers)) is not None:
            quantized_values[y] = add_matmul(quantizations[y])
        else:
            replacements[matmul.node.outputs[0]] = add_matmul(None)
    for old_value, new_value in replacements.items():
        editor.replace_value(old_value, new_value)
    convert_tables_to_fp16(editor, graph)


def _get_bias(matmul: Matmul) -> FloatArray | None:
    """Return the constant added to each output column, or None if the addend is anything else."""
    shape = matmul.weight.shape[1:]
    bias = np.zeros(shape) if matmul.addend is None else get_constant(matmul.addend)
    return bias if np.shape(bias) == shape else None


def _find_integer_output(
    matmul: Matmul, consumers: dict[ir.Value, list[Matmul]]
) -> ir.Value | None:
    """Return the result of `matmul` or its ReLU, if no node needs it in float32."""
    y = matmul.node.outputs[0]
    if [node.op_type for node in y.consumers()] == ["Relu"]:
        y = y.consumers()[0].outputs[0]  # saturation at the zero point 0 is the ReLU
    has_only_matmul_uses = len(y.uses()) == len(consumers.get(y, ())) > 0
    is_matrix = y.shape is not None and y.shape.rank() == 2  # as QGemm requires
    return y if has_only_matmul_uses and is_matrix and _get_bias(matmul) is not None else None


def _clamp_small_values(values: FloatArray) -> FloatArray:
    return np.maximum(values, (values.max() or 1.0) / _MAX_COLUMN_RATIO)


def _choose_quantization(
    x: ir.Value, statistics: InputStatistics, consumers: list[Matmul]
) -> _Quantization:
    max_magnitudes = _clamp_small_values(statistics.max_magnitudes.astype(np.float64))
    producer = x.producer()
    column_scales = np.ones_like(max_magnitudes)
    # The output columns of these activations already have similar ranges.
    if producer is None or producer.op_type not in ("Relu", "Tanh"):
        weight_magnitudes = _clamp_small_values(compute_column_magnitudes(consumers))
        column_scales = np.sqrt(max_magnitudes / weight_magnitudes)
    max_level, zero_point = (127, 128) if statistics.signed else (255, 0)
    scale = _RANGE_MARGIN * (max_magnitudes / column_scales).max() / max_level
    return _Quantization(scale, zero_point, column_scales, statistics.mean)


def _add_parameters(editor: GraphEditor, quantization: _Quantization) -> tuple[ir.Value, ir.Value]:
    """Add the scale and the zero point as constants."""
    scale = editor.add_constant(quantization.scale)
    return scale, editor.add_constant(quantization.zero_point, np.uint8)


def _add_quantization(editor: GraphEditor, x: ir.Value, quantization: _Quantization) -> ir.Value:
    # QuantizeLinear with a scale per column is 40 times slower than these two nodes.
    if (quantization.column_scales != 1).any():
        x = editor.add_node("Mul", x, editor.add_constant(1 / quantization.column_scales))
    return editor.add_node("QuantizeLinear", x, *_add_parameters(editor, quantization))


def _add_int8_matmul(
    editor: GraphEditor,
    matmul: Matmul,
    x: ir.Value,
    x_quantization: _Quantization,
    y_quantization: _Quantization | None,
) -> ir.Value:
    """Return the result in uint8, or in float32 if `y_quantization` is None."""
    constant_bias = _get_bias(matmul)
    weight = matmul.weight * x_quantization.column_scales[:, None]
    bias = np.zeros(weight.shape[1]) if constant_bias is None else constant_bias
    min_scales = np.maximum(np.abs(bias) / (x_quantization.scale * _MAX_BIAS_LEVEL), 1e-20)
    weight_scales = np.maximum(np.abs(weight).max(0) / _MAX_WEIGHT_LEVEL, min_scales)
    levels = np.rint(weight / weight_scales)
    # The bias cancels the mean error that the weights' rounding causes on the calibration rows.
    mean_x = x_quantization.mean / x_quantization.column_scales
    bias = bias + mean_x @ (weight - levels * weight_scales)

    int8_weight = editor.add_constant(levels, np.int8)
    x_scale, x_zero_point = _add_parameters(editor, x_quantization)
    add_node = partial(editor.add_node, domain="com.microsoft")
    if y_quantization is not None:
        return add_node(
            "QGemm",
            *(x, x_scale, x_zero_point),
            int8_weight,
            editor.add_constant(weight_scales / y_quantization.column_scales),
            editor.add_constant(np.zeros_like(weight_scales), np.int8),
            editor.add_constant(np.rint(bias / (x_quantization.scale * weight_scales)), np.int32),
            *_add_parameters(editor, y_quantization),
        )
    result = add_node(
        "MatMulIntegerToFloat",
        *(x, int8_weight, x_scale, editor.add_constant(weight_scales), x_zero_point),
        None,
        editor.add_constant(bias),
    )
    return editor.add_node("Add", result, matmul.addend) if constant_bias is None else result
