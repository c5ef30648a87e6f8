"""Replace the loop that `nn.EmbeddingBag` exports.

Before: a `Loop` that slices, gathers and reduces one row's ids in each iteration.
After: `Reduce(Gather(table, ids))`, for the whole batch.

Each exporter, mode and way of passing offsets writes another loop, so the loop is recognized by its
results. They must equal the pooled table rows on random ids, on lists of every length, and on each
id that the graph names in a constant, such as `padding_idx`.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import GraphEditor, get_constant, list_operands
from ctrserve.export.graph_evaluation import GraphEvaluator, repeat_rows
from ctrserve.export.rewrites.matrix_editor import replace_matrix
from ctrserve.features.layout import PADDING_ID, Layout, Tensors
from ctrserve.features.schema import NO_ROW

_RANDOM_ROW_COUNT = 128
_MAX_DISTANCE = 4  # in nodes, from the loop to the pooled value
_LOWEST_FLOAT = np.finfo(np.float32).min


class _Bag(NamedTuple):
    feature: str
    table: NDArray[np.float32]
    mode: str
    padding_row: int | None

    def pool_rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        mask = (rows != self.padding_row)[..., None]
        vectors, counts = self.table[rows], mask.sum(1)
        if self.mode == "max":
            return np.where(counts > 0, np.where(mask, vectors, _LOWEST_FLOAT).max(1), 0)
        sums: NDArray[Any] = (vectors * mask).sum(1)
        return sums / np.maximum(counts, 1) if self.mode == "mean" else sums


def replace_embedding_bags(model: ir.Model, layout: Layout, sample: Tensors) -> None:
    graph = model.graph
    loops = [node for node in graph if node.op_type == "Loop"]
    if not loops or not layout.id_width:
        return
    rows_by_feature = _generate_table_rows(graph, layout)
    ids = np.hstack([_to_ids(layout, name, rows) for name, rows in rows_by_feature.items()])
    candidates = {loop: _list_results(loop) for loop in loops}
    evaluator = GraphEvaluator(model, [x for values in candidates.values() for x in values])
    arrays = evaluator.evaluate_rows(Tensors(ids, repeat_rows(sample, len(ids)).numbers))
    for loop in loops:
        for value, table in product(candidates[loop], _list_tables(loop)):
            if (bag := _match_bag(arrays[value], table, rows_by_feature)) is not None:
                replace_matrix(value, _add_bag(graph, layout, bag))
                break


def _to_ids(layout: Layout, name: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.where(rows == NO_ROW, PADDING_ID, rows + layout.table_rows[name].start)


def _generate_table_rows(graph: ir.Graph, layout: Layout) -> dict[str, NDArray[np.int64]]:
    """Return each feature's rows: random ones, padded ones, and one for each integer constant."""
    constants = [get_constant(x) for node in graph for x in list_operands(node)]
    integers = {
        int(c.item()) for c in constants if c is not None and c.size == 1 and c.dtype.kind == "i"
    }
    rng, rows_by_feature = np.random.default_rng(0), {}
    for feature in (*layout.single_features, *layout.list_features):
        length = getattr(feature, "max_length", 1)
        special_rows = [0, feature.size - 1, getattr(feature, "padding_row", 0)]
        special_rows += [number % feature.size for number in sorted(integers)]
        uniform = np.repeat(special_rows, length).reshape(-1, length)
        random = rng.integers(feature.size, size=(_RANDOM_ROW_COUNT + len(uniform), length))
        # Each special row beside others, and then the padding after each count of items.
        random[: len(uniform), -1] = special_rows
        counts = np.linspace(0, length, _RANDOM_ROW_COUNT // 2).round()[:, None]
        np.copyto(random[-len(counts) :], special_rows[2], where=np.arange(length) >= counts)
        rows_by_feature[feature.name] = np.vstack([random, uniform])
    return rows_by_feature


def _list_results(loop: ir.Node) -> list[ir.Value]:
    """Return the loop's outputs, and those of the nodes that only rearrange them."""
    values = list(loop.outputs)
    for _ in range(_MAX_DISTANCE):
        readers = [node for value in values for node in value.consumers()]
        operators = ("Cast", "CastLike", "ConcatFromSequence", "Identity", "Reshape", "Squeeze")
        values += [
            n.outputs[0] for n in readers if n.op_type in operators and n.graph is loop.graph
        ]
    return [
        value for value in dict.fromkeys(values) if value.uses() and not value.is_graph_output()
    ]


def _list_tables(loop: ir.Node) -> Iterator[NDArray[np.float32]]:
    """Yield the float matrices that the loop reads, or that are gathered on the way to it."""
    stack, visited = list_operands(loop), set()
    while stack:
        if (value := stack.pop()) not in visited:
            visited.add(value)
            array, node = get_constant(value), value.producer()
            if array is not None and array.ndim == 2 and array.dtype == np.float32:
                yield array
            stack += list_operands(node) if node is not None else []


def _match_bag(
    actual: Any, table: NDArray[np.float32], rows_by_feature: dict[str, NDArray[np.int64]]
) -> _Bag | None:
    for name, rows in rows_by_feature.items():
        is_array = isinstance(actual, np.ndarray) and actual.dtype == np.float32
        if not is_array or actual.shape != (len(rows), table.shape[1]) or rows.max() >= len(table):
            continue
        # A list of only the padding row pools to zeros.
        is_empty = (np.ptp(rows, axis=1) == 0) & ~actual.any(1)
        for padding_row, mode in product(
            [None, *np.unique(rows[is_empty])], ("sum", "mean", "max")
        ):
            bag = _Bag(name, table, mode, padding_row)
            if np.allclose(bag.pool_rows(rows), actual, 1e-5, 1e-6 * np.abs(actual).max()):
                return bag
    return None


def _add_bag(graph: ir.Graph, layout: Layout, bag: _Bag) -> ir.Value:
    editor, slots = GraphEditor(graph), layout.id_slots[bag.feature]
    add_node, add_constant = editor.add_node, editor.add_constant

    def add_integers(*integers: int) -> list[ir.Value]:
        return [add_constant([integer], np.int64) for integer in integers]

    ids = next(value for value in graph.inputs if value.name == "ids")
    ids = add_node("Slice", ids, *add_integers(slots.start, slots.stop, 1))
    rows = add_node("Sub", ids, *add_integers(layout.table_rows[bag.feature].start))
    rows = add_node("Max", rows, *add_integers(NO_ROW))
    table, is_single = bag.table, slots.stop - slots.start == 1
    if bag.padding_row is not None:
        # NO_ROW is -1, which indexes an appended row.
        table = np.vstack([table, table[-1:]])
        table[bag.padding_row] = _LOWEST_FLOAT if bag.mode == "max" and not is_single else 0
    if is_single:
        return add_node("Flatten", add_node("Gather", add_constant(table), rows))
    # ONNX Runtime reduces a first axis faster than a middle one.
    vectors = add_node("Gather", add_constant(table), add_node("Transpose", rows))
    operator = "ReduceMax" if bag.mode == "max" else "ReduceSum"
    pooled = add_node(operator, vectors, *add_integers(0), keepdims=0)
    if bag.mode == "sum" or (bag.mode == "max" and bag.padding_row is None):
        return pooled
    length = add_constant(slots.stop - slots.start)
    if bag.padding_row is None:
        return add_node("Div", pooled, length)
    is_padding = add_node("Equal", rows, *add_integers(bag.padding_row))
    padding = add_node("Cast", is_padding, to=ir.DataType.FLOAT)
    counts = add_node("Sub", length, add_node("ReduceSum", padding, *add_integers(1)))
    if bag.mode == "mean":
        return add_node("Div", pooled, add_node("Max", counts, add_constant(1)))
    return add_node("Mul", pooled, add_node("Min", counts, add_constant(1)))
