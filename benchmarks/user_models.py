"""DCN-v2 models as a user writes them: a table for each feature, and layers in TorchRec's style.

The full-rank and mixture layers multiply a weight with each row as a column vector, and the mixture
loops over its experts.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def _make_weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * shape[-1] ** -0.5)


class FullRankCross(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.W, self.b = _make_weight(width, width), nn.Parameter(torch.randn(width, 1) / 20)

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        column = x.unsqueeze(2)
        return (x0.unsqueeze(2) * (torch.matmul(self.W, column) + self.b) + column).squeeze(2)


class LowRankCross(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.V, self.U = _make_weight(rank, width), _make_weight(width, rank)
        self.b = nn.Parameter(torch.randn(width) / 20)

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        return x0 * (nn.functional.linear(nn.functional.linear(x, self.V), self.U) + self.b) + x


class MixtureCross(nn.Module):
    def __init__(self, width: int, rank: int, expert_count: int) -> None:
        super().__init__()
        self.V, self.U = (
            _make_weight(expert_count, rank, width),
            _make_weight(expert_count, width, rank),
        )
        self.C, self.b = (
            _make_weight(expert_count, rank, rank),
            nn.Parameter(torch.randn(width, 1) / 20),
        )
        self.gates = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(expert_count))

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        experts = []
        for k in range(len(self.gates)):
            hidden = torch.matmul(self.V[k], x.unsqueeze(2)).tanh()
            hidden = torch.matmul(self.C[k], hidden).tanh()
            experts.append(
                (x0.unsqueeze(2) * (torch.matmul(self.U[k], hidden) + self.b)).squeeze(2)
            )
        gates = torch.stack([gate(x) for gate in self.gates], 1).softmax(1)
        return torch.matmul(torch.stack(experts, 2), gates).squeeze(2) + x


class UserDcn(nn.Module):
    """Cross layers beside an MLP. Row 0 of a list's table is its padding."""

    def __init__(
        self,
        table_sizes: Mapping[str, int],
        list_names: Sequence[str],
        number_names: Sequence[str],
        build_cross_layer: Callable[[int], nn.Module],
        *,
        dim: int = 16,
        depth: int = 3,
        hidden: Sequence[int] = (400, 400, 400),
    ) -> None:
        super().__init__()
        self.number_names = number_names
        self.tables = nn.ModuleDict(
            {
                name: nn.EmbeddingBag(size, dim, mode="mean", padding_idx=0)
                if name in list_names
                else nn.Embedding(size, dim)
                for name, size in table_sizes.items()
            }
        )
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.2)
        width = dim * len(table_sizes) + len(number_names)
        self.cross = nn.ModuleList(build_cross_layer(width) for _ in range(depth))
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise([width, *hidden]):
            self.mlp.extend([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()])
        self.head = nn.Linear(width + hidden[-1], 1)

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        numbers = torch.stack([features[name] for name in self.number_names], 1)
        x = x0 = torch.cat(
            [*(table(features[name]) for name, table in self.tables.items()), numbers], 1
        )
        for layer in self.cross:
            x = layer(x0, x)
        logit: Tensor = self.head(torch.cat([x, self.mlp(x0)], 1))
        return logit


def export_plain_onnx(module: nn.Module, features: Mapping[str, Tensor], path: Path) -> None:
    """Write what `torch.onnx.export` gives by default, with an input for each feature."""
    shapes: Any = ({name: {0: torch.export.Dim.DYNAMIC} for name in features},)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (),
            path,
            kwargs={"features": dict(features)},
            input_names=list(features),
            dynamic_shapes=shapes,
            verbose=False,
        )
