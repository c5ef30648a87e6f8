"""Make an index outside its table an error on every device.

On the CPU such an index fails the batch, but on CUDA it reads zeros. An index that is a feature's id
is checked once, at export. For one that the model computes, the graph gets a second output, which
the CUDA session checks after each batch.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.export.graph_editor import GraphEditor
from ctrserve.features.layout import Layout, Tensors
from ctrserve.runtime.gpu.io_binding import INVALID_INDEX_OUTPUT

_GATHER_OPERATORS = ("Gather", "GatherElements", "GatherND")
# Their output is largest where each id is, if their other operands are constants.
_MONOTONIC_OPERATORS = {
    *("Cast", "Clip", "Concat", "Identity", "Max", "Min", "Reshape", "Slice", "Split", "Squeeze"),
    *("Add", "Transpose", "Unsqueeze"),
}


def check_largest_ids(run_graph: Callable[[Tensors], object], layout: Layout, row: Tensors) -> None:
    """Run `row` on the CPU with each feature in turn at its largest id."""
    for name, slots in layout.id_slots.items():
        ids, table_rows = row.ids.copy(), layout.table_rows[name]
        ids[:, slots] = table_rows.stop - 1
        try:
            run_graph(Tensors(ids, row.numbers))
        except Exception as error:
            raise UserError(
                f"the graph fails on row {table_rows.stop - 1 - table_rows.start} of the feature"
                f" {name}: {get_first_line(error)}; check its row count and the order of the"
                " features; nothing was published"
            ) from error


def add_index_guards(graph: ir.Graph) -> None:
    editor, distances = GraphEditor(graph), []
    variables = set[ir.Value | None](graph.inputs)  # values that depend on the rows' contents
    id_values = {value for value in variables if value and value.name == "ids"}
    for node in list(graph):
        inputs = [value for value in node.inputs if value in variables]
        if not inputs or node.op_type in ("Shape", "Size"):
            continue
        variables.update(node.outputs)
        if _preserves_id_order(node, inputs, id_values):
            id_values.update(node.outputs)
        is_gather = node.op_type in _GATHER_OPERATORS
        if is_gather and node.inputs[1] in variables - id_values and (sizes := _get_sizes(node)):
            distances.append(_add_distance(editor, node.inputs[1], np.array(sizes)))
    if distances:
        total = reduce(partial(editor.add_node, "Add"), distances)
        output = editor.add_node("Reshape", total, editor.add_constant([1], np.int64))
        output.name, output.dtype, output.shape = (
            INVALID_INDEX_OUTPUT,
            ir.DataType.FLOAT,
            ir.Shape([1]),
        )
        graph.outputs.append(output)


def _preserves_id_order(
    node: ir.Node, variable_inputs: list[ir.Value | None], id_values: set[ir.Value]
) -> bool:
    if node.op_type == "Where":  # selects an id or a constant, such as the index for padding
        return len(selected := [x for x in node.inputs[1:] if x in variable_inputs]) == 1 and (
            selected[0] in id_values
        )
    if node.op_type in ("Gather", "Sub") and variable_inputs != [node.inputs[0]]:
        return False
    is_monotonic = node.op_type in (*_MONOTONIC_OPERATORS, "Gather", "Sub")
    has_one_operand = len(variable_inputs) == 1 or node.op_type == "Concat"
    return is_monotonic and has_one_operand and id_values.issuperset(variable_inputs)


def _get_sizes(node: ir.Node) -> list[int] | None:
    """Return the sizes of the indexed axes, or None if they depend on the batch."""
    data_shape, index_shape = (value.shape if value else None for value in node.inputs)
    if data_shape is None:
        return None
    sizes = [data_shape[node.attributes.get_int("axis", 0)]]
    if node.op_type == "GatherND":
        if index_shape is None or not isinstance(axis_count := index_shape[-1], int):
            return None
        sizes = list(data_shape[node.attributes.get_int("batch_dims", 0) :][:axis_count])
    # An axis of the batch's size is indexed by row number, which the values do not affect.
    static_sizes = [size if isinstance(size, int) else np.iinfo(np.int32).max for size in sizes]
    return static_sizes if any(isinstance(size, int) for size in sizes) else None


def _add_distance(editor: GraphEditor, indices: ir.Value | None, sizes: np.ndarray) -> ir.Value:
    """Return the summed distance of `indices` from ONNX's valid range, [-size, size - 1]."""
    indices = editor.add_node("Cast", indices, to=ir.DataType.INT64)
    nearest = editor.add_node("Min", indices, editor.add_constant(sizes - 1, np.int64))
    nearest = editor.add_node("Max", nearest, editor.add_constant(-sizes, np.int64))
    offsets = editor.add_node(
        "Cast", editor.add_node("Sub", indices, nearest), to=ir.DataType.FLOAT
    )
    return editor.add_node("ReduceSum", editor.add_node("Abs", offsets), keepdims=0)
