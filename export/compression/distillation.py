"""Knowledge distillation: fine-tuning a student network on the teacher's scores, without labels."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ctrserve.common.errors import UserError
from ctrserve.export.flops import count_flops_per_row
from ctrserve.export.folding.network import FoldedNetwork
from ctrserve.features.layout import Tensors
from ctrserve.models.network import Network
from ctrserve.models.run import compute_torch_logits
from ctrserve.models.training.loop import TrainingBatch, TrainingLoop

_BATCH_ROWS = 512
_LEARNING_RATES = (2e-3, 5e-4)  # one epoch at each rate
# Forward FLOPs per epoch. An expensive student gets fewer rows, but it was also pruned less.
_EPOCH_FLOP_BUDGET = 4e10
_MIN_EPOCH_ROWS = 20_000
_EVALUATION_ROWS = 4096


def compute_folded_logits(network: Network, tensors: Tensors) -> NDArray[np.float32]:
    """Compute the logits with the folded network, which is many times faster for a CIN."""
    return compute_torch_logits(FoldedNetwork(network).eval(), tensors)


class Distiller:
    """Trains students on the teacher's scores as soft targets.

    The bias of a teacher trained with `negative_keep_rate` includes a downsampling correction. The
    targets exclude it, to match the distribution that the teacher was trained on, and it is added
    back to the student's bias after training.
    """

    def __init__(self, teacher: Network, tensors: Tensors, negative_keep_rate: float) -> None:
        self._logit_correction = math.log(negative_keep_rate)
        logits = torch.from_numpy(compute_folded_logits(teacher, tensors)) - self._logit_correction
        columns = *map(torch.from_numpy, tensors), logits.sigmoid()
        self.examples = TrainingBatch(*(column[logits.isfinite()] for column in columns))

    def train_student(self, student: Network, progress_label: str) -> None:
        """Fine-tune `student`, and restore its initial weights if the loss does not decrease."""
        budget_rows = max(
            _EPOCH_FLOP_BUDGET / count_flops_per_row(student, student.layout), _MIN_EPOCH_ROWS
        )
        row_count = int(min(budget_rows, len(self.examples.targets)))

        def generate_batches() -> Iterator[TrainingBatch]:
            order = torch.randperm(len(self.examples.targets))[:row_count]
            for indices in order.split(_BATCH_ROWS):
                yield TrainingBatch(*(column[indices] for column in self.examples))

        student.bias.data -= self._logit_correction
        initial_weights = {
            name: parameter.detach().clone()
            for name, parameter in student.named_parameters()
            if parameter.requires_grad
        }
        initial_loss = self._compute_loss(student)
        try:
            TrainingLoop(student, generate_batches, row_count, eval_mode=True).run_schedule(
                _LEARNING_RATES, progress_label
            )
            improved = self._compute_loss(student) < initial_loss
        except UserError:  # training diverged
            improved = False
        if not improved:
            student.load_state_dict(initial_weights, strict=False)
        student.bias.data += self._logit_correction

    def _compute_loss(self, student: Network) -> float:
        ids, numbers, targets = (column[-_EVALUATION_ROWS:] for column in self.examples)
        logits = torch.from_numpy(
            compute_torch_logits(student, Tensors(ids.numpy(), numbers.numpy()))
        )
        return float(functional.binary_cross_entropy_with_logits(logits.double(), targets.double()))
