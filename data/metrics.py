"""Quality metrics of click predictions: AUC, log loss and calibration.

A label is 0 or 1, or a soft label: a click probability y. A row with a soft label counts as a
positive of weight y and a negative of weight 1 - y.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrserve.common.errors import UserError

_MIN_LIKELIHOOD = 1e-15  # keeps the log loss finite for a wrong score of 0 or 1


class QualityMetrics(NamedTuple):
    rows: int
    auc: float
    logloss: float
    calibration: float  # the mean score divided by the click rate


class _ClassScores:
    """The scores of the positives or the negatives, in ascending order, with optional weights."""

    def __init__(self, scores: NDArray[Any], weights: NDArray[np.float64] | None = None) -> None:
        self.scores, self._weights = scores, weights
        self.total_weight = len(scores) if weights is None else float(weights.sum())

    def sum_weighted(self, values: NDArray[Any]) -> float:
        """Return the weighted sum of `values`, which has one entry for each score."""
        return float(values.sum() if self._weights is None else values @ self._weights)

    def compute_ranks(self, queries: NDArray[Any]) -> NDArray[np.floating]:
        """Return the weight of the scores below each of `queries`, plus half that of its ties."""
        if queries is self.scores:  # soft labels: a linear scan finds the ties without searching
            is_boundary = np.concatenate([[True], queries[1:] != queries[:-1], [True]])
            boundaries = np.flatnonzero(is_boundary)
            below = self._sum_weights_before(boundaries)
            return ((below[:-1] + below[1:]) / 2).repeat(np.diff(boundaries))
        below = self._sum_weights_before(self.scores.searchsorted(queries, "left"))
        at_or_below = self._sum_weights_before(self.scores.searchsorted(queries, "right"))
        return (below + at_or_below) / 2

    def _sum_weights_before(
        self, indices: NDArray[np.intp]
    ) -> NDArray[np.intp] | NDArray[np.float64]:
        if self._weights is None:
            return indices
        return np.cumulative_sum(self._weights, include_initial=True)[indices]


def compute_metrics(labels: ArrayLike, scores: ArrayLike) -> QualityMetrics:
    """Evaluate `scores`, which are click probabilities, against `labels`."""
    scores = np.asarray(scores, np.float64)
    positives, negatives = _split_by_class(labels, scores)
    log_likelihood = positives.sum_weighted(_compute_clipped_log(positives.scores))
    log_likelihood += negatives.sum_weighted(_compute_clipped_log(1 - negatives.scores))
    return QualityMetrics(
        rows=len(scores),
        auc=_compute_class_auc(positives, negatives),
        logloss=-log_likelihood / len(scores),
        calibration=float(scores.sum()) / positives.total_weight,
    )


def compute_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the probability that a positive outscores a negative. A tie counts as 0.5."""
    return _compute_class_auc(*_split_by_class(labels, np.asarray(scores)))


def compute_auc_contributions(
    labels: NDArray[np.bool_], scores: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return DeLong's placement values of the positives and of the negatives, in row order.

    A row's value is the fraction of its pairs with the other class that `scores` orders correctly.
    The mean of either array is the AUC.
    """
    positives, negatives = _split_by_class(labels, scores)

    def compute_row_ranks(
        mask: NDArray[np.bool_], queries: _ClassScores, reference: _ClassScores
    ) -> NDArray[np.float64]:
        ranks = np.empty(len(queries.scores))
        ranks[scores.compress(mask).argsort()] = reference.compute_ranks(queries.scores)
        return ranks / reference.total_weight

    positive_ranks = compute_row_ranks(labels, positives, negatives)
    negative_ranks = compute_row_ranks(~labels, negatives, positives)
    return positive_ranks, 1 - negative_ranks


def require_both_classes(click_count: float, row_count: int, source: object) -> None:
    if row_count == 0:
        raise UserError(f"{source} has no rows")
    if click_count in (0, row_count):
        raise UserError(
            f"{source} has one class of label: {'every' if click_count else 'no'} row is a click;"
            " both positive and negative rows are required"
        )


def _split_by_class(labels: ArrayLike, scores: NDArray[Any]) -> tuple[_ClassScores, _ClassScores]:
    """Return the positives and the negatives. Raise UserError if either class is empty."""
    labels = np.asarray(labels)
    is_positive = labels.astype(np.bool_, copy=False)
    if np.array_equal(labels, is_positive):  # no weights: sort is several times faster than argsort
        positives = _ClassScores(scores.compress(is_positive))
        negatives = _ClassScores(scores.compress(~is_positive))
        positives.scores.sort()
        negatives.scores.sort()
    else:
        order = scores.argsort()
        scores, weights = scores[order], labels[order].astype(np.float64, copy=False)
        positives, negatives = _ClassScores(scores, weights), _ClassScores(scores, 1 - weights)
    require_both_classes(positives.total_weight, len(labels), "the data")
    return positives, negatives


def _compute_class_auc(positives: _ClassScores, negatives: _ClassScores) -> float:
    rank_sum = positives.sum_weighted(negatives.compute_ranks(positives.scores))
    return rank_sum / (positives.total_weight * negatives.total_weight)


def _compute_clipped_log(likelihoods: NDArray[Any]) -> NDArray[np.float64]:
    clipped = likelihoods.clip(min=_MIN_LIKELIHOOD)
    np.log(clipped, out=clipped)
    return clipped
