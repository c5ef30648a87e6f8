"""The folded MLP and its head.

Before: `activation(norm(W x + b))` for each layer, then one head on the concatenated tower outputs.
After: `activation(W' x + b')`, with the batch-norm statistics in W' and b', and a separate head.
"""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from ctrserve.export.folding.affine import Affine, mark_as_head, to_float64
from ctrserve.models.layers.mlp import Dense, Mlp

AffineFactory = Callable[[Tensor, Tensor], nn.Module]
"""Builds the layer `x @ weight + bias` for an input that is another representation of x."""


def fold_mlp(mlp: Mlp, head: Tensor, build_first_layer: AffineFactory) -> nn.Sequential:
    """Return the MLP and its head as one module whose output is [1, rows]."""
    layers: list[nn.Module] = []
    build_layer = build_first_layer
    for dense in cast(list[Dense], list(mlp)):
        weight, bias = to_float64(dense.linear.weight).T, to_float64(dense.linear.bias)
        norm: nn.Module = dense.norm
        if isinstance(norm, nn.BatchNorm1d):
            mean = to_float64(norm.get_buffer("running_mean"))
            variance = to_float64(norm.get_buffer("running_var"))
            scale = to_float64(norm.weight) / (variance + norm.eps).sqrt()
            weight, bias = weight * scale, (bias - mean) * scale + to_float64(norm.bias)
            norm = nn.Identity()
        layers += [build_layer(weight, bias), norm, dense.activation]
        build_layer = Affine
    head = to_float64(head)
    layers.append(mark_as_head(build_layer(head[:, None], head.new_zeros(1))))
    return nn.Sequential(*layers)
