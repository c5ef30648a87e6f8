"""The dense matmuls of a traced graph, and the statistics of their inputs on calibration rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import get_attributes, get_constant
from ctrserve.export.tracing import save_graph
from ctrserve.features.layout import Layout, Tensors
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import GRAPH_FILE

FloatArray = NDArray[np.floating]

_MIN_WEIGHT_ELEMENTS = 2048  # a smaller matmul costs less than converting its input


class Matmul(NamedTuple):
    """`node` computes `x @ weight` with a constant weight, plus its third input if it has one."""

    node: ir.Node
    x: ir.Value
    weight: FloatArray

    @property
    def addend(self) -> ir.Value | None:
        return (*self.node.inputs, None)[2]


class InputStatistics(NamedTuple):
    max_magnitudes: FloatArray  # per column
    mean: FloatArray  # per column
    signed: bool


def find_matmuls(graph: ir.Graph) -> Iterator[Matmul]:
    for node in graph:
        if node.op_type not in ("MatMul", "Gemm"):
            continue
        x, weight, attributes = node.inputs[0], get_constant(node.inputs[1]), get_attributes(node)
        is_unscaled = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        is_supported = is_unscaled and not attributes.get("transA")
        if x is not None and weight is not None and weight.ndim == 2 and is_supported:
            yield Matmul(node, x, weight.T if attributes.get("transB") else weight)


def is_large_weight(weight: FloatArray) -> bool:
    return weight.size >= _MIN_WEIGHT_ELEMENTS and weight.squeeze().ndim > 1


def select_matmuls(graph: ir.Graph) -> list[Matmul]:
    """Return the matmuls to convert: the large ones, and every matmul upstream of one.

    A float32 matmul rounds differently at different batch sizes. Quantizing its output could amplify
    that, and make a row's score depend on its batch. A matmul with at most one nonzero weight per
    output column has no sum to round, so it is excluded.
    """
    matmuls = [m for m in find_matmuls(graph) if np.count_nonzero(m.weight, axis=0).max() > 1]
    selected_nodes = {m.node for m in matmuls if is_large_weight(m.weight)}
    for node in reversed(graph):
        if node in selected_nodes:
            selected_nodes.update(node.predecessors())
    return [matmul for matmul in matmuls if matmul.node in selected_nodes]


def group_by_input(matmuls: Iterable[Matmul]) -> dict[ir.Value, list[Matmul]]:
    """Return the consumers of each input, so that it is converted only once."""
    consumers = defaultdict(list)
    for matmul in matmuls:
        consumers[matmul.x].append(matmul)
    return consumers


def compute_column_magnitudes(consumers: Iterable[Matmul]) -> FloatArray:
    """Return each input column's maximum absolute weight, as a fraction of its matmul's maximum."""
    weights = np.hstack([m.weight / (np.abs(m.weight).max() or 1.0) for m in consumers])
    magnitudes: FloatArray = np.abs(weights).max(1)
    return magnitudes


def measure_input_statistics(
    model: ir.Model,
    matmuls: Iterable[Matmul],
    layout: Layout,
    tensors: Tensors,
    temporary_directory: Path,
) -> dict[ir.Value, InputStatistics]:
    """Run the graph on `tensors`, with the inputs of `matmuls` as additional outputs."""
    inputs = list(dict.fromkeys(matmul.x for matmul in matmuls))
    output_names = [f"range_{index}" for index in range(len(inputs))]
    identity_nodes = [ir.node("Identity", [x]) for x in inputs]
    for name, node in zip(output_names, identity_nodes, strict=True):
        node.outputs[0].name, node.outputs[0].dtype = name, ir.DataType.FLOAT
    model.graph.extend(identity_nodes)
    model.graph.outputs.extend(node.outputs[0] for node in identity_nodes)
    save_graph(model, temporary_directory)
    del model.graph.outputs[1:]
    model.graph.remove(identity_nodes, safe=True)

    session = Session(temporary_directory / GRAPH_FILE, layout)
    summaries = defaultdict(list)  # for each batch: the minimum, maximum and mean of each column
    row_counts = []
    for batch in tensors.iter_batches(session.batch_rows) if inputs else ():
        row_counts.append(len(batch.ids))
        for x, array in zip(inputs, session.compute_outputs(batch, output_names), strict=True):
            rows = array.reshape(-1, array.shape[-1])
            summaries[x].append((rows.min(0), rows.max(0), rows.mean(0, np.float64)))
    statistics = {}
    for x in inputs:
        minima, maxima, means = np.stack(summaries[x], 1)
        mean = np.average(means, 0, row_counts)
        statistics[x] = InputStatistics(np.maximum(maxima, -minima).max(0), mean, minima.min() < 0)
    return statistics
