"""A worker's counters: arrays of float64 in mapped files, which any worker can read and add up.

An observation is a bisection and two additions, and a whole batch's scores go in with one call.
prometheus-client's own multi-process mode takes several times as long, for one value at a time.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ctrserve.features.kernels.intrinsics import jit_kernel
from ctrserve.features.layout import make_consecutive_slices
from ctrserve.service.errors import Outcome

_LATENCY_BOUNDS_MS = (
    *(0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 7.5),
    *(10, 15, 20, 30, 50, 75, 100, 150, 250, 500, 1000, 2500, 10000),
)
_LATENCY_BOUNDS = tuple(round(bound / 1000, 6) for bound in _LATENCY_BOUNDS_MS)
_ROW_COUNT_BOUNDS = tuple(float(2**power) for power in range(14))
SCORE_BOUNDS = (
    0.0001,
    0.0003,
    0.001,
    0.003,
    0.01,
    0.02,
    0.05,
    *(tenth / 10 for tenth in range(1, 11)),
)

STAGES = ("decode", "queue", "encode", "inference")
HISTOGRAMS = {
    "request": _LATENCY_BOUNDS,
    **dict.fromkeys(STAGES, _LATENCY_BOUNDS),
    "batch": _ROW_COUNT_BOUNDS,
    "score": SCORE_BOUNDS,
}
SHADOW_OUTCOMES = ("scored", "refused", "skipped")

# A histogram's slice holds a count for each bound, one for +Inf, and the sum.
VERSION_SLICES = make_consecutive_slices(
    {name: len(bounds) + 2 for name, bounds in HISTOGRAMS.items()}
    | {"outcomes": len(Outcome), "rows": 1, "canary_fallbacks": 1, "shadow": len(SHADOW_OUTCOMES)}
)
VERSION_SIZE = VERSION_SLICES["shadow"].stop  # unknown and missing values by feature follow
WORKER_SLICES = make_consecutive_slices(
    {"outcomes": len(Outcome), "queue_rows": 1, "load_failures": 1, "starts": 1}
)

_MAPPINGS: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()  # this process's files
_DETACHED_PATHS: set[Path] = set()  # of the mappings whose files were deleted
os.register_at_fork(after_in_child=_MAPPINGS.clear)


def _map_counter_file(path: Path, size: int) -> memoryview[float]:
    """Map a file of `size` values. A restarted worker continues from the counts in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.write(bytes(max(0, 8 * size - file.tell())))  # real blocks, so a full disk fails here
        file.flush()
        mapping = _MAPPINGS[path] = mmap.mmap(file.fileno(), 8 * size)
    _DETACHED_PATHS.discard(path)
    return memoryview(mapping).cast("d")


def restore_counter_files(directory: Path) -> None:
    """Write the counts of each mapping under `directory` whose file was deleted to a new file."""
    for path in filter(lambda path: path.is_relative_to(directory), list(_MAPPINGS)):
        if (mapping := _MAPPINGS.get(path)) and (path in _DETACHED_PATHS or not path.exists()):
            _DETACHED_PATHS.add(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:  # without truncation, which a scrape could observe
                file.write(mapping[:])


class Histogram:
    __slots__ = ("_array", "_bounds", "_bounds_array", "_values")

    def __init__(self, bounds: Sequence[float], values: memoryview[float]) -> None:
        self._bounds, self._values = bounds, values
        self._bounds_array, self._array = np.array(bounds), np.asarray(values)

    def observe(self, value: float) -> None:
        self._values[bisect_left(self._bounds, value)] += 1
        self._values[-1] += value

    def observe_all(self, values: Any) -> None:
        _observe_values(self._bounds_array, values, self._array)


@jit_kernel
def _observe_values(bounds: Any, values: Any, buckets: Any) -> None:
    for i in range(len(values)):
        if not np.isnan(values[i]):
            bucket = 0
            for j in range(len(bounds)):
                bucket += bounds[j] < values[i]
            buckets[bucket] += 1
            buckets[-1] += values[i]


class WorkerCounters:
    """Counters that belong to no version, such as that of requests for a model that does not exist."""

    def __init__(self, directory: Path, worker_index: int) -> None:
        values = _map_counter_file(directory / str(worker_index), WORKER_SLICES["starts"].stop)
        self.outcomes = values[WORKER_SLICES["outcomes"]]
        self.queue_rows = values[WORKER_SLICES["queue_rows"]]
        self.load_failures = values[WORKER_SLICES["load_failures"]]
        self.queue_rows[0] = 0.0
        values[WORKER_SLICES["starts"].start] += 1


class VersionCounters:
    def __init__(self, directory: Path, worker_index: int, feature_count: int) -> None:
        values = _map_counter_file(directory / str(worker_index), VERSION_SIZE + 2 * feature_count)
        (
            self.request,
            self.decode,
            self.queue,
            self.encode,
            self.inference,
            self.batch,
            self.score,
        ) = (Histogram(bounds, values[VERSION_SLICES[name]]) for name, bounds in HISTOGRAMS.items())
        self.outcomes = values[VERSION_SLICES["outcomes"]]
        self._shadow = values[VERSION_SLICES["shadow"]]
        self.rows = values[VERSION_SLICES["rows"]]
        self.canary_fallbacks = values[VERSION_SLICES["canary_fallbacks"]]
        self.value_counts = np.asarray(values[VERSION_SIZE:]).reshape(2, feature_count)

    def count_shadow(self, outcome: str) -> None:
        self._shadow[SHADOW_OUTCOMES.index(outcome)] += 1


def sum_worker_counters(directory: Path, size: int) -> Any:
    """Sum the first `size` values of every worker's file in `directory`."""
    total = np.zeros(size)
    for path in directory.glob("[0-9]*"):
        data = path.read_bytes()
        values = np.frombuffer(data, count=min(size, len(data) // 8))
        total[: len(values)] += values
    return total
