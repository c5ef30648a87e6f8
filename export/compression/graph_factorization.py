"""Low-rank approximation of the weight matrices of an ONNX graph.

Before: `x @ W + b`.
After: `(x @ W V) @ Vᵀ + b`, where V holds the leading right singular vectors of `x @ W` on sample
rows. An SVD of W itself would waste rank on W's random initialization.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import GraphEditor
from ctrserve.export.graph_evaluation import GraphEvaluator
from ctrserve.export.precision.matmul import Matmul, find_matmuls, is_large_weight
from ctrserve.export.tracing import simplify_graph
from ctrserve.features.layout import Tensors

# For each candidate, the fraction of the variance of each product that it retains.
_RETAINED_VARIANCES = (0.999, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5)
_MAX_COST_FRACTION = 0.75  # of the matrix's FLOPs; factors that cost more are not faster
_RANK_STEP = 4
_SAMPLE_ROWS, _BATCH_ROWS = 16_384, 1024


class Factorization(NamedTuple):
    description: str
    model: ir.Model


class _OutputBasis(NamedTuple):
    vectors: NDArray[np.float64]  # [outputs, outputs], the most important column first
    lost_variances: NDArray[np.float64]  # at each rank from 0, as a fraction of the total


def generate_factorizations(model: ir.Model, sample: Tensors) -> Iterator[Factorization]:
    """Yield distinct copies of `model`, in descending order of rank."""
    model.graph.sort()
    matmuls = _list_large_matmuls(model)
    bases = _compute_bases(model, matmuls, next(sample.iter_batches(_SAMPLE_ROWS)))
    previous_ranks: list[int | None] = [None] * len(matmuls)
    for variance in _RETAINED_VARIANCES:
        ranks = [_choose_rank(m, basis, variance) for m, basis in zip(matmuls, bases, strict=True)]
        if ranks == previous_ranks:
            continue
        copy, previous_ranks = model.clone(), ranks
        editor = GraphEditor(copy.graph)
        # In reverse, so that the input of each matmul is not replaced yet.
        copied_matmuls = zip(_list_large_matmuls(copy), bases, ranks, strict=True)
        for matmul, basis, rank in reversed(list(copied_matmuls)):
            if rank is not None:
                _factorize_matmul(editor, matmul, basis.vectors[:, :rank])
        simplify_graph(copy)
        rank_list = "-".join(str(rank or "full") for rank in ranks)
        yield Factorization(f"ranks {rank_list}", copy)


def _list_large_matmuls(model: ir.Model) -> list[Matmul]:
    return [matmul for matmul in find_matmuls(model.graph) if is_large_weight(matmul.weight)]


def _compute_bases(model: ir.Model, matmuls: list[Matmul], sample: Tensors) -> list[_OutputBasis]:
    inputs = list(dict.fromkeys(matmul.x for matmul in matmuls))
    if not inputs:
        return []
    evaluator = GraphEvaluator(model, inputs)
    # With a column of ones appended to x, xᵀ x also holds the column sums and the row count.
    moments = dict.fromkeys(inputs, np.zeros(()))
    for batch in sample.iter_batches(_BATCH_ROWS):
        for x, array in evaluator.evaluate_rows(batch).items():
            rows = array.reshape(-1, array.shape[-1])
            rows = np.column_stack([rows, np.ones(len(rows))])[np.isfinite(rows).all(1)]
            moments[x] = moments[x] + rows.T @ rows
    bases = []
    for _, x, weight in matmuls:
        moment = moments[x] / moments[x][-1, -1]
        energies, vectors = np.linalg.eigh(weight.T @ moment[:-1, :-1] @ weight)
        # The basis also spans the mean output, so that the bias needs no correction.
        variance = energies.sum() - np.square(moment[-1, :-1] @ weight).sum()
        lost_variances = np.append(energies.cumsum()[::-1], 0) / max(variance, 1e-30)
        bases.append(_OutputBasis(vectors[:, ::-1], lost_variances))
    return bases


def _choose_rank(matmul: Matmul, basis: _OutputBasis, retained_variance: float) -> int | None:
    rank = max(1, int((basis.lost_variances <= 1 - retained_variance).argmax()))
    rank += -rank % _RANK_STEP
    is_cheaper = rank * sum(matmul.weight.shape) <= _MAX_COST_FRACTION * matmul.weight.size
    return rank if is_cheaper else None


def _factorize_matmul(editor: GraphEditor, matmul: Matmul, vectors: NDArray[np.float64]) -> None:
    op_type, result = matmul.node.op_type, matmul.node.outputs[0]
    hidden = editor.add_node(op_type, matmul.x, editor.add_constant(matmul.weight @ vectors))
    if result.shape is not None:
        hidden.type, hidden.shape = result.type, ir.Shape([*result.shape[:-1], vectors.shape[1]])
    addends = matmul.node.inputs[2:]
    editor.replace_value(
        result, editor.add_node(op_type, hidden, editor.add_constant(vectors.T), *addends)
    )
