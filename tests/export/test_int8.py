"""The int8 pass on small ONNX graphs: saturation, and which activations stay in uint8."""

import numpy as np
import onnx_ir as ir
import pytest

from ctrserve.export.graph_editor import GraphEditor
from ctrserve.export.precision.int8 import convert_to_int8
from ctrserve.export.precision.matmul import InputStatistics, select_matmuls
from ctrserve.export.tracing import simplify_graph
from ctrserve.runtime.session import onnxruntime

WIDTH = 64


def run_model(model, x, exact_kernel=False):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_kernel)))
    data = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


def build_int8_model(x, weights, bias, activation, *, has_residual=False):
    """Return two quantized dense layers, and the float32 output for the calibration rows `x`."""
    float_matrix = {"dtype": ir.DataType.FLOAT, "shape": ["rows", WIDTH]}
    graph = ir.Graph([ir.val("x", **float_matrix)], [], nodes=[], name="g", opset_imports={"": 20})
    editor = GraphEditor(graph)
    first_weight, second_weight = map(editor.add_constant, weights)
    hidden = editor.add_node("Gemm", graph.inputs[0], first_weight, editor.add_constant(bias))
    hidden = editor.add_node(activation, hidden) if activation else hidden
    output = editor.add_node("MatMul", hidden, second_weight)
    output = editor.add_node("Add", output, hidden) if has_residual else output
    for value in (hidden, output):
        value.type, value.shape = graph.inputs[0].type, graph.inputs[0].shape
    model = ir.Model(graph, ir_version=10)
    graph.outputs.append(hidden)
    arrays = {graph.inputs[0]: x, hidden: run_model(model, x)}
    graph.outputs[0] = output
    expected = run_model(model, x)
    statistics = {
        value: InputStatistics(np.abs(array).max(0), array.mean(0), array.min() < 0)
        for value, array in arrays.items()
    }
    convert_to_int8(graph, select_matmuls(graph), statistics)
    simplify_graph(model)
    return model, expected


@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_inputs_and_weights_do_not_saturate_the_fast_kernel(sign):
    """With 8-bit weights, a CPU without VNNI would return about half of these sums."""
    x, weights = np.ones((5, WIDTH), np.float32), np.full((2, WIDTH, WIDTH), sign / WIDTH)
    model, expected = build_int8_model(x, weights, np.zeros(WIDTH), None)
    for rows in (x[:1], x):
        actual = run_model(model, 1.2 * rows)  # the top of the quantized range
        np.testing.assert_allclose(actual, 1.2 * expected[: len(rows)], rtol=0.01)
        np.testing.assert_array_equal(actual, run_model(model, 1.2 * rows, exact_kernel=True))


@pytest.mark.parametrize(
    ("activation", "has_residual", "stays_in_uint8"),
    [("Relu", False, True), (None, False, True), ("Tanh", False, False), ("Relu", True, False)],
)
def test_activation_stays_in_uint8_unless_needed_in_float32(
    activation, has_residual, stays_in_uint8
):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (300, WIDTH)).astype(np.float32)
    weights = rng.normal(0, WIDTH**-0.5, (2, WIDTH, WIDTH))
    weights[0, :, 0] = 0  # this column's bias must not overflow int32
    bias = np.append(3.0, rng.normal(size=WIDTH - 1))
    model, expected = build_int8_model(x, weights, bias, activation, has_residual=has_residual)
    operators = [node.op_type for node in model.graph]
    assert operators.count("QGemm") == stays_in_uint8
    assert operators.count("QuantizeLinear") == 2 - stays_in_uint8
    errors = run_model(model, x) - expected
    assert errors.std() < 0.05 * expected.std()
    assert np.abs(errors.mean(0)).max() < 0.01 * expected.std()  # the biases cancel the mean error
