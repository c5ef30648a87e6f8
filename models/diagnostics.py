"""Diagnostics of a trained network: cross matrix spectra, interaction strengths and gate usage."""

from collections import Counter
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor, nn

from ctrserve.features.layout import Tensors
from ctrserve.models.interaction_strength import compute_pair_strengths, round_for_storage
from ctrserve.models.layers.cross import LowRankCross, MatrixCross, MixCross
from ctrserve.models.network import Network
from ctrserve.reporting.diagnostics_schema import COLLAPSE_THRESHOLD, Diagnostics, Gate, Spectrum

_SAMPLE_ROWS = 1024
# Above this width of x0, fewer rows are used and only the leading singular values are computed.
_MAX_FULL_SVD_WIDTH = 1024
_WIDE_SAMPLE_ROWS = 128
_TRUNCATED_SVD_RANK = 64
_COMPONENT_NAMES = {
    "embedding": "embeddings",
    "scalar_vectors": "embeddings",
    "linear": "linear term",
    "cross": "cross layers",
    "stacked": "stacked MLP",
    "mlp": "MLP",
    "cin": "CIN",
}


def compute_diagnostics(network: Network, sample: Tensors, flops_per_row: int) -> Diagnostics:
    """Analyze `network` on `sample`. Its cost, `flops_per_row`, limits the number of rows used."""
    is_wide = network.embedding is not None and network.embedding.width > _MAX_FULL_SVD_WIDTH
    row_count = _WIDE_SAMPLE_ROWS if is_wide else _SAMPLE_ROWS
    ids, numbers = (torch.from_numpy(array[:row_count]) for array in sample)
    parameter_counts: Counter[str] = Counter()
    for name, parameter in network.named_parameters():
        component = _COMPONENT_NAMES.get(name.partition(".")[0], "heads and bias")
        parameter_counts[component] += parameter.numel()
    spectra: list[Spectrum] = []
    gates = []
    with torch.no_grad():
        states = []
        if network.cross:
            x0, _ = network.embed_inputs(ids, numbers)
            states = network.compute_cross_states(x0)
        for layer_number, (layer, x) in enumerate(zip(network.cross, states, strict=False), 1):
            spectra += _compute_spectra(layer, layer_number, x)
            if isinstance(layer, MixCross):
                gates.append(_measure_gate_usage(layer, layer_number, x))
    return Diagnostics(
        architecture=msgspec.to_builtins(network.architecture),
        trained_flops_per_row=flops_per_row,
        parameters_by_part=dict(parameter_counts.most_common()),
        cross_matrices=spectra,
        pairs=compute_pair_strengths(network, ids, numbers, flops_per_row),
        gates=gates,
    )


def _measure_gate_usage(layer: MixCross, layer_number: int, x: Tensor) -> Gate:
    mean_gates = layer.compute_gates(x).double().mean(0)
    fractions = round_for_storage(nn.functional.normalize(mean_gates, 1, 0, eps=1e-300))
    collapsed = len(fractions) > 1 and max(fractions) >= COLLAPSE_THRESHOLD
    return Gate(layer=layer_number, shares=fractions, collapsed=collapsed)


def build_spectrum(
    matrix: Tensor, layer_number: int, expert: int | None, outputs: Tensor | None
) -> Spectrum:
    """`matrix` is [outputs, inputs], and `outputs` is its product with the sample rows."""
    singular_values = _compute_singular_values(matrix)
    spectrum = Spectrum(
        layer=layer_number,
        expert=expert,
        width=matrix.shape[1],
        singular_values=round_for_storage(singular_values),
        rank_90=_find_rank_90(singular_values, matrix),
    )
    if outputs is not None and spectrum.width <= _MAX_FULL_SVD_WIDTH:
        centered = outputs - outputs.mean(0)
        spectrum.rank_90_on_rows = _find_rank_90(_compute_singular_values(centered), centered)
    return spectrum


def _compute_spectra(layer: nn.Module, layer_number: int, x: Tensor) -> Iterator[Spectrum]:
    if isinstance(layer, MatrixCross):
        yield build_spectrum(layer.W, layer_number, None, layer.project_input(x))
    elif isinstance(layer, LowRankCross):
        R = _compute_r_factor(layer.U)
        yield build_spectrum(R @ layer.Vt, layer_number, None, x @ layer.Vt.T @ R.T)
    elif isinstance(layer, MixCross):
        for k, Vt in enumerate(layer.Vt):
            right_factor = Vt if layer.C is None else layer.C[k] @ Vt
            matrix = _compute_r_factor(layer.U[k]) @ right_factor
            yield build_spectrum(matrix, layer_number, k + 1, None)


def _compute_r_factor(matrix: Tensor) -> Tensor:
    """Return R of `matrix = Q R`. `R X` has the singular values of `matrix X`, but fewer rows."""
    R: Tensor = torch.linalg.qr(matrix, "r").R
    return R


def _compute_singular_values(matrix: Tensor) -> Tensor:
    if min(matrix.shape) <= _MAX_FULL_SVD_WIDTH:
        singular_values: Tensor = torch.linalg.svdvals(matrix)
        return singular_values
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        _, singular_values, _ = torch.svd_lowrank(matrix, q=_TRUNCATED_SVD_RANK + 16, niter=4)
    return singular_values[:_TRUNCATED_SVD_RANK]


def _find_rank_90(singular_values: Tensor, matrix: Tensor) -> int | None:
    """Return the minimum rank that retains 90% of the squared Frobenius norm of `matrix`.

    Return None if `singular_values` is truncated before that rank.
    """
    rank = 1 + int((singular_values.square().cumsum(0) < 0.9 * matrix.square().sum()).sum())
    return rank if rank <= len(singular_values) else None
