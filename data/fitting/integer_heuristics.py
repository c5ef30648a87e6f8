"""Heuristics that classify an integer column as numeric (ordered), categorical or a time."""

import re

import numpy as np
from numpy.typing import NDArray

_QUANTITY_NAME_PATTERN = re.compile(
    r"(^|[^a-z])(age|amount|cnt|count|counts|days|duration|length|ms|num|price|seconds|total)"
    r"([^a-z]|$)"
)
_TIME_NAME_PATTERN = re.compile(
    r"time|stamp|epoch|(^|[^a-z])(ts|at|dt|date|created|updated)([^a-z]|$)"
)
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 0.9e9, 2.5e9  # the years 1998 to 2049
_MAX_LOW_CARDINALITY = 32
_QUANTILE_BIN_COUNT = 12
_MIN_SIGNIFICANT_Z_SCORE = 4.0


def is_epoch_time_column(name: str, distinct_values: NDArray[np.float64], row_count: int) -> bool:
    """Return True for times since 1970 in seconds, or in milli-, micro- or nanoseconds.

    Ids have the same magnitudes, so the name must suggest a time or the values must rarely repeat.
    """
    times = distinct_values[distinct_values > 0]  # 0 and -1 often stand for a missing time
    return (
        len(times) > max(_MAX_LOW_CARDINALITY, len(distinct_values) - 3)
        and (bool(_TIME_NAME_PATTERN.search(name)) or len(times) > row_count / 2)
        and any(
            times.min() / scale > _MIN_EPOCH_SECONDS and times.max() / scale < _MAX_EPOCH_SECONDS
            for scale in (1, 1e3, 1e6, 1e9)
        )
    )


def classify_integer_column(
    name: str, values: NDArray[np.int64], labels: NDArray[np.bool_]
) -> tuple[bool, str]:
    """Return whether the column is numeric, and the reason."""
    if _QUANTITY_NAME_PATTERN.search(name):
        return True, "the name suggests a quantity"
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) <= _MAX_LOW_CARDINALITY:
        return False, f"only {len(counts)} distinct integers"
    if len(counts) > len(values) / 2:
        return True, "integers with few duplicates"
    between_z_score, within_z_score = _compute_z_scores(np.bincount(value_indices, labels), counts)
    if between_z_score > _MIN_SIGNIFICANT_Z_SCORE and between_z_score > within_z_score / 2:
        return True, "the click rate depends on the value range"
    if within_z_score > _MIN_SIGNIFICANT_Z_SCORE:
        return False, "the click rate differs between adjacent values"
    if np.diff(np.log(counts)).var() < np.log(counts).var():  # lag-1 autocorrelation above 0.5
        return True, "adjacent values have similar frequencies"
    return False, "integers with no evidence of an order"


def _compute_z_scores(
    click_counts: NDArray[np.number], row_counts: NDArray[np.int64]
) -> tuple[float, float]:
    """Return z-scores for the click rate's variation between and within quantile bins.

    Both arrays have one element per distinct value, in ascending order of value.
    """
    total_row_count = row_counts.sum()
    click_rate = click_counts.sum() / total_row_count
    if click_rate in (0, 1):
        return 0.0, 0.0
    quantiles = (row_counts.cumsum() - row_counts) * _QUANTILE_BIN_COUNT // total_row_count
    _, bin_indices = np.unique(quantiles, return_inverse=True)
    bin_counts = np.bincount(bin_indices, row_counts)
    bin_rates = np.bincount(bin_indices, click_counts.astype(float)) / bin_counts
    variance = click_rate * (1 - click_rate)
    between_chi2 = (bin_counts * (bin_rates - click_rate) ** 2).sum() / variance
    residuals = click_counts / row_counts - bin_rates[bin_indices]
    within_chi2 = (row_counts * residuals**2).sum() / variance
    between_dof, within_dof = max(len(bin_counts) - 1, 1), len(row_counts) - len(bin_counts)
    # Per-value effects also inflate the variance between bins, most of all for frequent values.
    overdispersion = max(within_chi2 - within_dof, 0) / total_row_count
    inflation = 1 + overdispersion * np.mean(np.bincount(bin_indices, row_counts**2.0) / bin_counts)
    between_z_score = (between_chi2 / inflation - between_dof) / np.sqrt(2 * between_dof)
    within_z_score = (within_chi2 - within_dof) / np.sqrt(2 * within_dof)
    return float(between_z_score), float(within_z_score)
