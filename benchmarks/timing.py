"""Timing calls side by side, so that a change in the machine's speed reaches them all alike."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import cycle
from typing import Any

import torch

Call = Callable[[], object]
Clock = Callable[[], float]

_MIN_CALLS_PER_SLICE = 7
_MIN_SLICE_SECONDS, _MAX_SLICE_SECONDS = 0.01, 0.05


def pin_current_process(core: int) -> None:
    os.sched_setaffinity(0, {core})
    torch.set_num_threads(1)  # its pool would spin against itself while models are made


def cycle_arguments(function: Callable[[Any], object], arguments: Iterable[Any]) -> Call:
    """A call that takes the next argument each time, so that no cache holds its data."""
    argument_cycle = cycle(arguments)
    return lambda: function(next(argument_cycle))


def time_interleaved[K: Hashable](
    calls: Mapping[K, Call], rounds: int, clock: Clock = time.perf_counter
) -> dict[K, float]:
    """Each call's median seconds. In a round, each repeats for a short time slice."""
    medians: dict[K, list[float]] = {key: [] for key in calls}
    gc.freeze()  # the collector would otherwise walk the benchmark's own data
    for _ in range(rounds):
        for key, call in calls.items():
            medians[key].append(_time_slice(call, clock))
    gc.unfreeze()
    return {key: statistics.median(times) for key, times in medians.items()}


def _time_slice(call: Call, clock: Clock) -> float:
    """Return the median seconds of enough calls that the first ones, on a cold cache, do not count."""
    times: list[float] = []
    elapsed_seconds = 0.0
    while elapsed_seconds < (
        _MIN_SLICE_SECONDS if len(times) >= _MIN_CALLS_PER_SLICE else _MAX_SLICE_SECONDS
    ):
        start = clock()
        call()
        times.append(clock() - start)
        elapsed_seconds += times[-1]
    return statistics.median(times)
