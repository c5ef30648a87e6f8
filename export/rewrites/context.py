"""Compute the context's share of each product once for a group of rows with equal context.

Before: `x @ W + b`, for each row.
After: `(x[first_rows, context columns] @ W_context + b)[group] + x[:, other columns] @ W_other`.
"""

from functools import cache

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import list_operands
from ctrserve.export.graph_evaluation import ROWS
from ctrserve.export.rewrites.matrix_editor import (
    ELEMENTWISE_OPERATORS,
    MatrixEditor,
    get_column_range,
    get_inputs,
    get_width,
    match_affine,
    match_lookup,
    match_node,
    replace_matrix,
)
from ctrserve.features.layout import Layout

_Mask = NDArray[np.bool_]

# Context sharing adds about a dozen small operations and some copies, which outweigh a smaller saving.
_MIN_SAVED_FLOPS, _MIN_SAVED_FRACTION = 40_000, 0.1
_MIN_SHARED_WIDTH = 16  # of both the context columns and the output, for a product to be split


def is_sharing_faster(saved_flops: int, total_flops: int) -> bool:
    return saved_flops >= max(_MIN_SAVED_FLOPS, _MIN_SAVED_FRACTION * total_flops)


def share_context(graph: ir.Graph, layout: Layout) -> None:
    graph.sort()
    masks = _find_context_columns(graph, layout)
    products, saved_flops, total_flops = {}, 0, 0
    for value in [node.outputs[0] for node in graph]:
        if (affine := match_affine(value)) is not None:
            mask = np.broadcast_to(masks[affine.x], get_width(affine.x))
            total_flops += 2 * affine.weight.size
            if min(int(mask.sum()), get_width(value)) >= _MIN_SHARED_WIDTH:
                products[value] = mask
                saved_flops += 2 * affine.weight[mask].size
    if not is_sharing_faster(saved_flops, total_flops):
        return
    editor = MatrixEditor(graph)
    first_rows = ir.val("first_rows", ir.DataType.INT64, ["groups"])
    group = ir.val("group", ir.DataType.INT64, [ROWS])
    graph.inputs.extend([first_rows, group])

    @cache
    def select_columns(x: ir.Value, columns: tuple[int, ...], *, per_group: bool) -> ir.Value:
        if per_group:
            x = editor.add_matrix("Gather", get_width(x), x, first_rows)
        return editor.add_selection(x, columns)

    for value, mask in products.items():
        affine, width = match_affine(value), get_width(value)
        assert affine is not None
        context = select_columns(affine.x, tuple(np.flatnonzero(mask)), per_group=True)
        shared = editor.add_affine(context, affine.weight[mask], affine.bias)
        result = editor.add_matrix("Gather", width, shared, group)
        if not mask.all():
            others = select_columns(affine.x, tuple(np.flatnonzero(~mask)), per_group=False)
            result = editor.add_node(
                "Gemm", others, editor.add_weight(affine.weight[~mask]), result
            )
            result.type, result.shape = value.type, value.shape
        replace_matrix(value, result)
    _label_group_axes(first_rows, group)


def _label_group_axes(first_rows: ir.Value, group: ir.Value) -> None:
    """Rename the first axis of the values that have one row for each group."""
    stack = list(first_rows.consumers())
    while stack:
        if group not in (node := stack.pop()).inputs:
            node.outputs[0].shape = ir.Shape(["groups", get_width(node.outputs[0])])
            stack += node.outputs[0].consumers()


def _find_context_columns(graph: ir.Graph, layout: Layout) -> dict[ir.Value, _Mask]:
    """Return the columns of each value that depend only on context, or one flag for all of them."""
    input_masks = {
        "ids": np.zeros(layout.id_width, bool),
        "numbers": np.zeros(layout.number_width, bool),
    }
    for name in (feature.name for feature in layout.schema.features if feature.context):
        if name in layout.id_slots:
            input_masks["ids"][layout.id_slots[name]] = True
        else:
            input_masks["numbers"][layout.number_slots[name]] = True
    masks = {value: input_masks[value.name or ""] for value in graph.inputs}

    def get_mask(matrix: ir.Value) -> _Mask:
        return np.broadcast_to(masks[matrix], get_width(matrix))

    for node in graph:
        value = node.outputs[0]
        operand_masks = [masks[x] for x in list_operands(node) if x in masks]
        if match_node(value, "Slice") is not None:
            source, start, stop = get_column_range(value)
            mask = get_mask(source)[start:stop]
        elif match_node(value, "Concat") is not None:
            mask = np.concatenate([get_mask(x) for x in get_inputs(node)])
        elif (lookup := match_lookup(value)) is not None:
            mask = get_mask(lookup[1]).repeat(get_width(value) // get_width(lookup[1]))
        elif match_node(value, *ELEMENTWISE_OPERATORS) is not None:
            mask = np.all(np.broadcast_arrays(*operand_masks), 0)
        else:
            mask = np.array(node.op_type == "Shape" or all(m.all() for m in operand_masks))
        masks |= dict.fromkeys(node.outputs, mask)
    return masks
