"""The fairness rule: each version and size class has a lane, and lanes share the time equally.

A lane is a FIFO queue with its own limits, so one that is full rejects only its own kind of request.
The next batch comes from the lane that has used the least time (start-time fair queueing).
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Container
from time import perf_counter

import msgspec

from ctrserve.service.batching.batch import Batch, Job, LaneKey
from ctrserve.service.errors import OverloadedError
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

# A job with more rows moves to the tail of its lane after each batch.
_BULK_ROWS = 2048
# Its additional rows barely delay other jobs, so they count at 1/8 towards `max_queue_rows`.
_BULK_DISCOUNT = 8
_SIZE_CLASS_ROWS = (16, 256, _BULK_ROWS)  # the upper bounds of all classes but the last
_SECONDS_PER_JOB = 50e-6  # to read, decode and respond, which a batch's estimate omits
_MAX_WAIT_FRACTION = 0.5  # of `timeout_ms`; below 1, because the expected wait is an estimate


class _Lane(msgspec.Struct, gc=False):
    jobs: deque[Job]
    used_seconds: float
    weighted_rows: int = 0
    queued_seconds: float = 0.0  # estimated compute time
    slowdown: float = 1.0  # wall time divided by compute time, while the lane is non-empty
    last_taken_at: float = 0.0
    last_batch_seconds: float = 0.0  # 0 if that batch emptied the lane or was under half full


class FairQueue:
    def __init__(self, settings: Settings, counters: WorkerCounters) -> None:
        self.waiting_lanes: dict[LaneKey, _Lane] = {}
        # An empty lane keeps its used time while others wait. Otherwise a stream of requests that
        # each find their lane empty would always run first.
        self._empty_lanes: dict[LaneKey, _Lane] = {}
        self._virtual_time = 0.0
        self._max_rows = settings.max_queue_rows
        self._max_wait_seconds = settings.max_queue_ms / 1000
        self._queue_rows_gauge = counters.queue_rows

    @property
    def max_wait_seconds(self) -> float:
        """The longest expected queueing delay of any lane."""
        lanes = self.waiting_lanes.values()
        return max((lane.queued_seconds * lane.slowdown for lane in lanes), default=0.0)

    def check_capacity(
        self, version: LoadedVersion, row_count: int, timeout_ms: float | None
    ) -> None:
        """Raise if the lane of such a job is full, or too long for `timeout_ms`."""
        lane = self.waiting_lanes.get((version, bisect_left(_SIZE_CLASS_ROWS, row_count)))
        if lane is None:
            return
        wait_seconds = lane.queued_seconds * lane.slowdown
        if lane.weighted_rows >= self._max_rows or wait_seconds >= self._max_wait_seconds:
            raise OverloadedError("the server is overloaded; try again shortly")
        if timeout_ms is not None and 1000 * wait_seconds > _MAX_WAIT_FRACTION * timeout_ms:
            raise OverloadedError(
                f"the expected wait of {1000 * wait_seconds:.0f} ms is too long for"
                f" timeout_ms {timeout_ms:g}"
            )

    def add_job(self, job: Job) -> None:
        version, row_count = job.version, job.row_count
        key = version, bisect_left(_SIZE_CLASS_ROWS, row_count)
        if (lane := self.waiting_lanes.get(key)) is None:
            lane = self._empty_lanes.pop(key, None) or _Lane(deque(), self._virtual_time)
            self.waiting_lanes[key] = lane
        if row_count <= _BULK_ROWS:
            job.weighted_rows = row_count
            job.estimated_seconds = row_count * version.seconds_per_row
        else:
            job.weighted_rows = _BULK_ROWS + (row_count - _BULK_ROWS) // _BULK_DISCOUNT
            job.estimated_seconds = version.batch_rows * version.seconds_per_row
        lane.weighted_rows += job.weighted_rows
        lane.queued_seconds += job.estimated_seconds
        lane.jobs.append(job)
        self._queue_rows_gauge[0] += row_count

    def take_batch(self, busy_lanes: Container[LaneKey] = ()) -> Batch:
        """Return the next batch. At least one waiting lane must not be in `busy_lanes`."""
        min_seconds = float("inf")
        for candidate_key, candidate in self.waiting_lanes.items():
            if candidate.used_seconds < min_seconds and candidate_key not in busy_lanes:
                key, lane, min_seconds = candidate_key, candidate, candidate.used_seconds
        if min_seconds > self._virtual_time:
            self._virtual_time = min_seconds
        now = perf_counter()
        batch = Batch(key, now)
        self._fill_batch(batch, lane)
        if lane.last_batch_seconds:  # other lanes, decoding and rejections use the same core
            slowdown = (now - lane.last_taken_at) / lane.last_batch_seconds
            lane.slowdown += 0.2 * (min(slowdown, 2 * lane.slowdown) - lane.slowdown)
        lane.used_seconds = (
            self._virtual_time + batch.estimated_seconds + _SECONDS_PER_JOB * len(batch.jobs)
        )
        is_backlogged = lane.jobs and 2 * batch.row_count >= batch.version.batch_rows
        lane.last_batch_seconds = batch.estimated_seconds if is_backlogged else 0.0
        lane.last_taken_at = now
        if not lane.jobs:
            lane.queued_seconds = 0.0  # resets the accumulated rounding error
            self._empty_lanes[key] = self.waiting_lanes.pop(key)
        if not self.waiting_lanes:
            self._empty_lanes.clear()
        elif self._empty_lanes:  # a lane must not keep an unloaded version in memory
            self._empty_lanes = {
                empty_key: empty_lane
                for empty_key, empty_lane in self._empty_lanes.items()
                if empty_lane.used_seconds > self._virtual_time
            }
        return batch

    def _fill_batch(self, batch: Batch, lane: _Lane) -> None:
        """Dequeue whole jobs while they fit, or a slice of a job that is larger than a batch."""
        jobs, version, dequeued_rows = lane.jobs, batch.version, 0
        while jobs and (free_rows := version.batch_rows - batch.row_count):
            job = jobs[0]
            row_count = remaining_rows = job.row_count - job.batched_rows
            if job.is_pending():
                if remaining_rows > free_rows:
                    if batch.row_count:
                        break
                    row_count = free_rows
                batch.add_job(job, row_count)
            dequeued_rows += row_count
            if row_count == remaining_rows:
                jobs.popleft()
                lane.weighted_rows -= job.weighted_rows
                lane.queued_seconds -= job.estimated_seconds
            elif job.row_count > _BULK_ROWS:
                jobs.rotate(-1)
        self._queue_rows_gauge[0] -= dequeued_rows
        if batch.row_count:
            batch.estimated_seconds = version.estimate_batch_seconds(batch.row_count)
