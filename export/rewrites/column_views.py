"""Tensors as views of matrix columns, so that a change of shape is NumPy indexing at export.

A view is an integer array in the shape that the tensor has for one row. Each element identifies the
matrix and the column that hold that element of the tensor.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_evaluation import ROWS
from ctrserve.export.rewrites.matrix_editor import (
    ColumnRange,
    MatrixEditor,
    get_inputs,
    get_width,
    match_lookup,
    match_node,
)

View = NDArray[np.int64]

MAX_STACK_SIZE = 16
_COLUMN_BITS = 32  # the bits above them hold the matrix's index
_MAX_EXTRA_SLICES = 16  # beyond one for each matrix; more would be slower than the original node


class NoMatrixFormError(Exception):
    """A node has no efficient equivalent on matrices, and stays as it is."""


def get_row_axis(value: ir.Value) -> int:
    """Return the axis whose size is the row count. Every other axis must have a fixed size."""
    dims = list(value.shape or ())
    axes = [axis for axis, size in enumerate(dims) if not isinstance(size, int)]
    if len(axes) != 1 or str(dims[axes[0]]) != ROWS or 0 in dims:
        raise NoMatrixFormError
    return axes[0]


def get_view_shape(value: ir.Value) -> tuple[int, ...]:
    get_row_axis(value)
    return tuple(size if isinstance(size, int) else 1 for size in value.shape or ())


def require_row_major(value: ir.Value) -> None:
    """Require that each row's elements are contiguous."""
    if math.prod(get_view_shape(value)[: get_row_axis(value)]) != 1:
        raise NoMatrixFormError


class ColumnViews:
    def __init__(self, editor: MatrixEditor) -> None:
        self._editor = editor
        self._matrices: list[ir.Value] = []
        self._built_matrices: dict[bytes, ir.Value] = {}
        self._source_views: dict[ir.Value, View] = {}
        self.computed_views: dict[ir.Value, View] = {}  # of the values that have a matrix form

    def add_view(self, matrix: ir.Value) -> View:
        self._matrices.append(matrix)
        return ((len(self._matrices) - 1) << _COLUMN_BITS) + np.arange(get_width(matrix))

    def get_view(self, value: ir.Value) -> View:
        """Return the view of `value`. One that an unchanged node computes is its own matrix."""
        if value in self.computed_views:
            return self.computed_views[value]
        if value not in self._source_views:
            require_row_major(value)
            shape = get_view_shape(value)
            is_matrix = len(shape) == 2 and get_row_axis(value) == 0
            matrix = value if is_matrix else self._editor.add_reshape(value, math.prod(shape))
            self._source_views[value] = self.add_view(matrix).reshape(shape)
        return self._source_views[value]

    def build_matrix(self, view: View) -> ir.Value:
        """Return a matrix with the elements of `view` as its columns."""
        columns = view.ravel()
        if (key := columns.tobytes()) not in self._built_matrices:
            runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
            max_run_count = len(np.unique(columns >> _COLUMN_BITS)) + _MAX_EXTRA_SLICES
            if len(runs) > max_run_count or len(np.unique(columns)) < len(columns):
                raise NoMatrixFormError
            self._built_matrices[key] = self._editor.add_columns(list(map(self._get_range, runs)))
        return self._built_matrices[key]

    def build_tensor(self, value: ir.Value) -> ir.Value:
        """Return the matrix form of `value`, in the shape of `value`."""
        if get_row_axis(value) != 0:
            raise NoMatrixFormError
        view = self.computed_views[value]
        matrix = self.build_matrix(view)
        reshape = match_node(matrix, "Reshape")
        for candidate in (matrix, *(get_inputs(reshape)[:1] if reshape else ())):
            if candidate.shape == value.shape:
                return candidate
        return self._editor.add_reshape(matrix, *view.shape[1:])

    def find_stack_axis(self, views: Iterable[View]) -> int | None:
        """Return an axis along which a view stacks separately computed matrices, such as experts."""
        for view in views:
            matrix_indices = np.unique(view >> _COLUMN_BITS)
            matrices = [self._matrices[index] for index in matrix_indices]
            if not 1 < len(matrices) <= MAX_STACK_SIZE or any(map(match_lookup, matrices)):
                continue
            for axis in range(view.ndim):
                parts = np.moveaxis(view, axis, 0).reshape(view.shape[axis], -1)
                if len(parts) == len(matrices) and all(map(self._is_whole_matrix, parts)):
                    return axis
        return None

    def _is_whole_matrix(self, columns: View) -> bool:
        matrix, start, stop = self._get_range(columns)
        is_contiguous = bool((np.diff(columns) == 1).all())
        return is_contiguous and start == 0 and stop == get_width(matrix) > 1

    def _get_range(self, run: View) -> ColumnRange:
        matrix_index, start = divmod(int(run[0]), 1 << _COLUMN_BITS)
        return ColumnRange(self._matrices[matrix_index], start, start + len(run))
