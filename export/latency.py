"""Measure graph latency on ONNX Runtime, on a machine that may be under other load."""

import sys
import time
from collections.abc import Sequence

import numpy as np

from ctrserve.features.layout import Layout, Tensors
from ctrserve.runtime.session import Session

_BURST_SECONDS = 0.002  # short enough to fit between two context switches
_MIN_ROUNDS = 3
# A single-threaded session runs on the calling thread, whose CPU time excludes preemption.
# On Windows the resolution of that clock is too low.
_read_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


def build_request_tensors(
    layout: Layout, sample: Tensors, row_count: int, *, one_context: bool
) -> Tensors:
    """Repeat `sample` to `row_count` rows. With `one_context`, all have the first row's context."""
    indices = np.arange(row_count) % len(sample.ids)
    ids, numbers = sample.ids[indices], sample.numbers[indices]
    for name in (f.name for f in layout.schema.features if f.context and one_context):
        if name in layout.id_slots:
            ids[:, layout.id_slots[name]] = ids[0, layout.id_slots[name]]
        else:
            numbers[:, layout.number_slots[name]] = numbers[0, layout.number_slots[name]]
    return Tensors(ids, numbers)


def measure_latencies_ms(
    cases: Sequence[tuple[Session, Tensors]], duration_seconds: float
) -> list[float]:
    """Return, for each case, the minimum over its bursts of the median call latency.

    The cases are interleaved for about `duration_seconds`, so that background load affects all alike.
    """
    min_latencies = [float("inf")] * len(cases)
    deadline, round_count = time.perf_counter() + duration_seconds, 0
    while round_count < _MIN_ROUNDS or time.perf_counter() < deadline:
        for index, (session, tensors) in enumerate(cases):
            min_latencies[index] = min(min_latencies[index], _measure_burst(session, tensors))
        round_count += 1
    return [1000 * seconds for seconds in min_latencies]


def _measure_burst(session: Session, tensors: Tensors) -> float:
    session.run(tensors)  # loads this graph's weights into the CPU cache
    timestamps = [_read_clock()]
    while timestamps[-1] - timestamps[0] < _BURST_SECONDS:
        session.run(tensors)
        timestamps.append(_read_clock())
    return float(np.median(np.diff(timestamps)))
