"""The folded cross network, with its head or stacked MLP.

Every layer is rewritten as `y' = x0 * (hidden(y) @ U + b) + y`, where `y = x - offset` and the
constant offset accumulates the biases that are outside the product. Then:

- The first layer is `x0 * (hidden(x0) @ U + b + 1)`, with no residual addition.
- A last layer followed by a head h is fused with it: `h·y' = hidden(y)·(x0 @ (U h)ᵀ) + x0·(b h) + y·h`.
  The input of its large matmul is then x0, so context sharing applies to it too.
- Vector layers keep y a scalar multiple of x0, so together they are one matmul with a column per
  layer, and a scalar recurrence.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ctrserve.export.folding.affine import (
    Affine,
    make_constant,
    mark_as_head,
    sum_tensors,
    to_float64,
)
from ctrserve.export.folding.inputs import X0, InputAffine, InputLayer
from ctrserve.export.folding.mlp import AffineFactory, fold_mlp
from ctrserve.models.layers.cross import Cross, LowRankCross, MatrixCross, MixCross, VectorCross
from ctrserve.models.layers.mlp import Mlp


class _GatedExperts(nn.Module):
    """The concatenated, gated hidden values of a mixture's experts: [rows, experts * rank].

    Sigmoid gates do not sum to 1, so they are appended as additional columns that multiply the bias.
    """

    def __init__(self, layer: MixCross, build_affine: AffineFactory) -> None:
        super().__init__()
        self.expert_count, self.rank, _ = layer.Vt.shape
        self.gate_type, self.activation = layer.gate, layer.g
        self.down_projection = _build_projection(build_affine, to_float64(layer.Vt).flatten(0, 1).T)
        self.inner_projection = self.gate_projection = None
        if layer.C is not None:
            self.inner_projection = Affine(torch.block_diag(*to_float64(layer.C)).T)
        if layer.w is not None:
            self.gate_projection = _build_projection(build_affine, to_float64(layer.w).T)

    def forward(self, y: Tensor | X0) -> Tensor:
        hidden: Tensor = self.activation(self.down_projection(y))
        if self.inner_projection is not None:
            hidden = self.activation(self.inner_projection(hidden))
        if self.gate_projection is None:
            return hidden
        gate_logits = self.gate_projection(y)
        gates = gate_logits.softmax(1) if self.gate_type == "softmax" else gate_logits.sigmoid()
        gated = hidden.reshape(-1, self.expert_count, self.rank) * gates.unsqueeze(2)
        hidden = gated.reshape(-1, self.expert_count * self.rank)
        return hidden if self.gate_type == "softmax" else torch.cat([hidden, gates], 1)


class _LayerFactors(NamedTuple):
    """`hidden` is None if it is the identity. U and b are in the trained column order."""

    hidden: nn.Module | None
    U: Tensor
    b: Tensor


def _build_projection(build_affine: AffineFactory, weight: Tensor) -> nn.Module:
    return build_affine(weight, weight.new_zeros(weight.shape[1]))


def _factorize_layer(layer: nn.Module, build_affine: AffineFactory) -> _LayerFactors:
    if isinstance(layer, MixCross):
        expert_count = len(layer.U)
        u, b = to_float64(layer.U).transpose(1, 2).flatten(0, 1), to_float64(layer.b)
        if layer.gate == "sigmoid":
            u, b = torch.cat([u, b.expand(expert_count, -1)]), torch.zeros_like(b)
        experts = _GatedExperts(layer, build_affine)
        return _LayerFactors(experts, u / expert_count if layer.w is None else u, b)
    b = to_float64(cast(Cross, layer).b) * cast(Cross, layer).bias_inside
    if isinstance(layer, LowRankCross):
        down_projection = _build_projection(build_affine, to_float64(layer.Vt).T)
        return _LayerFactors(down_projection, to_float64(layer.U).T, b)
    return _LayerFactors(None, to_float64(cast(MatrixCross, layer).W).T, b)


def _get_outside_bias(layer: nn.Module) -> Tensor | float:
    return to_float64(layer.b) if isinstance(layer, Cross) and not layer.bias_inside else 0.0


def _make_affine_factory(
    input_layer: InputLayer, offset: Tensor, *, input_is_x0: bool
) -> AffineFactory:
    """Return a factory that turns trained weights for x into a layer whose input is y.

    The columns of y are in `input_layer.column_order`.
    """

    def build_affine(weight: Tensor, bias: Tensor) -> nn.Module:
        weight, bias = weight[input_layer.column_order], bias + offset @ weight
        return InputAffine(input_layer, weight, bias) if input_is_x0 else Affine(weight, bias)

    return build_affine


class _FusedOutput(nn.Module):
    """`h·x'` of the last layer, computed from x0 and the layer's input y."""

    def __init__(
        self,
        layer: nn.Module,
        head: Tensor,
        input_layer: InputLayer,
        offset: Tensor,
        *,
        input_is_x0: bool,
    ) -> None:
        super().__init__()
        order, self.input_is_x0 = input_layer.column_order, input_is_x0
        build_affine = _make_affine_factory(input_layer, offset, input_is_x0=input_is_x0)
        self.hidden, u, b = _factorize_layer(layer, build_affine)
        constant_term = (head * _get_outside_bias(layer)).sum()[None]
        self.residual_term = None
        if self.hidden is None:  # hidden(y) is y, so y·h is merged into the matmul's bias
            b, constant_term = b + offset @ u, constant_term + offset @ head
            self.coefficients = InputAffine(input_layer, (u * head).T[order][:, order], head[order])
        else:
            self.coefficients = InputAffine(input_layer, (u * head).T[order])
            if input_is_x0:  # y·h is merged into x0·(b h)
                b = b + 1
            else:
                residual_term = _build_projection(build_affine, head[:, None])
                self.residual_term = mark_as_head(residual_term)
        bias_weight = (b * head)[order, None]
        self.bias_term = mark_as_head(InputAffine(input_layer, bias_weight, constant_term))

    def forward(self, x0: X0, y: Tensor) -> Tensor:
        layer_input = x0 if self.input_is_x0 else y
        hidden = y if self.hidden is None else self.hidden(layer_input)
        terms = [(hidden * self.coefficients(x0)).sum(1), self.bias_term(x0)]
        if self.residual_term is not None:
            terms.append(self.residual_term(y))
        return sum_tensors(terms)


