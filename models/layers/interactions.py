"""Vector-wise interaction layers: the factorization machine and the CIN."""

import torch
from torch import Tensor, nn

from ctrserve.common.errors import UserError
from ctrserve.models.architecture import Architecture
from ctrserve.models.layers.activations import build_activation


def sum_pairwise_dots(fields: Tensor) -> Tensor:
    """Return the FM term `Σ_{i<j} e_i·e_j`, as each field times the prefix sum before it.

    The usual `(Σe)² - Σe²` suffers catastrophic cancellation if one field is large.
    """
    return (fields[:, 1:] * fields[:, :-1].cumsum(1)).sum((1, 2))


class Cin(nn.Module):
    """`X^k_h = g(Σ_ij W^k_hij (X^(k-1)_i * X^0_j) + b^k_h)`, each map summed over the embedding axis.

    `layers[k].weight` is W^k as [h, i * field_count + j]. With split-half, each layer except the last
    passes the first half of its feature maps to the next layer and outputs the second half.
    """

    def __init__(self, field_count: int, architecture: Architecture) -> None:
        super().__init__()
        self.split_half = architecture.cin_split_half
        self.g = build_activation(architecture.cin_activation)
        self.layers = nn.ModuleList()
        self.width = 0
        map_count = field_count
        for depth, size in enumerate(architecture.cin, 1):
            self.layers.append(nn.Linear(map_count * field_count, size))
            is_split = self.split_half and depth < len(architecture.cin)
            if is_split and size % 2:
                raise UserError(
                    f"cin_split_half requires even cin sizes except in the last layer, got {size}"
                )
            map_count = size // 2 if is_split else size
            self.width += map_count

    def forward(self, fields: Tensor) -> Tensor:
        x0 = x = fields.transpose(1, 2)  # [rows, dim, fields]
        pooled_outputs = []
        for depth, layer in enumerate(self.layers, 1):
            output = x = self.g(layer((x[..., None] * x0[:, :, None]).flatten(2)))
            if self.split_half and depth < len(self.layers):
                x, output = x.chunk(2, dim=2)
            pooled_outputs.append(output.sum(1))
        return torch.cat(pooled_outputs, 1)
