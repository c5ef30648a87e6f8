"""Fitting of one numeric feature's transform to values of any scale, with possibly heavy tails."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.schema import FLOAT32_MAX

_MAX_Z_SCORE = 6.0
_TAIL_FRACTION = 0.001

Float64Array = NDArray[np.float64]


def fit_scaling(values: Float64Array) -> dict[str, Any]:
    """Return the `Numeric` fields that standardize `values` and clip inputs to their range."""
    if not len(values):
        return {"clip": (0.0, 0.0)}
    clipped_values = _clip_outliers(values)
    log_values = np.sign(clipped_values) * np.log1p(np.abs(clipped_values))
    use_log = _compute_kurtosis(clipped_values) > max(3.0, _compute_kurtosis(log_values))
    transformed = log_values if use_log else clipped_values
    shift, scale = float(transformed.mean()), float(transformed.std()) or 1.0
    bounds = (np.array([transformed.min(), transformed.max()]) - shift) / scale
    clip = tuple(bounds.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).tolist())
    median = float(np.median(values))
    return {"fill": median, "log": use_log, "shift": shift, "scale": scale, "clip": clip}


def fit_bucket_boundaries(values: Float64Array, max_buckets: int | None) -> tuple[float, ...]:
    """Return quantile boundaries that put a value and its float32 rounding in the same bucket."""
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) < 2:
        return ()
    max_buckets = max_buckets or max(4, round(len(values) ** (1 / 3) / 2))
    # Index i denotes a boundary between distinct values i and i + 1.
    indices = np.arange(len(distinct_values) - 1)
    if len(distinct_values) > max_buckets:
        cumulative_counts = counts.cumsum()[:-1]
        target_counts = np.arange(1, max_buckets) * len(values) / max_buckets
        indices = np.interp(target_counts, cumulative_counts, indices).round().astype(np.int64)
    midpoints = (distinct_values[indices] + distinct_values[indices + 1]) / 2
    # Move each midpoint to the threshold at which float32 rounding switches to the next value.
    lower = midpoints.clip(-FLOAT32_MAX / 2, FLOAT32_MAX / 2).astype(np.float32)
    thresholds = (lower.astype(np.float64) + np.nextafter(lower, np.float32(np.inf))) / 2
    rounds_down = thresholds.astype(np.float32) == lower
    thresholds = np.where(rounds_down, np.nextafter(thresholds, np.inf), thresholds)
    return tuple(np.unique(thresholds).tolist())


def _clip_outliers(values: Float64Array) -> Float64Array:
    low, high = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], method="nearest")
    return values.clip(low, high) if low < high else values


def _compute_kurtosis(values: Float64Array) -> float:
    """Return the kurtosis, which is 3 for a normal distribution and greater for heavier tails."""
    std = values.std()
    return float((((values - values.mean()) / std) ** 4).mean()) if std else 0.0
