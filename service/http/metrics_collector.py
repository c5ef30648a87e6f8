"""The Prometheus metrics, summed over the counters of all workers."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ctrserve.features.encoder import MISSING_COUNTS, UNKNOWN_COUNTS
from ctrserve.service.errors import Outcome
from ctrserve.service.http.messages import HTTP_STATUSES
from ctrserve.service.monitoring.counters import (
    HISTOGRAMS,
    SHADOW_OUTCOMES,
    STAGES,
    VERSION_SIZE,
    VERSION_SLICES,
    WORKER_SLICES,
    sum_worker_counters,
)
from ctrserve.service.versions.model_manager import ModelManager

_STATUS_CODES = [HTTP_STATUSES[outcome].code for outcome in Outcome]
_VERSION_LABELS = ("model", "version")


def _create_counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"ctrserve_{name}", description, labels=[*_VERSION_LABELS, *labels])


def _create_histogram(name: str, description: str, *labels: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(
        f"ctrserve_{name}", description, labels=[*_VERSION_LABELS, *labels]
    )


def _add_counts(family: Any, labels: list[str], names: Sequence[object], counts: Any) -> None:
    for name, count in zip(names, counts, strict=True):
        family.add_metric([*labels, str(name)], float(count))


def _add_histogram(family: Any, labels: list[str], name: str, values: Any) -> None:
    histogram = values[VERSION_SLICES[name]]
    bounds = [*map(str, HISTOGRAMS[name]), "+Inf"]
    buckets = list(zip(bounds, histogram[:-1].cumsum().tolist(), strict=True))
    family.add_metric(labels, buckets, float(histogram[-1]))


class MetricsCollector(Collector):
    def __init__(self, model_manager: ModelManager) -> None:
        self._model_manager = model_manager

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_totals()
        yield from self._collect_version_metrics()

    def _collect_totals(self) -> Iterator[Metric]:
        """Yield the metrics that outlive a version, so that totals do not decrease at a rollout."""
        shared_directory = self._model_manager.shared_directory
        requests = _create_counter(
            "requests", "Scoring requests; code 499 means that the client disconnected.", "code"
        )
        rows = _create_counter("rows", "Rows scored.")
        for name, number, directory in shared_directory.iter_version_counter_directories():
            values, labels = sum_worker_counters(directory, VERSION_SIZE), [name, str(number)]
            _add_counts(requests, labels, _STATUS_CODES, values[VERSION_SLICES["outcomes"]])
            rows.add_metric(labels, float(values[VERSION_SLICES["rows"].start]))
        values = sum_worker_counters(
            shared_directory.worker_counters_directory, WORKER_SLICES["starts"].stop
        )
        _add_counts(requests, ["", ""], _STATUS_CODES, values[WORKER_SLICES["outcomes"]])
        yield from (requests, rows)
        queued_rows, failure_count, start_count = values[
            WORKER_SLICES["queue_rows"].start :
        ].tolist()
        yield GaugeMetricFamily("ctrserve_queue_rows", "Rows waiting for a batch.", queued_rows)
        yield CounterMetricFamily(
            "ctrserve_load_failures",
            "Failures to load a bundle or a route.",
            failure_count,
        )
        yield GaugeMetricFamily(
            "ctrserve_store_errors",
            "Bundles, routes and other entries of the store that are unusable at present.",
            self._model_manager.count_store_errors(),
        )
        yield GaugeMetricFamily(
            "ctrserve_store_staleness_seconds",
            "Time since this worker last read the whole store.",
            self._model_manager.get_staleness_seconds(),
        )
        yield CounterMetricFamily(
            "ctrserve_worker_starts", "Workers started or replaced.", start_count
        )

    def _collect_version_metrics(self) -> Iterator[Metric]:
        histograms = {
            "request": _create_histogram(
                "request_duration_seconds", "Time from the end of a request to its response."
            ),
            "batch": _create_histogram("batch_rows", "Rows in each run of the model."),
            "score": _create_histogram("score", "Click probabilities returned."),
        }
        stages = _create_histogram(
            "stage_duration_seconds",
            "decode and queue for each request; encode and inference for each batch.",
            "stage",
        )
        unknown = _create_counter(
            "unknown_values", "Categories that training did not see.", "feature"
        )
        missing = _create_counter(
            "missing_values", "Values that were null, empty or absent.", "feature"
        )
        shadow = _create_counter(
            "shadow_requests", "Requests copied to a shadow version.", "outcome"
        )
        fallbacks = _create_counter(
            "canary_fallbacks", "Requests that the canary rejected and the live version accepted."
        )
        info = GaugeMetricFamily(
            "ctrserve_version_info",
            "1 for each loaded version.",
            labels=[*_VERSION_LABELS, "role", "kind", "precision", "provider"],
        )
        for model in self._model_manager.get_models().values():
            for number, version in model.versions.items():
                scorer, labels = version.scorer, [model.name, str(number)]
                features = [feature.name for feature in scorer.encoder.schema.features]
                values = sum_worker_counters(
                    version.counters_directory, VERSION_SIZE + 2 * len(features)
                )
                for name, family in histograms.items():
                    _add_histogram(family, labels, name, values)
                for stage in STAGES:
                    _add_histogram(stages, [*labels, stage], stage, values)
                by_feature = values[VERSION_SIZE:].reshape(2, -1)
                _add_counts(unknown, labels, features, by_feature[UNKNOWN_COUNTS])
                _add_counts(missing, labels, features, by_feature[MISSING_COUNTS])
                _add_counts(shadow, labels, SHADOW_OUTCOMES, values[VERSION_SLICES["shadow"]])
                fallbacks.add_metric(labels, values[VERSION_SLICES["canary_fallbacks"].start])
                info_labels = [
                    scorer.manifest.kind,
                    scorer.manifest.precision,
                    scorer.session.provider,
                ]
                info.add_metric([*labels, model.roles[number], *info_labels], 1)
        yield from (*histograms.values(), stages, unknown, missing, shadow, fallbacks, info)
