"""The operators that only move elements, applied to views."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import get_attributes, get_constant
from ctrserve.export.rewrites.column_views import (
    ColumnViews,
    NoMatrixFormError,
    View,
    get_row_axis,
    get_view_shape,
    require_row_major,
)
from ctrserve.export.rewrites.matrix_editor import get_inputs

INDEXING_OPERATORS = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)


def require_constant(value: ir.Value | None) -> NDArray[Any]:
    array: NDArray[Any] | None = get_constant(value)
    if array is None:
        raise NoMatrixFormError
    return array


def index_views(node: ir.Node, views: ColumnViews) -> list[View]:
    """Return the elements of each output of `node`, in order. The caller restores their shapes."""
    x, attributes = get_inputs(node)[0], get_attributes(node)
    view, row_axis = views.get_view(x), get_row_axis(x)
    axis = attributes.get("axis", 0)
    match node.op_type:
        case "Flatten" | "Reshape":
            require_row_major(x)
            require_row_major(node.outputs[0])
        case "Transpose":
            view = view.transpose(attributes.get("perm"))
        case "Expand":
            view = np.broadcast_to(view, get_view_shape(node.outputs[0]))
        case "Concat" | "Gather" | "Split" if axis % view.ndim == row_axis:
            raise NoMatrixFormError
        case "Concat":
            view = np.concatenate([views.get_view(value) for value in get_inputs(node)], axis)
        case "Gather":
            view = view.take(require_constant(node.inputs[1]), axis)
        case "Split":
            sizes = [get_view_shape(value)[axis] for value in node.outputs]
            return np.split(view, np.cumsum(sizes[:-1], dtype=int), axis)
        case "Slice":
            view = _slice_view(node, view, row_axis)
    return [view]


def _slice_view(node: ir.Node, view: View, row_axis: int) -> View:
    _, start_input, stop_input, axis_input, step_input = (*node.inputs, None, None)[:5]
    starts, stops = require_constant(start_input), require_constant(stop_input)
    axes = np.arange(len(starts)) if axis_input is None else require_constant(axis_input)
    steps = np.ones_like(starts) if step_input is None else require_constant(step_input)
    key = [slice(None)] * view.ndim
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        keeps_all = start == 0 and stop >= np.iinfo(np.int32).max and step == 1
        if step < 0 or (axis % view.ndim == row_axis and not keeps_all):
            raise NoMatrixFormError
        key[axis] = slice(start, stop, step)
    return view[tuple(key)]
