"""The interaction strength of each feature pair, measured on sample rows, for any model type.

Feature i takes another row's value, which changes the logit's gradient for feature j's embedding by
Δg. With Σ the covariance of that embedding, the strength is `sqrt(E[Δgᵀ Σ Δg] / 2)`. For a term
`e_iᵀ A e_j` that is exactly its standard deviation after the main effects are removed. It
costs one pass per feature, whereas second differences of the logit cost one pass per pair.
"""

from itertools import combinations

import torch
from torch import Tensor

from ctrserve.models.network import Network
from ctrserve.reporting.diagnostics_schema import Pair, Pairs

MAX_FEATURES = 48
_STRONGEST_PAIR_COUNT = 10
_MIN_ROWS, _MAX_ROWS = 8, 512
_FLOP_BUDGET = 6e9  # total of all forward passes; determines the row count
_BATCH_ROWS = 128


def compute_pair_strengths(
    network: Network, ids: Tensor, numbers: Tensor, flops_per_row: int
) -> Pairs | None:
    """Return the interaction strengths, or None without embeddings, two features and two rows."""
    names = [feature.name for feature in network.layout.schema.features]
    if network.embedding is None or len(names) < 2 or len(ids) < 2:
        return None
    budget_rows = int(_FLOP_BUDGET / max(flops_per_row, 1) / (min(len(names), MAX_FEATURES) + 1))
    row_count = min(max(budget_rows, _MIN_ROWS), _MAX_ROWS, len(ids))
    # Adjacent rows of a file may belong to one user, so rows are sampled uniformly.
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    rows, source_rows = order[:row_count], order.roll(len(ids) // 2)[:row_count]
    with torch.no_grad():
        vectors = _stack_by_feature(network, *network.embedding(ids, numbers))
    vectors = vectors - vectors.mean(0)
    covariances = torch.einsum("nfa,nfb->fab", vectors, vectors) / len(vectors)

    def compute_variances(gradients: Tensor) -> Tensor:
        return torch.einsum("nfa,fab,nfb->f", gradients, covariances, gradients) / row_count

    baseline = _compute_gradients(network, ids[rows], numbers[rows])
    selected = sorted(compute_variances(baseline).argsort(descending=True)[:MAX_FEATURES].tolist())
    names = [names[index] for index in selected]
    inputs = [_replace_feature(network, name, ids, numbers, rows, source_rows) for name in names]
    perturbed = _compute_gradients(network, *map(torch.cat, zip(*inputs, strict=True)))
    variances = torch.stack(
        [
            compute_variances(gradients - baseline)[selected] / 2
            for gradients in perturbed.split(row_count)
        ]
    )
    matrix = ((variances + variances.T) / 2).clamp(min=0).sqrt().fill_diagonal_(0)
    strengths = [round_for_storage(row) for row in matrix]
    pairs = [
        Pair(names[i], names[j], strengths[i][j]) for i, j in combinations(range(len(names)), 2)
    ]
    pairs.sort(key=lambda pair: -pair.strength)
    return Pairs(
        features=names, strengths=strengths, strongest=pairs[:_STRONGEST_PAIR_COUNT], rows=row_count
    )


def round_for_storage(values: Tensor) -> list[float]:
    """Round `values` to 5 significant digits. Raise OverflowError if one is not finite."""
    if not values.isfinite().all():
        raise OverflowError("the model overflows on its sample rows")
    return [float(f"{value:.5g}") for value in values.tolist()]


def _replace_feature(
    network: Network, name: str, ids: Tensor, numbers: Tensor, rows: Tensor, source_rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the inputs of `rows`, with the feature `name` copied from `source_rows`."""
    layout, new_ids, new_numbers = network.layout, ids[rows], numbers[rows]
    if name in layout.id_slots:
        new_ids[:, layout.id_slots[name]] = ids[source_rows, layout.id_slots[name]]
    else:
        new_numbers[:, layout.number_slots[name]] = numbers[source_rows, layout.number_slots[name]]
    return new_ids, new_numbers


def _stack_by_feature(network: Network, fields: Tensor, scalars: Tensor) -> Tensor:
    """Return [rows, features, dim] in schema order. Each scalar is zero-padded to a vector."""
    assert network.embedding is not None
    padded = torch.nn.functional.pad(scalars[:, :, None], (0, fields.shape[2] - 1))
    indices = {name: index for index, name in enumerate(network.embedding.spans)}
    schema_order = [indices[feature.name] for feature in network.layout.schema.features]
    return torch.cat([fields, padded], 1)[:, schema_order]


def _compute_gradients(network: Network, ids: Tensor, numbers: Tensor) -> Tensor:
    """Return the gradient of each row's logit with respect to each feature's embedding."""
    assert network.embedding is not None
    leaves: list[Tensor] = []

    def detach_outputs(
        _module: object, _inputs: object, outputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        leaves[:] = [output.detach().requires_grad_() for output in outputs]
        return tuple(leaves)

    gradients = []
    with network.embedding.register_forward_hook(detach_outputs), torch.enable_grad():
        for batch in zip(ids.split(_BATCH_ROWS), numbers.split(_BATCH_ROWS), strict=True):
            logit_sum = network(*batch).sum()
            leaf_gradients = torch.autograd.grad(logit_sum, leaves, materialize_grads=True)
            gradients.append(_stack_by_feature(network, *leaf_gradients))
    return torch.cat(gradients)
