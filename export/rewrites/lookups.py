"""Merge the embedding tables of equal width.

Before: `Concat(Gather(T_1, ids[:, 0] - start_1), Gather(T_2, ids[:, 1] - start_2))`.
After: `Gather([T_1; T_2], ids)`.

An index that could be outside its own table is not merged, since it would read a neighboring table.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import get_constant, remove_if_unused
from ctrserve.export.rewrites.matrix_editor import (
    ColumnRange,
    MatrixEditor,
    get_column_range,
    get_inputs,
    get_width,
    match_lookup,
    match_node,
)
from ctrserve.features.layout import PADDING_ID, Layout
from ctrserve.features.schema import NO_ROW, Buckets

_MAX_EXACT_INDEX: dict[object, int] = {
    ir.DataType.FLOAT: 2**24,
    ir.DataType.INT32: 2**31,
    ir.DataType.INT64: 2**63,
}


class _Index(NamedTuple):
    """A column that equals `ids[:, slot] + offset`, and lies in `range(start, stop)`."""

    slot: int
    offset: int
    start: int
    stop: int


class _Lookup(NamedTuple):
    value: ir.Value
    table: ir.Value
    indices: list[_Index]


def merge_lookups(graph: ir.Graph, layout: Layout) -> None:
    id_indices = {}
    for feature in layout.single_features:
        rows = feature.rows if isinstance(feature, Buckets) else (feature.unknown_row,)
        if NO_ROW not in (*rows, feature.missing_row):
            slot, table_rows = layout.id_slots[feature.name].start, layout.table_rows[feature.name]
            id_indices[slot] = _Index(slot, 0, table_rows.start, table_rows.stop)
    # In the order of the widest Concat, which then reads one range of the merged result.
    readers = sorted(graph, key=lambda node: -len(node.inputs))
    groups = defaultdict(list)
    for value in dict.fromkeys(x for node in readers for x in get_inputs(node)):
        if (match := match_lookup(value)) is not None:
            table, matrix = match
            traced = [_trace_index(matrix, i, id_indices) for i in range(get_width(matrix))]
            indices = [
                i for i in traced if i and i.start >= 0 and i.stop <= len(get_constant(table))
            ]
            if len(indices) == len(traced):
                groups[get_constant(table).shape[1], value.dtype].append(
                    _Lookup(value, table, indices)
                )
    for lookups in groups.values():
        _merge_group(graph, lookups)


def _trace_index(matrix: ir.Value, column: int, id_indices: dict[int, _Index]) -> _Index | None:
    if matrix.is_graph_input():
        return id_indices.get(column) if matrix.name == "ids" else None
    if match_node(matrix, "Slice") is not None:
        source, start, _ = get_column_range(matrix)
        return _trace_index(source, start + column, id_indices)
    if (node := match_node(matrix, "Concat")) is not None:
        for part in get_inputs(node):
            if column < get_width(part):
                return _trace_index(part, column, id_indices)
            column -= get_width(part)
    if (node := match_node(matrix, "Add", "Cast", "Max", "Sub")) is None:
        return None
    x, *operands = get_inputs(node)
    if x.const_value is not None or get_width(x) != get_width(matrix) or len(operands) > 1:
        return None
    if (index := _trace_index(x, column, id_indices)) is None:
        return None
    if node.op_type == "Cast":
        return index if index.stop <= _MAX_EXACT_INDEX.get(matrix.dtype, 0) else None
    if (
        not operands
        or (constant := get_constant(operands[0])) is None
        or constant.dtype.kind != "i"
    ):
        return None
    number = int(np.broadcast_to(constant, get_width(matrix))[column])
    if node.op_type == "Max":
        return index if number <= index.start else None
    shift = number if node.op_type == "Add" else -number
    return _Index(index.slot, index.offset + shift, index.start + shift, index.stop + shift)


def _merge_group(graph: ir.Graph, lookups: list[_Lookup]) -> None:
    editor, ids = MatrixEditor(graph), next(x for x in graph.inputs if x.name == "ids")
    indices_by_table: dict[ir.Value, list[_Index]] = defaultdict(list)
    for lookup in sorted(lookups, key=lambda lookup: lookup.indices[0].slot):
        indices_by_table[lookup.table] += lookup.indices
    # With the padding row, and without rows that no id reaches, the offsets are usually all 0.
    blocks, table_offsets = [np.zeros_like(get_constant(lookups[0].table)[: PADDING_ID + 1])], {}
    for table, indices in indices_by_table.items():
        start, stop = min(i.start for i in indices), max(i.stop for i in indices)
        table_offsets[table] = sum(map(len, blocks)) - start
        blocks.append(get_constant(table)[start:stop])
    slots = [index.slot for lookup in lookups for index in lookup.indices]
    offsets = [i.offset + table_offsets[table] for _, table, indices in lookups for i in indices]
    matrix = editor.add_selection(ids, slots)
    if any(offsets):
        matrix = editor.add_matrix(
            "Add", len(slots), matrix, editor.add_constant(offsets, np.int64)
        )
    merged = editor.add_lookup(editor.add_constant(np.vstack(blocks), blocks[0].dtype), matrix)
    start = 0
    for lookup in lookups:
        stop = start + get_width(lookup.value)
        lookup.value.replace_all_uses_with(editor.add_columns([ColumnRange(merged, start, stop)]))
        start = stop
    for node in filter(None, [lookup.value.producer() for lookup in lookups]):
        remove_if_unused(node)
