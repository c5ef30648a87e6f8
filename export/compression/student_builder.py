"""Initialization of a smaller student network from the teacher's weights."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from ctrserve.export.compression.cin_fm_pruning import CinPruner, compute_principal_axes
from ctrserve.export.compression.low_rank import CrossFactorizer
from ctrserve.export.compression.mlp_pruning import prune_mlp
from ctrserve.models.architecture import Architecture
from ctrserve.models.layers.mlp import Dense
from ctrserve.models.network import Network

_CIN_ROWS = 2048
_FM_PARAMETER_NAMES = ("embedding.table", "embedding.number_vectors", "scalar_vectors")


class StudentBuilder:
    """Builds students from `teacher`, estimating importance on the rows `ids` and `numbers`."""

    @torch.no_grad()
    def __init__(self, teacher: Network, ids: Tensor, numbers: Tensor) -> None:
        self._teacher = teacher
        x0, self._fields = teacher.embed_inputs(ids, numbers)
        self._states = teacher.compute_cross_states(x0)

    @torch.no_grad()
    def build_student(self, architecture: Architecture) -> Network:
        """Build a network of `architecture` that approximates the teacher.

        Embedding tables of unchanged shape are shared with the teacher and frozen, so that ids absent
        from the distillation rows stay consistent with the others.
        """
        teacher, teacher_architecture = self._teacher, self._teacher.architecture
        student = Network(teacher.layout, architecture).eval()
        weights = teacher.state_dict()
        if architecture.embedding_dim != teacher_architecture.embedding_dim:
            axes = compute_principal_axes(self._fields, architecture.embedding_dim)
            student.load_state_dict(
                weights | {name: weights[name] @ axes for name in _FM_PARAMETER_NAMES}
            )
            return student
        for name, tensor in student.state_dict().items():
            if name.endswith(".table"):
                embedding = student.get_submodule(name.removesuffix(".table"))
                embedding.table = nn.Parameter(weights[name], requires_grad=False)
            elif name in weights and tensor.shape == weights[name].shape:
                tensor.copy_(weights[name])

        for name, head, state_index in (("mlp", "mlp_head", 0), ("stacked", "cross_head", -1)):
            teacher_mlp, student_mlp = getattr(teacher, name), getattr(student, name)
            if teacher_mlp and _get_widths(teacher_mlp) != _get_widths(student_mlp):
                inputs = self._states[state_index]
                _set_head(
                    student, head, *prune_mlp(teacher_mlp, weights[head], inputs, student_mlp)
                )
        if student.cin is not None and architecture.cin != teacher_architecture.cin:
            _set_head(student, "cin_head", *self._cin_pruner.initialize_student(student.cin))
        if _get_cross_config(architecture) != _get_cross_config(teacher_architecture):
            self._cross_factorizer.initialize_student(student)
            if student.stacked:
                next_layer = cast(Dense, student.stacked[0]).linear
                next_layer.bias.data += next_layer.weight @ self._cross_factorizer.offset
            else:
                student.bias.data += self._cross_factorizer.offset @ weights["cross_head"]
        return student

    @cached_property
    def _cross_factorizer(self) -> CrossFactorizer:
        return CrossFactorizer(self._teacher, self._states)

    @cached_property
    def _cin_pruner(self) -> CinPruner:
        cin, head = self._teacher.cin, self._teacher.cin_head
        assert cin is not None and head is not None  # noqa: PT018
        return CinPruner(cin, head, self._fields[:_CIN_ROWS])


def _set_head(student: Network, name: str, head: Tensor, bias_offset: Tensor) -> None:
    student.get_parameter(name).copy_(head)
    student.bias.data += bias_offset


def _get_widths(mlp: list[Dense]) -> list[int]:
    return [dense.linear.out_features for dense in mlp]


def _get_cross_config(architecture: Architecture) -> tuple[object, ...]:
    return architecture.kind, architecture.rank, architecture.cross_layers, architecture.cross_bias
