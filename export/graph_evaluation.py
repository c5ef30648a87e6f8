"""Run a graph in memory to read its intermediate values, and derive their shapes from that."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.export.graph_editor import get_constant, list_operands
from ctrserve.features.layout import Tensors
from ctrserve.runtime.session import create_session_options, onnxruntime

ROWS = "rows"
"""The name of a dimension whose size is the batch's row count."""

_PROBE_ROW_COUNTS = 7, 11
_MAX_SERIALIZED_ELEMENTS = 4096  # a larger weight is fed as an input, which does not copy it
# For each operator, the first input whose contents determine the shape of the output.
_FIRST_SHAPE_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "If", "Loop", "NonZero", "Range", "Unique"), 0),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Slice", "Split"), 1),
    **dict.fromkeys(("SplitToSequence", "Tile", "TopK"), 1),
}


class EvaluationError(UserError):
    """ONNX Runtime cannot load or run a graph."""


class GraphEvaluator:
    """Computes `values` with a snapshot of `model`, by default every node's outputs."""

    def __init__(self, model: ir.Model, values: Iterable[ir.Value] | None = None) -> None:
        model.graph.sort()
        passes.NameFixPass()(model)
        if values is None:
            values = (value for node in model.graph for value in node.outputs if value.name)
        self._names = {value: value.name for value in values}
        snapshot = model.clone()
        graph = snapshot.graph
        self._input_names = [value.name or "" for value in graph.inputs]
        self._weights = {}
        for name, value in list(graph.initializers.items()):
            if (array := get_constant(value)).size > _MAX_SERIALIZED_ELEMENTS:
                self._weights[name] = np.ascontiguousarray(array)
                del graph.initializers[name]
                value.dtype, value.shape = (
                    ir.DataType.from_numpy(array.dtype),
                    ir.Shape(array.shape),
                )
                value.const_value = None
                graph.inputs.append(value)
        values_by_name = ir.convenience.create_value_mapping(graph)
        graph.outputs.clear()
        graph.outputs.extend(values_by_name[name or ""] for name in self._names.values())
        options = create_session_options(1)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                ir.to_proto(snapshot).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            raise EvaluationError(f"the graph does not load: {get_first_line(error)}") from error

    def evaluate_feed(self, feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
        inputs = {name: feed[name] for name in self._input_names} | self._weights
        try:
            arrays = self._session.run(list(self._names.values()), inputs)
        except Exception as error:
            raise EvaluationError(
                f"the graph fails on a batch of {len(next(iter(feed.values())))} rows:"
                f" {get_first_line(error)}"
            ) from error
        return dict(zip(self._names, arrays, strict=True))

    def evaluate_rows(self, tensors: Tensors) -> dict[ir.Value, Any]:
        """Run a bundle's graph, with each row as a context group of its own."""
        indices = np.arange(len(tensors.ids))
        return self.evaluate_feed(tensors._asdict() | {"first_rows": indices, "group": indices})


def repeat_rows(tensors: Tensors, row_count: int) -> Tensors:
    indices = np.arange(row_count) % len(tensors.ids)
    return Tensors(tensors.ids[indices], tensors.numbers[indices])


def annotate_shapes(model: ir.Model, sample: Tensors) -> None:
    """Set each value's type and shape from two batch sizes.

    ONNX's shape inference loses the row count at the first `Reshape(x, [-1, n])`.
    """
    evaluator = GraphEvaluator(model)
    for value in model.graph.inputs:
        value.shape = ir.Shape([ROWS, getattr(sample, value.name or "").shape[1]])
    first, second = (evaluator.evaluate_rows(repeat_rows(sample, n)) for n in _PROBE_ROW_COUNTS)
    irregular_values = _find_irregular_values(model.graph)
    for value, array in first.items():
        if not isinstance(array, np.ndarray) or array.ndim != second[value].ndim:
            continue
        dims: list[Any] = [
            sizes[0] if sizes[0] == sizes[1] else ROWS if sizes == _PROBE_ROW_COUNTS else None
            for sizes in zip(array.shape, second[value].shape, strict=True)
        ]
        value.shape = ir.Shape([None] * array.ndim if value in irregular_values else dims)
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))


def _find_irregular_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values whose shape may depend on the rows' contents, as that of `x[x > 0]` does."""
    variables, irregular_values = set(graph.inputs), set[ir.Value]()
    for node in graph:
        operands = list_operands(node)
        shape_inputs = node.inputs[_FIRST_SHAPE_INPUT.get(node.op_type, len(node.inputs)) :]
        is_irregular = not (
            irregular_values.isdisjoint(operands) and variables.isdisjoint(shape_inputs)
        )
        if is_irregular:
            irregular_values.update(node.outputs)
        if is_irregular or (node.op_type != "Shape" and not variables.isdisjoint(operands)):
            variables.update(node.outputs)
    return irregular_values
