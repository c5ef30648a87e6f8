"""Structured MLP pruning: select a subset of the neurons, and refit the next layer to it."""

from typing import cast

import torch
from torch import Tensor, nn

from ctrserve.export.compression.regression import compute_ridge_covariance, fit_ridge_regression
from ctrserve.models.layers.mlp import Dense, Mlp


def prune_mlp(teacher: Mlp, head: Tensor, inputs: Tensor, student: Mlp) -> tuple[Tensor, Tensor]:
    """Initialize `student` from `teacher` and its `head`, using the sample rows `inputs`.

    Return the student's head and an offset for the network's bias.
    """
    activations = [inputs]
    for layer in teacher:
        activations.append(layer(activations[-1]))
    layers = list(zip(cast(list[Dense], teacher), cast(list[Dense], student), strict=True))

    # Last layer first: select the neurons that best reconstruct the next layer's selected neurons.
    selections: list[Tensor] = []
    next_weight = head[None]
    for index, (teacher_layer, student_layer) in reversed(list(enumerate(layers))):
        outputs = activations[index + 1]
        neurons = _select_neurons(outputs, next_weight, student_layer.linear.out_features)
        selections.insert(0, neurons)
        # A pre-activation's importance is its activation's gain times its outgoing weight norm.
        pre_activations = teacher_layer.linear(activations[index])[:, neurons]
        gains = outputs[:, neurons].std(0) / (pre_activations.std(0) + 1e-12)
        outgoing_weight, _ = fit_ridge_regression(outputs[:, neurons], outputs @ next_weight.T)
        importances = gains * outgoing_weight.norm(dim=0)
        next_weight = teacher_layer.linear.weight[neurons] * importances[:, None]

    # First layer first: refit each layer to the actual outputs of the pruned layer before it.
    hidden = inputs
    for index, (teacher_layer, student_layer) in enumerate(layers):
        weights = {
            name: tensor[selections[index]] if tensor.dim() else tensor
            for name, tensor in teacher_layer.state_dict().items()
        }
        if index:
            targets = nn.functional.linear(
                activations[index], weights["linear.weight"], weights["linear.bias"]
            )
            weights["linear.weight"], weights["linear.bias"] = fit_ridge_regression(hidden, targets)
        student_layer.load_state_dict(weights)
        hidden = student_layer(hidden)
    weight, bias = fit_ridge_regression(hidden, activations[-1] @ head[:, None])
    return weight[0], bias[0]


def _select_neurons(outputs: Tensor, next_weight: Tensor, neuron_count: int) -> Tensor:
    """Greedily select the `neuron_count` neurons that best reconstruct `outputs @ next_weight.T`."""
    # Both are conditioned on the selected neurons after each step.
    covariance = compute_ridge_covariance(outputs)
    target_covariance = covariance @ next_weight.double().T
    selected: list[int] = []
    for _ in range(neuron_count):
        explained_variances = target_covariance.square().sum(1) / covariance.diagonal().clamp(
            min=1e-30
        )
        explained_variances[selected] = -1
        best = int(explained_variances.argmax())
        coefficients = covariance[:, best] / covariance[best, best]
        target_covariance -= torch.outer(coefficients, target_covariance[best])
        covariance -= torch.outer(coefficients, covariance[best])
        selected.append(best)
    return torch.tensor(sorted(selected))
