"""Dynamic batching with no timer: run the queued jobs while the next batch accumulates.

All of it runs on the event loop, except the inference of a long batch. That runs on a thread, and
only its own lane waits for it.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from weakref import WeakSet

from ctrserve.service.batching.batch import Batch, Job, LaneKey
from ctrserve.service.batching.fair_queue import FairQueue
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

# Offloading to a thread costs about 0.1 ms, so a batch shorter than this blocks the loop instead.
_MAX_INLINE_SECONDS = 0.008
_STALL_TIMEOUT_SECONDS = 30


class Batcher:
    _MAX_THREADS = 16  # started on demand, one for each lane that has a long batch

    def __init__(self, settings: Settings, counters: WorkerCounters) -> None:
        self.queue = FairQueue(settings, counters)
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(self._MAX_THREADS, "batch")
        self._is_running = False
        self._busy_lanes: dict[LaneKey, float] = {}  # with the time of offloading, oldest first
        self._offloaded_at: float | None = None  # of the oldest unfinished batch
        self._accept_until = 0.0
        self._has_new_connection = False
        self._broken_versions: WeakSet[LoadedVersion] = WeakSet()

    def is_healthy(self) -> bool:
        offloaded_at = self._offloaded_at
        return not any(version.receives_traffic for version in self._broken_versions) and (
            offloaded_at is None or perf_counter() - offloaded_at < _STALL_TIMEOUT_SECONDS
        )

    def record_connection(self) -> None:
        """Defer the next batch while connections arrive.

        The loop accepts one connection per iteration, so each would otherwise wait for a batch.
        """
        self._has_new_connection = True

    def submit(self, job: Job) -> None:
        """Queue a job. Call `queue.check_capacity` first."""
        self.queue.add_job(job)
        if not self._is_running:
            self._schedule_next_batch()

    def _run_batch(self) -> None:
        if self._has_new_connection:
            self._has_new_connection = False
            if perf_counter() < self._accept_until:
                self._loop.call_soon(self._run_batch)
                return
        batch = self.queue.take_batch(self._busy_lanes)
        try:
            batch.encode_rows()
            if batch.estimated_seconds <= _MAX_INLINE_SECONDS:
                batch.run_inference()
                self._deliver_batch(batch)
            else:
                self._offload_batch(batch)
        finally:
            self._schedule_next_batch()

    def _offload_batch(self, batch: Batch) -> None:
        self._busy_lanes[batch.lane_key] = perf_counter()
        self._offloaded_at = min(self._busy_lanes.values())
        future = self._loop.run_in_executor(self._executor, batch.run_inference)
        future.add_done_callback(lambda _: self._finish_offloaded_batch(batch))

    def _finish_offloaded_batch(self, batch: Batch) -> None:
        del self._busy_lanes[batch.lane_key]
        self._offloaded_at = min(self._busy_lanes.values(), default=None)
        if not self._is_running:
            self._schedule_next_batch()
        self._deliver_batch(batch)

    def _schedule_next_batch(self) -> None:
        self._is_running = not self.queue.waiting_lanes.keys() <= self._busy_lanes.keys()
        if self._is_running:
            self._loop.call_soon(self._run_batch)

    def _deliver_batch(self, batch: Batch) -> None:
        batch.deliver_scores()
        if batch.model_is_broken:
            self._broken_versions.add(batch.version)
        self._accept_until = perf_counter() + min(batch.compute_seconds, _MAX_INLINE_SECONDS)
