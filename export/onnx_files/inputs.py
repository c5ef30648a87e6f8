"""Feed a user's graph inputs from the `ids` and `numbers` of a bundle."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ctrserve.common.errors import UserError, format_value
from ctrserve.export.graph_editor import GraphEditor
from ctrserve.export.graph_evaluation import ROWS, GraphEvaluator, repeat_rows
from ctrserve.export.index_guards import check_largest_ids
from ctrserve.features.layout import Layout, Tensors
from ctrserve.features.schema import NO_ROW


def bind_inputs(graph: ir.Graph, layout: Layout, input_names: Mapping[str, object]) -> None:
    """`input_names` has the `input` key of the features that set it."""
    editor = GraphEditor(graph)
    ids = ir.val("ids", ir.DataType.INT64, [ROWS, layout.id_width])
    numbers = ir.val("numbers", ir.DataType.FLOAT, [ROWS, layout.number_width])
    starts = np.zeros(layout.id_width)
    for name, slots in layout.id_slots.items():
        starts[slots] = layout.table_rows[name].start
    table_rows = editor.add_node("Sub", ids, editor.add_constant(starts, np.int64))
    table_rows = editor.add_node("Max", table_rows, editor.add_constant(NO_ROW, np.int64))
    for value, names in _assign_features(graph, layout, input_names).items():
        parts, width = [], 0
        for name in names:
            slots = layout.id_slots.get(name) or slice(n := layout.number_slots[name], n + 1)
            bounds = [editor.add_constant([i], np.int64) for i in (slots.start, slots.stop, 1)]
            part = editor.add_node(
                "Slice", table_rows if name in layout.id_slots else numbers, *bounds
            )
            _check_type(value, name, layout)
            parts.append(editor.add_node("Cast", part, to=value.dtype))
            width += slots.stop - slots.start
        shape = editor.add_constant([-1, *_get_row_shape(value, names, width)], np.int64)
        matrix = editor.add_node("Concat", *parts, axis=1)
        value.replace_all_uses_with(
            editor.add_node("Reshape", matrix, shape), replace_graph_outputs=True
        )
    graph.inputs.clear()
    graph.inputs.extend([ids, numbers])


def check_table_sizes(model: ir.Model, layout: Layout, sample: Tensors) -> None:
    """Name a feature whose ids exceed the table that it feeds, as a wrong column order causes."""
    evaluator, tensors = GraphEvaluator(model, model.graph.outputs), repeat_rows(sample, 3)
    first_ids = np.empty_like(tensors.ids)
    for name, slots in layout.id_slots.items():
        first_ids[:, slots] = layout.table_rows[name].start
    tensors = tensors._replace(ids=first_ids)
    evaluator.evaluate_rows(tensors)  # a failure here is not caused by a feature's ids
    check_largest_ids(evaluator.evaluate_rows, layout, tensors)


def _assign_features(
    graph: ir.Graph, layout: Layout, input_names: Mapping[str, object]
) -> dict[ir.Value, list[str]]:
    """Return the features of each input, in the order of their description."""
    inputs: dict[object, ir.Value] = {value.name: value for value in graph.inputs}
    names = {f.name: str(input_names.get(f.name, f.name)) for f in layout.schema.features}
    unnamed_inputs = [x for x in graph.inputs if x.name not in names.values() and x.uses()]
    features: dict[ir.Value, list[str]] = {value: [] for value in graph.inputs}
    for name, input_name in names.items():
        candidates = [inputs[input_name]] if input_name in inputs else []
        if not candidates and name not in input_names:
            matrices = [x for x in unnamed_inputs if _is_matrix(x)]
            is_id = name in layout.id_slots
            candidates = [
                x for x in matrices if x.dtype and x.dtype.is_integer() == is_id
            ] or matrices
        if len(candidates) != 1:
            raise UserError(
                f"feature {format_value(name)}: the graph has no input {format_value(input_name)};"
                f" set `input` to one of {', '.join(format_value(key) for key in inputs)}"
            )
        features[candidates[0]].append(name)
    for value in unnamed_inputs:
        if not features[value]:
            raise UserError(
                f"no feature feeds the graph input {format_value(value.name)}; describe a feature"
                " of that name, or set `input` to it"
            )
    return {value: names for value, names in features.items() if names}


def _is_matrix(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 2


def _check_type(value: ir.Value, name: str, layout: Layout) -> None:
    dtype, is_id = value.dtype, name in layout.id_slots
    if dtype is None or not (dtype.is_floating_point() or (is_id and dtype.is_integer())):
        raise UserError(
            f"feature {format_value(name)} gives {'row indices' if is_id else 'numbers'}, but the"
            f" graph input {format_value(value.name)} has the type {dtype}"
        )
    if is_id:
        last_row = layout.table_rows[name].stop - layout.table_rows[name].start - 1
        is_float = dtype.is_floating_point()
        if last_row > (2 ** (dtype.mantissa_bitwidth + 1) if is_float else dtype.max):
            raise UserError(
                f"feature {format_value(name)} has row indices up to {last_row}, which the type"
                f" {dtype} of the graph input {format_value(value.name)} cannot hold"
            )


def _get_row_shape(value: ir.Value, names: list[str], width: int) -> list[int]:
    """Return the input's shape without the rows, given that its features fill `width` columns."""
    dims = [None] if value.shape is None else list(value.shape)[1:]
    try:
        return list(np.empty(width).reshape([d if isinstance(d, int) else -1 for d in dims]).shape)
    except ValueError:
        raise UserError(
            f"the graph input {format_value(value.name)} has the shape {value.shape}, but its"
            f" features fill {width} columns: {', '.join(map(format_value, names))}"
        ) from None