class MatrixCrossNetwork(nn.Module):
    """Matrix, low-rank or mixture layers, and their head or stacked MLP. The output is [1, rows]."""

    def __init__(
        self, layers: nn.ModuleList, stacked_mlp: Mlp, head: Tensor, input_layer: InputLayer
    ) -> None:
        super().__init__()
        order = input_layer.column_order
        offset = torch.zeros(len(order), dtype=torch.float64)
        unfused_layers = list(layers) if len(stacked_mlp) else list(layers)[:-1]
        self.multipliers = nn.ModuleList()
        for depth, layer in enumerate(unfused_layers):
            build_affine = _make_affine_factory(input_layer, offset, input_is_x0=depth == 0)
            hidden, u, b = _factorize_layer(layer, build_affine)
            u, b = u[:, order], b[order] + (depth == 0)
            self.multipliers.append(
                build_affine(u, b) if hidden is None else nn.Sequential(hidden, Affine(u, b))
            )
            offset = offset + _get_outside_bias(layer)
        self.output: nn.Module
        if len(stacked_mlp):
            build_affine = _make_affine_factory(input_layer, offset, input_is_x0=False)
            self.output = fold_mlp(stacked_mlp, head, build_affine)
        else:
            self.output = _FusedOutput(
                layers[-1], to_float64(head), input_layer, offset, input_is_x0=not unfused_layers
            )

    def forward(self, x0: X0) -> Tensor:
        y = x0.expanded
        for depth, multiplier in enumerate(self.multipliers):
            y = x0.expanded * multiplier(y) + y if depth else x0.expanded * multiplier(x0)
        logit: Tensor = (
            self.output(x0, y) if isinstance(self.output, _FusedOutput) else self.output(y)
        )
        return logit


class _ScaledAffine(nn.Module):
    """`(scale x0) @ weight + bias`, with the scale applied after the matmul."""

    def __init__(self, input_layer: InputLayer, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.projection = InputAffine(input_layer, weight[input_layer.column_order])
        self.bias = make_constant(bias)

    def forward(self, inputs: tuple[X0, Tensor]) -> Tensor:
        x0, scale = inputs
        scale = scale.reshape(1, -1) if self.projection.per_row.is_head else scale
        result: Tensor = self.projection(x0) * scale + self.bias
        return result


class VectorCrossNetwork(nn.Module):
    """`x = scale x0 + offset`, where each layer computes `scale' = scale (1 + x0·w) + offset·w`."""

    def __init__(
        self, layers: nn.ModuleList, stacked_mlp: Mlp, head: Tensor, input_layer: InputLayer
    ) -> None:
        super().__init__()
        vector_layers = cast(list[VectorCross], list(layers))
        w = torch.stack([to_float64(layer.w) for layer in vector_layers])
        b = torch.stack([to_float64(layer.b) for layer in vector_layers])
        self.factors = InputAffine(input_layer, w.T[input_layer.column_order], w.new_ones(len(w)))
        self.offset_terms: list[float] = ((b.cumsum(0) - b) * w).sum(1).tolist()
        offset = b.sum(0)

        def build_scaled_affine(weight: Tensor, bias: Tensor) -> _ScaledAffine:
            return _ScaledAffine(input_layer, weight, bias + offset @ weight)

        self.output = fold_mlp(stacked_mlp, head, build_scaled_affine)

    def forward(self, x0: X0) -> Tensor:
        scale, *factors = self.factors(x0).split(1, dim=1)
        for factor, offset_term in zip(factors, self.offset_terms[1:], strict=True):
            scale = scale * factor + offset_term
        logit: Tensor = self.output((x0, scale))
        return logit
