"""Batching for a device: the event loop encodes the next batch while the device runs this one."""

from collections import deque
from time import perf_counter

from ctrserve.service.batching.batch import Batch
from ctrserve.service.batching.batcher import Batcher
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.settings import Settings

# One running and one encoded. Additional rows are better merged into a larger batch.
_MAX_IN_FLIGHT_BATCHES = 2


class DeviceBatcher(Batcher):
    """Batches finish in submission order.

    `_is_running` means that `_run_batch` is scheduled or, at `_MAX_IN_FLIGHT_BATCHES`, that it
    waits for a batch to finish.
    """

    _MAX_THREADS = 1

    def __init__(self, settings: Settings, counters: WorkerCounters) -> None:
        super().__init__(settings, counters)
        self._submission_times: deque[float] = deque()

    def _run_batch(self) -> None:
        batch = self.queue.take_batch()
        batch.encode_rows()
        self._submission_times.append(perf_counter())
        self._offloaded_at = self._submission_times[0]
        future = self._loop.run_in_executor(self._executor, batch.run_inference)
        future.add_done_callback(lambda _: self._finish_device_batch(batch))
        if len(self._submission_times) < _MAX_IN_FLIGHT_BATCHES:
            self._schedule_next_batch()

    def _finish_device_batch(self, batch: Batch) -> None:
        if len(self._submission_times) == _MAX_IN_FLIGHT_BATCHES:
            self._schedule_next_batch()
        self._submission_times.popleft()
        self._offloaded_at = self._submission_times[0] if self._submission_times else None
        self._deliver_batch(batch)


def create_batcher(settings: Settings, counters: WorkerCounters) -> Batcher:
    return (Batcher if settings.device == "cpu" else DeviceBatcher)(settings, counters)
