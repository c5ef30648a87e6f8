"""Pruning of the vector-wise interaction layers: CIN feature maps and FM dimensions."""

from typing import cast

import torch
from torch import Tensor, nn

from ctrserve.export.compression.regression import fit_ridge_regression
from ctrserve.models.layers.interactions import Cin

_CIN_BATCH_ROWS = 128  # limits the memory of the outer products
_SALIENCY_ROWS = 512


class CinPruner:
    """Ranks a CIN's feature maps by saliency: the variance of their contribution to the logit."""

    def __init__(self, teacher: Cin, head: Tensor, fields: Tensor) -> None:
        self._teacher, self._fields = teacher, fields
        self._logits = self._compute_outputs(teacher) @ head[:, None]
        feature_maps: list[Tensor] = []
        contributions = []
        hook = teacher.g.register_forward_hook(lambda _g, _inputs, maps: feature_maps.append(maps))
        with hook, torch.enable_grad():
            for batch in fields[:_SALIENCY_ROWS].split(_CIN_BATCH_ROWS):
                feature_maps.clear()
                gradients = torch.autograd.grad((teacher(batch) @ head).sum(), feature_maps)
                contributions.append(
                    [
                        (maps.detach() * gradient).sum(1)
                        for maps, gradient in zip(feature_maps, gradients, strict=True)
                    ]
                )
        self._saliencies = [
            torch.cat(batches).var(0, correction=0) for batches in zip(*contributions, strict=True)
        ]

    def initialize_student(self, student: Cin) -> tuple[Tensor, Tensor]:
        """Copy the most salient maps to `student`. Return its head and an offset for the bias."""
        field_count = self._fields.shape[1]
        input_indices = torch.arange(field_count)
        for index, student_layer in enumerate(cast(list[nn.Linear], student.layers)):
            teacher_layer = cast(nn.Linear, self._teacher.layers[index])
            group_count = 2 if student.split_half and index < len(student.layers) - 1 else 1
            group_size = student_layer.out_features // group_count
            groups = [
                group[self._saliencies[index][group].topk(group_size).indices]
                for group in torch.arange(teacher_layer.out_features).chunk(group_count)
            ]
            selected = torch.cat(groups)
            weight = teacher_layer.weight[selected].view(len(selected), -1, field_count)
            student_layer.weight.copy_(weight[:, input_indices].flatten(1))
            student_layer.bias.copy_(teacher_layer.bias[selected])
            input_indices = groups[0]
        weight, bias = fit_ridge_regression(self._compute_outputs(student), self._logits)
        return weight[0], bias[0]

    def _compute_outputs(self, cin: Cin) -> Tensor:
        return torch.cat([cin(batch) for batch in self._fields.split(_CIN_BATCH_ROWS)])


def compute_principal_axes(fields: Tensor, axis_count: int) -> Tensor:
    """Return a basis, [dim, axis_count], of the subspace that best preserves the dot products."""
    vectors = fields.flatten(0, 1).double()
    eigenvectors: Tensor = torch.linalg.eigh(vectors.T @ vectors).eigenvectors
    return eigenvectors[:, -axis_count:].float()
