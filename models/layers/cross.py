"""Cross layers. Each is `x' = x0 * (f(x) + b) + x`, or has `b` outside the product, with its own f."""

import torch
from torch import Tensor, nn

from ctrserve.models.architecture import Architecture
from ctrserve.models.layers.activations import build_activation


def _create_weight(*shape: int) -> nn.Parameter:
    """Create a parameter with the initialization of `nn.Linear`. The last axis is the fan-in."""
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Cross(nn.Module):
    def __init__(self, width: int, *, bias_inside: bool) -> None:
        super().__init__()
        self.bias_inside = bias_inside
        self.b = nn.Parameter(torch.zeros(width))

    def project_input(self, x: Tensor) -> Tensor:
        """Return f(x), which maps [rows, d] to [rows, d], or to [rows, 1]."""
        raise NotImplementedError

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        if self.bias_inside:
            return torch.addcmul(x, x0, self.project_input(x) + self.b)
        return torch.addcmul(x, x0, self.project_input(x)) + self.b


class VectorCross(Cross):
    """DCN: `x' = x0 (x·w) + b + x`."""

    def __init__(self, width: int) -> None:
        super().__init__(width, bias_inside=False)
        self.w = _create_weight(width)

    def project_input(self, x: Tensor) -> Tensor:
        return x @ self.w[:, None]


class MatrixCross(Cross):
    """DCN-v2: `x' = x0 * (W x + b) + x`."""

    def __init__(self, width: int, *, bias_inside: bool = True) -> None:
        super().__init__(width, bias_inside=bias_inside)
        self.W = _create_weight(width, width)

    def project_input(self, x: Tensor) -> Tensor:
        return x @ self.W.T


class LowRankCross(Cross):
    """Low-rank DCN-v2: `x' = x0 * (U (Vᵀ x) + b) + x`."""

    def __init__(self, width: int, rank: int, *, bias_inside: bool = True) -> None:
        super().__init__(width, bias_inside=bias_inside)
        self.U = _create_weight(width, rank)
        self.Vt = _create_weight(rank, width)

    def project_input(self, x: Tensor) -> Tensor:
        return x @ self.Vt.T @ self.U.T


class MixCross(nn.Module):
    """DCN-Mix: `x' = Σ_k G_k(x) x0 * (U_k g(C_k g(V_kᵀ x)) + b) + x`.

    If C is None, g is applied once.
    """

    def __init__(self, width: int, architecture: Architecture) -> None:
        super().__init__()
        expert_count, rank = architecture.experts, architecture.rank
        self.gate = architecture.gate
        self.g = build_activation(architecture.mix_activation)
        self.U = _create_weight(expert_count, width, rank)
        self.Vt = _create_weight(expert_count, rank, width)
        self.C = _create_weight(expert_count, rank, rank) if architecture.mix_inner else None
        self.w = _create_weight(expert_count, width) if self.gate != "constant" else None
        self.b = nn.Parameter(torch.zeros(width))

    def compute_gates(self, x: Tensor) -> Tensor:
        """Return G(x), of shape [rows, experts]."""
        if self.w is None:
            return x.new_full((x.shape[0], len(self.U)), 1 / len(self.U))
        logits = x @ self.w.T
        return logits.softmax(1) if self.gate == "softmax" else logits.sigmoid()

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        gates = self.compute_gates(x)
        hidden = self.g(torch.einsum("nd,krd->nkr", x, self.Vt))
        if self.C is not None:
            hidden = self.g(torch.einsum("nkr,ksr->nks", hidden, self.C))
        mixed = torch.einsum("nkr,kdr->nd", hidden * gates[:, :, None], self.U)
        return torch.addcmul(x, x0, mixed + gates.sum(1, keepdim=True) * self.b)


def build_cross_layer(width: int, architecture: Architecture) -> Cross | MixCross:
    bias_inside = architecture.cross_bias == "inside"
    match architecture.kind:
        case "dcn":
            return VectorCross(width)
        case "dcn-v2":
            return MatrixCross(width, bias_inside=bias_inside)
        case "dcn-lowrank":
            return LowRankCross(width, architecture.rank, bias_inside=bias_inside)
        case _:
            return MixCross(width, architecture)
