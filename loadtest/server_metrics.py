"""Server-side timings of a load step, from the deltas of the Prometheus histograms."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ctrserve.common.errors import UserError
from ctrserve.loadtest.target import Address, Target

_SUM_KEY = -1.0  # the pseudo-bound under which a histogram stores its sum
_HISTOGRAM_KEYS = {"ctrserve_request_duration_seconds": "total", "ctrserve_batch_rows": "batch"}
_STAGE_METRIC = "ctrserve_stage_duration_seconds"

Histograms = dict[str, dict[float, float]]  # cumulative counts by upper bound


class HistogramSummary(msgspec.Struct):
    """The mean is exact. The percentiles are interpolated within the histogram's buckets."""

    mean: float
    p50: float
    p99: float


class ServerTimes(msgspec.Struct):
    requests: int
    stage_ms: dict[str, HistogramSummary]
    batch_rows: HistogramSummary


def fetch_histograms(addresses: Sequence[Address], target: Target) -> Histograms | None:
    """Sum a model's histograms over versions and replicas. Return None if a scrape fails."""
    histograms: Histograms = defaultdict(lambda: defaultdict(float))
    try:
        expositions = [
            address.fetch_content(address.path, target.headers).decode() for address in addresses
        ]
        families = [
            family
            for exposition in expositions
            for family in text_string_to_metric_families(exposition)
        ]
    except UserError, ValueError:
        return None
    for family in families:
        if family.name == _STAGE_METRIC or family.name in _HISTOGRAM_KEYS:
            for name, labels, value, *_ in family.samples:
                if labels["model"] == target.model_name and not name.endswith("_count"):
                    key = _HISTOGRAM_KEYS.get(family.name) or labels["stage"]
                    histograms[key][float(labels.get("le", _SUM_KEY))] += value
    return histograms


def compute_server_times(before: Histograms | None, after: Histograms | None) -> ServerTimes | None:
    """Return None if no count increased, or if one decreased (a restart, or another replica)."""
    if not before or not after:
        return None
    deltas = {
        key: {bound: count - before[key][bound] for bound, count in sorted(counts.items())}
        for key, counts in after.items()
    }
    if any(min(counts.values()) < 0 or not counts[np.inf] for counts in deltas.values()):
        return None
    batch, total = deltas.pop("batch"), deltas.pop("total")
    stages = {
        stage: _summarize_histogram(counts, 1000)
        for stage, counts in (deltas | {"total": total}).items()
    }
    return ServerTimes(round(total[np.inf]), stages, _summarize_histogram(batch, 1, round_up=True))


def _summarize_histogram(
    histogram: dict[float, float], scale: float, *, round_up: bool = False
) -> HistogramSummary:
    value_sum, *counts, total_count = histogram.values()
    bounds, counts = [0, *list(histogram)[1:-1]], [0, *counts]

    def estimate_quantile(quantile: float) -> float:
        upper_index = int(np.searchsorted(counts, quantile * total_count))
        bucket_edges = slice(upper_index - 1, upper_index + 1)
        value = scale * float(
            np.interp(quantile * total_count, counts[bucket_edges], bounds[bucket_edges])
        )
        return float(np.ceil(value)) if round_up else value

    return HistogramSummary(
        scale * value_sum / total_count, estimate_quantile(0.5), estimate_quantile(0.99)
    )
