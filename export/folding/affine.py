"""The affine layer from which all folded layers are built, and its tensor utilities."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctrserve.export.rewrites.matrix_editor import FLUSH_TO_ZERO_THRESHOLD


def to_float64(weights: Tensor) -> Tensor:
    return weights.detach().double()


def make_constant(weights: Tensor) -> nn.Parameter:
    rounded = nn.functional.hardshrink(weights.detach().float(), FLUSH_TO_ZERO_THRESHOLD)
    return nn.Parameter(rounded.contiguous(), requires_grad=False)


def sum_tensors(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def concat_columns(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), 1)


class Affine(nn.Module):
    """`x @ weight + bias`. An all-zero bias is omitted."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = make_constant(weight)
        self.bias = make_constant(bias) if bias is not None and bias.any() else None
        self.is_head = False

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """`addend` replaces the bias."""
        addend = self.bias if addend is None else addend
        if self.is_head:
            return nn.functional.linear(self.weight.T, x, addend)
        return x @ self.weight if addend is None else torch.addmm(addend, x, self.weight)


def mark_as_head(layer: nn.Module) -> nn.Module:
    """Mark a layer whose single output column is a term of the logit, and has the shape [1, rows].

    ONNX Runtime computes 16 output columns at a time, so `weightᵀ @ xᵀ` is three times faster.
    """
    for module in layer.modules():
        if isinstance(module, Affine):
            module.is_head = True
    return layer
