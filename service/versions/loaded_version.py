"""One loaded version of a model. A request holds a reference, so unloading cannot interrupt it."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from ctrserve.features.readers.parser import Parser
from ctrserve.runtime.scorer import Scorer
from ctrserve.service.monitoring.counters import VersionCounters
from ctrserve.service.monitoring.logs import log_event

_WARM_UP_RUN_COUNT = 2


class LoadedVersion:
    def __init__(
        self, name: str, number: int, scorer: Scorer, counters_directory: Path, worker_index: int
    ) -> None:
        self.name, self.number, self.scorer = name, number, scorer
        self.counters_directory = counters_directory
        self.counters = VersionCounters(
            counters_directory, worker_index, len(scorer.encoder.schema.features)
        )
        self.receives_traffic = False  # it is live or the canary, so its failures affect health
        self.batch_rows = scorer.session.batch_rows
        self.parser = scorer.encoder.parser
        self._cache: dict[Callable[..., Any], Any] = {}
        self._sample_values = self.parser.parse_features(scorer.sample.rows)
        self.seconds_per_row = self._warm_up_scorer(self.batch_rows) / self.batch_rows
        self.min_batch_seconds = self._warm_up_scorer(1)
        if scorer.device == "cuda" and (cause := scorer.session.capture_error):
            log_event(logging.WARNING, "no CUDA graphs", model=name, version=number, cause=cause)

    def set_ignored_names(self, names: Iterable[str]) -> None:
        """Accept `names` in requests, in addition to the model's inputs."""
        if frozenset(names).difference(self.parser.names.used) != self.parser.names.ignored:
            self.parser = Parser(self.parser.columns, names)
            self._cache = {}

    def get_or_create[T](self, factory: Callable[[LoadedVersion], T]) -> T:
        """Return `factory(self)`, such as a codec's decoder, cached until the input names change."""
        cache = self._cache
        if factory not in cache:
            cache[factory] = factory(self)
        value: T = cache[factory]
        return value

    def can_score_sample(self) -> bool:
        try:
            self.scorer.score_parsed_values(self._sample_values)
        except Exception:
            return False
        return True

    def estimate_batch_seconds(self, row_count: int) -> float:
        """Interpolate between the time of the smallest batch and that of a full one."""
        fixed_seconds = self.min_batch_seconds * (1 - row_count / self.batch_rows)
        return fixed_seconds + row_count * self.seconds_per_row

    def record_batch_time(self, row_count: int, seconds: float) -> None:
        """Update a moving average: per row from a batch at least half full, else the fixed cost."""
        if 2 * row_count >= self.batch_rows:
            self.seconds_per_row += 0.1 * (
                min(seconds / row_count, 2 * self.seconds_per_row) - self.seconds_per_row
            )
        else:
            fixed_seconds = max(seconds - row_count * self.seconds_per_row, 0)
            self.min_batch_seconds += 0.1 * (fixed_seconds - self.min_batch_seconds)

    def _warm_up_scorer(self, row_count: int) -> float:
        """Grow the runtime's buffers to `row_count` rows, and return the seconds of such a batch."""
        parsed_values = np.resize(self._sample_values, (row_count, self._sample_values.shape[1]))
        self.scorer.encoder.resolve_values(parsed_values[:0], self.counters.value_counts)
        self.counters.score.observe_all(np.empty(0))
        min_seconds = float("inf")
        for _ in range(_WARM_UP_RUN_COUNT):
            started_at = perf_counter()
            self.scorer.score_parsed_values(parsed_values)
            min_seconds = min(min_seconds, perf_counter() - started_at)
        return min_seconds
