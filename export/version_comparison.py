"""Statistical comparison of a new version's scores with the live version's, on the same rows.

`benchmarks.quality_gate` measures how far ordinary retraining stays from the thresholds.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctrserve.data.metrics import compute_auc_contributions, compute_metrics
from ctrserve.features.base_scorer import Scores

# A model's lift is its AUC minus 0.5. These are fractions of the live version's lift.
_MAX_LIFT_LOSS, _MAX_ESTIMATED_LIFT_LOSS = 0.5, 0.75
_MIN_AUC_DROP = 0.01  # for a live version with almost no lift
_MAX_LOGLOSS_INCREASE = 0.15  # relative
_MAX_CALIBRATION_RATIO, _MAX_MEAN_RATIO = 1.5, 2.0  # of odds
_MAX_SPREAD_RATIO = 6.0
_Z_SCORE = 3.0  # a smaller difference, in standard errors, is attributed to sampling noise
_MIN_CLASS_ROWS = 5  # with fewer, a standard error cannot be estimated
_MIN_LOGIT_DEVIATION = 0.5  # assumed between two good versions, since a few rows may show less
_MIN_SCORE = 1e-15


class Check(msgspec.Struct):
    """How much worse the new version is by one measure."""

    name: str
    value: float
    limit: float
    noise: float = 0.0  # the largest value that sampling noise explains

    @property
    def has_failed(self) -> bool:
        return self.value > self.limit and abs(self.value) >= self.noise

    @property
    def is_conclusive(self) -> bool:
        return self.has_failed or self.value + self.noise <= self.limit


class Figures(msgspec.Struct):
    """Measures of both versions, each as a pair: the live version's value, then the new one's."""

    row_count: int
    is_labelled: bool
    pairs: dict[str, tuple[float, float]]


class Comparison(msgspec.Struct):
    figures: list[Figures] = []
    checks: list[Check] = []


class ScorePair(NamedTuple):
    live: Scores
    new: Scores


def compare_versions(
    scores: ScorePair,
    labels: NDArray[np.bool_] | None,
    *,
    max_auc_drop: float | None = None,
    max_mean_shift: float | None = None,
) -> Comparison:
    """Compare `scores`, of which the first `len(labels)` are labelled.

    Where the labels are absent or too few to decide, the versions must agree with each other.
    `max_auc_drop` and `max_mean_shift` replace default limits, and allow for no noise.
    """
    scores = ScorePair(*(array.clip(_MIN_SCORE, 1 - _MIN_SCORE) for array in scores))
    comparison = Comparison()
    # Keyed by subject, so that a check on labels can override the one on agreement.
    labelled_checks: dict[str, list[Check]] = {}
    if labels is not None and min(labels.sum(), (~labels).sum()) >= _MIN_CLASS_ROWS:
        labelled_scores = ScorePair(*(array[: len(labels)] for array in scores))
        figures, labelled_checks = _compare_on_labels(labelled_scores, labels, max_auc_drop)
        comparison.figures.append(figures)
        comparison.checks += [check for checks in labelled_checks.values() for check in checks]
    decided = {name for name, checks in labelled_checks.items() if checks[0].is_conclusive}
    if not decided >= {"ranking", "calibration"}:
        figures, agreement_checks = _compare_agreement(scores, max_auc_drop)
        comparison.figures.append(figures)
        for name, checks in agreement_checks.items():
            comparison.checks += [] if name in decided else checks
    if max_mean_shift is not None:
        mean_shift = abs(float(scores.new.mean() / scores.live.mean()) - 1)
        comparison.checks.append(Check("mean score shift", mean_shift, max_mean_shift))
    return comparison


def _compare_on_labels(
    scores: ScorePair, labels: NDArray[np.bool_], max_auc_drop: float | None
) -> tuple[Figures, dict[str, list[Check]]]:
    live, new = (compute_metrics(labels, array) for array in scores)
    # DeLong's paired standard error.
    contributions = zip(*(compute_auc_contributions(labels, a) for a in scores), strict=True)
    auc_noise = math.hypot(*(_estimate_noise(first - second) for first, second in contributions))
    auc_limit = max(_MAX_LIFT_LOSS * (live.auc - 0.5), _MIN_AUC_DROP)
    auc_bounds = (auc_limit, auc_noise) if max_auc_drop is None else (max_auc_drop, 0.0)

    live_losses, new_losses = (-np.log(np.where(labels, array, 1 - array)) for array in scores)
    loss_increases = (new_losses - live_losses) / live.logloss
    loss_check = Check(
        "relative log loss increase",
        float(loss_increases.mean()),
        _MAX_LOGLOSS_INCREASE,
        _estimate_noise(loss_increases),
    )

    live_error, new_error = (_compute_log_odds_gap(array, labels) for array in scores)
    calibration_check = Check(
        "calibration error increase (log odds)",
        new_error - live_error,
        math.log(_MAX_CALIBRATION_RATIO),
        _Z_SCORE * math.sqrt(1 / labels.sum() + 1 / (~labels).sum()),
    )
    pairs = {
        "AUC": (live.auc, new.auc),
        "log loss": (live.logloss, new.logloss),
        "calibration": (live.calibration, new.calibration),
    }
    return Figures(len(labels), True, pairs), {
        "ranking": [Check("AUC drop", live.auc - new.auc, *auc_bounds)],
        "calibration": [calibration_check, loss_check],
    }


def _compare_agreement(
    scores: ScorePair, max_auc_drop: float | None
) -> tuple[Figures, dict[str, list[Check]]]:
    """Compare without labels, estimating each AUC with the live scores as soft labels."""
    row_count = len(scores.live)
    live_auc, new_auc = (compute_metrics(scores.live, array).auc for array in scores)
    live_logits, new_logits = (_compute_logits(array) for array in scores)
    live_lift = live_auc - 0.5
    # The retained fraction of the lift resembles a correlation, whose error is at most this.
    auc_noise = live_lift * _Z_SCORE / math.sqrt(row_count)
    auc_limit = max(_MAX_ESTIMATED_LIFT_LOSS * live_lift, _MIN_AUC_DROP)
    auc_bounds = (auc_limit, auc_noise) if max_auc_drop is None else (max_auc_drop, 0.0)
    ranking_checks = [Check("estimated AUC drop", live_auc - new_auc, *auc_bounds)]
    live_spread, new_spread = float(live_logits.std()), float(new_logits.std())
    if live_lift > _MIN_AUC_DROP:
        spread_gap = abs(math.log(max(new_spread, _MIN_SCORE) / live_spread))
        spread_limit = math.log(_MAX_SPREAD_RATIO)
        spread_noise = _Z_SCORE / math.sqrt(row_count - 1)
        ranking_checks.append(
            Check("logit spread change (log ratio)", spread_gap, spread_limit, spread_noise)
        )
    logit_deviation = max(float((new_logits - live_logits).std()), _MIN_LOGIT_DEVIATION)
    mean_check = Check(
        "mean score change (log odds)",
        _compute_log_odds_gap(*scores),
        math.log(_MAX_MEAN_RATIO),
        _Z_SCORE * logit_deviation / math.sqrt(row_count),
    )
    pairs = {
        "estimated AUC": (live_auc, new_auc),
        "mean score": (float(scores.live.mean()), float(scores.new.mean())),
        "logit spread": (live_spread, new_spread),
    }
    return Figures(row_count, False, pairs), {
        "ranking": ranking_checks,
        "calibration": [mean_check],
    }


def _compute_logits(scores: Scores) -> Scores:
    return np.log(scores) - np.log1p(-scores)


def _compute_log_odds_gap(first: Scores, second: Scores | NDArray[np.bool_]) -> float:
    """Return the absolute difference between the log odds of the two means."""
    return float(np.ptp(_compute_logits(np.array([first.mean(), second.mean()]))))


def _estimate_noise(values: NDArray[np.float64]) -> float:
    """Return `_Z_SCORE` standard errors of the mean of `values`."""
    return _Z_SCORE * float(values.std(ddof=1)) / math.sqrt(len(values))
