"""The multi-layer perceptron."""

from collections.abc import Sequence

from torch import nn

from ctrserve.models.architecture import Architecture
from ctrserve.models.layers.activations import build_activation


class Dense(nn.Sequential):
    """`linear`, then `norm`, `activation` and `dropout`."""

    linear: nn.Linear
    norm: nn.BatchNorm1d | nn.Identity
    activation: nn.Module

    def __init__(
        self, input_width: int, output_width: int, architecture: Architecture, layer_index: int
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(input_width, output_width)
        self.norm = nn.BatchNorm1d(output_width) if architecture.batch_norm else nn.Identity()
        names = architecture.activation
        self.activation = build_activation(
            names if isinstance(names, str) else names[layer_index], output_width
        )
        self.dropout = nn.Dropout(architecture.dropout)


class Mlp(nn.Sequential):
    """One `Dense` layer for each of `widths`. With no layers, it is the identity."""

    def __init__(self, input_width: int, widths: Sequence[int], architecture: Architecture) -> None:
        sizes = [input_width, *widths]
        super().__init__(*(Dense(sizes[i], size, architecture, i) for i, size in enumerate(widths)))
        self.width = sizes[-1]
