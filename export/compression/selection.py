"""Candidate selection by AUC loss, on a selection split and a holdout split of the validation rows."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import UserError
from ctrserve.data.metrics import compute_auc_contributions
from ctrserve.export.compression.sampling import LabeledRows

MARGIN_STANDARD_ERRORS = 2
_MIN_ROWS_PER_CLASS = 20


class AucLoss(msgspec.Struct):
    auc: float
    auc_drop: float
    error: float  # the standard error of auc_drop

    @property
    def drop_upper_bound(self) -> float:
        return self.auc_drop + MARGIN_STANDARD_ERRORS * self.error


def split_stratified(rows: LabeledRows, source: object) -> tuple[LabeledRows, LabeledRows]:
    """Split the shuffled `rows` into two halves with equal click rates."""
    click_count = int(rows.labels.sum())
    if min(click_count, len(rows.labels) - click_count) < _MIN_ROWS_PER_CLASS:
        raise UserError(
            f"{source} has {click_count} clicks in {len(rows.labels)} validation rows; shrink"
            f" requires at least {_MIN_ROWS_PER_CLASS} rows of each class, and thousands to detect a"
            " small AUC drop"
        )
    order = rows.labels.argsort(kind="stable")
    return rows.select_rows(order[::2]), rows.select_rows(order[1::2])


def compute_auc_loss(
    labels: NDArray[np.bool_], teacher: NDArray[np.float32], student: NDArray[np.float32]
) -> AucLoss:
    """Compare the logits of `student` with those of `teacher`, with DeLong's standard error."""
    teacher_contributions = compute_auc_contributions(labels, teacher)
    student_contributions = compute_auc_contributions(labels, student)
    drops = list(map(np.subtract, teacher_contributions, student_contributions, strict=True))
    variance = sum(class_drops.var(ddof=1) / len(class_drops) for class_drops in drops)
    return AucLoss(
        auc=float(student_contributions[0].mean()),
        auc_drop=float(drops[0].mean()),
        error=float(np.sqrt(variance)),
    )


def select_candidate(losses: Sequence[AucLoss], max_auc_drop: float) -> int | None:
    """Return the index of the first loss whose upper bound is within `max_auc_drop`.

    `losses` are in ascending order of latency. If no upper bound qualifies, select the lowest one
    whose `auc_drop` does, or return None. Without the margin, selection bias would often make the
    selected candidate fail the holdout check.
    """
    eligible = [index for index, loss in enumerate(losses) if loss.auc_drop <= max_auc_drop]
    return min(
        eligible, key=lambda index: max(losses[index].drop_upper_bound, max_auc_drop), default=None
    )
