"""The folded CIN and its head.

Each matrix row is a field, and each column is one embedding element of one input row, so every matmul
runs along the long axis. Then:

- The first layer's `X_i X_j` equals `X_j X_i`, so each pair is computed once.
- With no activation, the head folds into the last two layers, leaving `Σ_j X_j z_j` where z has one
  row per field instead of one per feature map.
- If those are the only two layers, that sum is a cubic form in the fields. Of any three fields, two
  are in the same half, so the pairs within each half are sufficient.
"""

from itertools import combinations_with_replacement, permutations
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ctrserve.export.folding.affine import make_constant, sum_tensors, to_float64
from ctrserve.models.layers.interactions import Cin


class _LayerWeights(NamedTuple):
    weight: Tensor  # [maps, previous maps, fields]
    bias: Tensor
    head: Tensor  # zero for the feature maps that are not outputs
    hidden_map_count: int  # the leading feature maps, which the next layer consumes


def _extract_layer_weights(cin: Cin, head: Tensor, field_count: int) -> list[_LayerWeights]:
    layers = []
    for depth, layer in enumerate(cast(list[nn.Linear], list(cin.layers)), 1):
        map_count = layer.out_features
        output_count = map_count // 2 if cin.split_half and depth < len(cin.layers) else map_count
        layer_head = torch.cat([head.new_zeros(map_count - output_count), head[:output_count]])
        head = head[output_count:]
        weight = to_float64(layer.weight).view(map_count, -1, field_count)
        layers.append(_LayerWeights(weight, to_float64(layer.bias), layer_head, output_count))
    return layers


class _OuterProductLayer(nn.Module):
    """`Σ_ij weight_hij previous_i x0_j + bias_h`."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = make_constant(weight.flatten(1)), make_constant(bias[:, None])

    def forward(self, previous: Tensor, x0: Tensor) -> Tensor:
        products = (previous.unsqueeze(1) * x0).reshape(self.weight.shape[1], -1)
        return torch.addmm(self.bias, self.weight, products)


class _PairProductLayer(nn.Module):
    """`Σ_p weight_hp x0_i x0_j + bias_h` over the field pairs p = (i, j): a first layer."""

    def __init__(self, pairs: list[tuple[int, int]], weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.left, self.right = (nn.Buffer(torch.tensor(side)) for side in zip(*pairs, strict=True))
        self.weight, self.bias = make_constant(weight), make_constant(bias[:, None])

    def forward(self, _previous: Tensor, x0: Tensor) -> Tensor:
        products = x0.index_select(0, self.left) * x0.index_select(0, self.right)
        return torch.addmm(self.bias, self.weight, products)


def _build_symmetric_layer(weight: Tensor, bias: Tensor) -> _PairProductLayer:
    pairs = list(combinations_with_replacement(range(weight.shape[1]), 2))
    i, j = torch.tensor(pairs).T
    return _PairProductLayer(pairs, weight[:, i, j] + weight[:, j, i] * (i != j), bias)


def _build_cubic_layer(weight: Tensor, bias: Tensor) -> _PairProductLayer:
    """Build a z with the same `Σ_j X_j z_j` as `_build_symmetric_layer`, from half the pairs."""
    field_count = len(weight)
    half = torch.arange(field_count) >= field_count // 2
    all_pairs = combinations_with_replacement(range(field_count), 2)
    pairs = [pair for pair in all_pairs if half[pair[0]] == half[pair[1]]]
    i, j = torch.tensor(pairs).T
    k = torch.arange(field_count)[:, None]
    # The symmetrized weight of X_k X_i X_j is the mean over the permutations of (k, i, j). All ordered
    # triples occur when the three fields are in one half, and a third of them when k is in the other.
    symmetrized = sum_tensors([weight.permute(order) for order in permutations(range(3))]) / 6
    multiplicity = (1 + (i != j)) * torch.where(half[k] == half[i], 1, 3)
    return _PairProductLayer(pairs, symmetrized[k, i, j] * multiplicity, bias)


class _FusedOutput(nn.Module):
    """The last one or two layers and their heads, for a CIN without activation: [1, columns]."""

    def __init__(self, layers: list[_LayerWeights], *, includes_first_layer: bool) -> None:
        super().__init__()
        *preceding_layers, last_layer = layers
        # z = linear_weight @ previous
        linear_weight = torch.einsum("h,hij->ji", last_layer.head, last_layer.weight)
        self.bias = float(sum_tensors([layer.head @ layer.bias for layer in layers]))
        self.product_layer: nn.Module | None = None
        if preceding_layers:
            (layer,) = preceding_layers
            hidden_maps = slice(layer.hidden_map_count)
            weight = torch.einsum("kh,hij->kij", linear_weight, layer.weight[hidden_maps])
            build_layer = _build_cubic_layer if includes_first_layer else _OuterProductLayer
            self.product_layer = build_layer(weight, linear_weight @ layer.bias[hidden_maps])
            linear_weight = torch.einsum("h,hij->ji", layer.head, layer.weight)
        self.linear_weight = make_constant(linear_weight)

    def forward(self, previous: Tensor, x0: Tensor) -> Tensor:
        z = self.linear_weight @ previous
        if self.product_layer is not None:
            z = z + self.product_layer(previous, x0)
        return (z * x0).sum(0, keepdim=True) + self.bias


class FoldedCin(nn.Module):
    """Maps [rows, fields, dim] to [rows]."""

    def __init__(self, cin: Cin, head: Tensor, field_count: int) -> None:
        super().__init__()
        layers = _extract_layer_weights(cin, to_float64(head), field_count)
        self.fused_output = None
        if isinstance(cin.g, nn.Identity):
            self.fused_output = _FusedOutput(layers[-2:], includes_first_layer=len(layers) <= 2)
            layers = layers[:-2]
        self.activation = cin.g
        self.hidden_map_counts = [layer.hidden_map_count for layer in layers]
        self.heads = nn.ParameterList(make_constant(layer.head[None]) for layer in layers)
        self.layers = nn.ModuleList(
            (_OuterProductLayer if depth else _build_symmetric_layer)(layer.weight, layer.bias)
            for depth, layer in enumerate(layers)
        )

    def forward(self, fields: Tensor) -> Tensor:
        previous = x0 = fields.transpose(0, 1).reshape(fields.shape[1], -1)
        terms = []
        for layer, head, count in zip(self.layers, self.heads, self.hidden_map_counts, strict=True):
            feature_maps = self.activation(layer(previous, x0))
            terms.append(head @ feature_maps)
            previous = feature_maps[:count]
        if self.fused_output is not None:
            terms.append(self.fused_output(previous, x0))
        return sum_tensors(terms).reshape(-1, fields.shape[2]).sum(1)
