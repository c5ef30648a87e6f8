"""Make a user's graph output the `logit` of a bundle."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from ctrserve.common.errors import UserError, format_value
from ctrserve.export.checks import find_probability_source
from ctrserve.export.graph_editor import GraphEditor
from ctrserve.export.graph_evaluation import GraphEvaluator, repeat_rows
from ctrserve.features.layout import Tensors

OutputType = Literal["logit", "probability"]

_ORDER_PRESERVING_OPERATORS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MIN_PROBABILITY = 1e-30  # keeps the logit of a probability of 0 or 1 finite
_MAX_PROBABILITY_ERROR = 1e-6  # ONNX Runtime's Sigmoid can exceed 1


def bind_output(
    model: ir.Model, name: str | None, output_type: OutputType | None, sample: Tensors
) -> None:
    """Select the output `name`. One with two columns has the classes, of which the second is a click."""
    graph, editor = model.graph, GraphEditor(model.graph)
    outputs = [value for value in graph.outputs if name in (None, value.name)]
    if len(outputs) != 1:
        choices = ", ".join(format_value(value.name) for value in graph.outputs)
        raise UserError(f"set `output` to one of the graph's outputs: {choices}")
    (value,) = outputs
    tensors = repeat_rows(sample, max(len(sample.ids), 3))
    array = GraphEvaluator(model, outputs).evaluate_rows(tensors)[value]
    row_count = len(tensors.ids)
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind != "f"
        or not (array.size == row_count or array.shape == (row_count, 2))
    ):
        raise UserError(
            f"the graph output {format_value(value.name)} must have one or two floats for each row,"
            f" got the shape {np.shape(array)} for {row_count} rows"
        )
    is_in_range = not (np.abs(array - 0.5) > 0.5 + _MAX_PROBABILITY_ERROR).any()
    if output_type == "probability" and not is_in_range:
        raise UserError(
            f'output_type is "probability", but the graph output {format_value(value.name)} ranges'
            f" from {array.min():.3g} to {array.max():.3g}"
        )
    if output_type is None and is_in_range and find_probability_source(value):
        output_type = "probability"
    has_two_columns = array.size > row_count
    if output_type == "probability" and (logit := _find_logit(value, has_two_columns)) is not None:
        value, output_type = logit, "logit"
    value = editor.add_node("Cast", value, to=ir.DataType.FLOAT)
    if has_two_columns:
        matrix = editor.add_node("Reshape", value, editor.add_constant([-1, 2], np.int64))
        weights = [[0], [1]] if output_type == "probability" else [[-1], [1]]
        value = editor.add_node("MatMul", matrix, editor.add_constant(weights))
    if output_type == "probability":
        complement = editor.add_node("Sub", editor.add_constant(1), value)
        floor = editor.add_constant(_MIN_PROBABILITY)
        logs = [
            editor.add_node("Log", editor.add_node("Max", p, floor)) for p in (value, complement)
        ]
        value = editor.add_node("Sub", *logs)
    value = editor.add_node("Reshape", value, editor.add_constant([-1], np.int64))
    value.name, value.dtype = "logit", ir.DataType.FLOAT
    graph.outputs.clear()
    graph.outputs.append(value)


def _find_logit(value: ir.Value | None, has_two_columns: bool) -> ir.Value | None:
    """Return the input of a final Sigmoid or Softmax, which is more precise than its inverse."""
    if value is None or (node := value.producer()) is None:
        return None
    if node.op_type == ("Softmax" if has_two_columns else "Sigmoid"):
        return node.inputs[0]
    is_transparent = node.op_type in _ORDER_PRESERVING_OPERATORS
    return _find_logit(node.inputs[0], has_two_columns) if is_transparent else None
