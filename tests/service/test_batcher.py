"""The batcher's scheduling, with a fake clock, a manually stepped loop and a stub scorer."""

import asyncio
import weakref
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from ctrserve.common.errors import FeatureError
from ctrserve.service.batching import batch as batch_module
from ctrserve.service.batching import batcher as batcher_module
from ctrserve.service.batching import device_batcher, fair_queue
from ctrserve.service.batching.batch import Job
from ctrserve.service.codecs.base import DecodedRequest
from ctrserve.service.errors import OverloadedError, UnavailableError
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.settings import Settings
from ctrserve.service.versions import loaded_version

INVALID_VALUE = -1


def compute_sigmoid(values):
    return 1 / (1 + np.exp(-values / 1000))


class FakeLoop:
    """Runs callbacks and executor calls only on request. Its clock advances only when set."""

    def __init__(self):
        self.now = 0.0
        self.callbacks, self.executor_calls = deque(), deque()

    def call_soon(self, callback):
        self.callbacks.append(callback)

    def run_in_executor(self, _executor, function):
        future = Future()
        self.executor_calls.append((future, function))
        return future

    def run_callback(self):
        self.callbacks.popleft()()

    def run_callbacks(self):
        while self.callbacks:
            self.run_callback()

    def complete_executor_call(self):
        future, function = self.executor_calls.popleft()
        future.set_result(function())


class StubScorer:
    """Scores a row as `compute_sigmoid` of its one value, and advances the clock for each row."""

    def __init__(self, loop, batch_rows, seconds_per_row, fixed_seconds):
        self._loop, self.seconds_per_row = loop, seconds_per_row
        self.batch_sizes, self.is_broken, self.fixed_seconds = [], False, fixed_seconds
        self.device, self.session = "cpu", SimpleNamespace(batch_rows=batch_rows)
        self.sample = SimpleNamespace(rows=[0])
        self.encoder = SimpleNamespace(
            schema=SimpleNamespace(features=()),
            parser=SimpleNamespace(parse_features=lambda rows: np.array(rows)[:, None]),
            resolve_values=lambda parsed_values, _counts: parsed_values,
        )

    def compute_logits(self, parsed_values):
        self.batch_sizes.append(len(parsed_values))
        self.score_parsed_values(parsed_values)
        return (parsed_values[:, 0] / 1000).astype(np.float32)

    def score_parsed_values(self, parsed_values):
        self._loop.now += self.fixed_seconds + len(parsed_values) * self.seconds_per_row
        if self.is_broken or INVALID_VALUE in parsed_values:
            raise RuntimeError("inference failed")
        return compute_sigmoid(parsed_values[:, 0])


class StubJob(Job):
    def __init__(self, version, values, queued_at, completed_jobs):
        super().__init__(version, DecodedRequest(values[:, None], "rows"), queued_at)
        self.expected_scores = pytest.approx(compute_sigmoid(values))
        self.result, self.is_disconnected, self._completed_jobs = None, False, completed_jobs

    def is_pending(self):
        return self.result is None and not self.is_disconnected

    def succeed(self, scores):
        self.result = scores
        self._completed_jobs.append(self)

    def fail(self, error):
        self.succeed(error)


class Harness:
    def __init__(self, loop, directory, **settings):
        self.loop, self._directory, self.completed_jobs = loop, directory, []
        self.counters = WorkerCounters(directory / "workers", 0)
        self.batcher = device_batcher.create_batcher(Settings(**settings), self.counters)
        self._next_value = 0

    def load_version(self, number=1, batch_rows=10, seconds_per_row=1e-4, fixed_seconds=0):
        scorer = StubScorer(self.loop, batch_rows, seconds_per_row, fixed_seconds)
        return loaded_version.LoadedVersion("ads", number, scorer, self._directory / str(number), 0)

    def submit_job(self, version, row_count):
        """Submit rows whose values occur in no other job."""
        values = np.arange(self._next_value, self._next_value + row_count)
        self._next_value += row_count
        job = StubJob(version, values, self.loop.now, self.completed_jobs)
        self.batcher.submit(job)
        return job

    def submit_jobs(self, version, *row_counts):
        return [self.submit_job(version, row_count) for row_count in row_counts]


@pytest.fixture
def loop(monkeypatch):
    loop = FakeLoop()
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    for module in (batch_module, batcher_module, device_batcher, fair_queue, loaded_version):
        monkeypatch.setattr(module, "perf_counter", lambda: loop.now)
    return loop


@pytest.fixture
def harness(loop, tmp_path):
    return Harness(loop, tmp_path)


def test_single_job_runs_in_next_iteration_without_delay(harness, loop):
    job = harness.submit_job(harness.load_version(), 1)
    loop.run_callback()
    assert job.result == job.expected_scores
    assert loop.now - job.queued_at == pytest.approx(1e-4)
    assert not loop.callbacks


@pytest.mark.parametrize(
    ("row_counts", "expected_batch_sizes"),
    [((3, 3, 4), [10]), ((6, 6, 4, 1), [6, 10, 1]), ((15, 5), [10, 10]), ((2, 11), [2, 10, 1])],
)
def test_batcher_merges_in_order_and_splits_only_oversized_jobs(
    harness, loop, row_counts, expected_batch_sizes
):
    version = harness.load_version()
    jobs = harness.submit_jobs(version, *row_counts)
    assert harness.counters.queue_rows[0] == sum(row_counts)
    loop.run_callbacks()
    assert version.scorer.batch_sizes == expected_batch_sizes
    assert harness.completed_jobs == jobs
    assert all(job.result == job.expected_scores for job in jobs)
    assert harness.counters.queue_rows[0] == harness.batcher.queue.max_wait_seconds == 0


def test_batcher_serves_versions_round_robin(harness, loop):
    first, second = harness.submit_jobs(harness.load_version(1), 10, 10)
    other = harness.submit_job(harness.load_version(2), 1)
    loop.run_callbacks()
    assert harness.completed_jobs == [first, other, second]


@pytest.mark.parametrize(
    ("row_counts", "expected_order"),
    [((2048, 257), [0, 1]), ((2048, 256), [1, 0]), ((9000, 2049), [1, 0])],
)
def test_job_yields_only_to_other_lanes_or_if_bulk(harness, loop, row_counts, expected_order):
    version = harness.load_version(batch_rows=512, seconds_per_row=1e-6)
    jobs = harness.submit_jobs(version, *row_counts)
    loop.run_callbacks()
    assert harness.completed_jobs == [jobs[index] for index in expected_order]
    assert all(job.result == job.expected_scores for job in jobs)


def test_small_job_waits_for_at_most_one_batch_of_bulk_jobs(harness, loop):
    version = harness.load_version(batch_rows=512, seconds_per_row=1e-5)
    harness.submit_jobs(version, *[20_000] * 8)
    for _ in range(20):
        job = harness.submit_job(version, 1)
        loop.run_callback()
        loop.run_callback()
        assert job.result == job.expected_scores


@pytest.mark.parametrize("small_job_count", [1, 64, 400])
def test_bulk_job_gets_half_of_time_beside_stream_of_small_jobs(harness, loop, small_job_count):
    version = harness.load_version(batch_rows=512, seconds_per_row=1e-6)
    bulk_job, started_at = harness.submit_job(version, 100_000), loop.now
    while bulk_job.result is None:
        if not any(size_class == 0 for _, size_class in harness.batcher.queue.waiting_lanes):
            harness.submit_jobs(version, *[1] * small_job_count)
        loop.run_callback()
    assert len(harness.completed_jobs) > small_job_count
    assert 100_000 * 1e-6 / (loop.now - started_at) >= 0.5


def test_full_lane_rejects_no_other_size_class_or_version(harness):
    slow_version, fast_version = (
        harness.load_version(1, seconds_per_row=0.01),
        harness.load_version(2),
    )
    harness.submit_job(slow_version, 200)
    check_capacity = harness.batcher.queue.check_capacity
    with pytest.raises(OverloadedError):
        check_capacity(slow_version, 200, None)
    check_capacity(slow_version, 1, 0.001)
    check_capacity(fast_version, 200, 0.001)


def test_fast_version_is_scored_while_slow_version_runs_on_thread(harness, loop):
    slow_jobs = harness.submit_jobs(harness.load_version(1, seconds_per_row=0.1), 10, 10)
    loop.run_callbacks()
    fast_job = harness.submit_job(harness.load_version(2), 1)
    loop.run_callbacks()
    assert (harness.completed_jobs, len(loop.executor_calls)) == ([fast_job], 1)
    for _ in slow_jobs:
        loop.complete_executor_call()
        loop.run_callbacks()
    assert harness.completed_jobs == [fast_job, *slow_jobs]


def test_one_row_is_offloaded_if_fixed_cost_is_large(harness, loop):
    harness.submit_job(harness.load_version(batch_rows=512, fixed_seconds=0.4), 1)
    loop.run_callbacks()
    assert (harness.completed_jobs, len(loop.executor_calls)) == ([], 1)


def test_fixed_cost_that_appears_after_warm_up_blocks_loop_once(harness, loop):
    version = harness.load_version()
    version.scorer.fixed_seconds = 0.4
    for expected_call_count in (0, 1):
        harness.submit_job(version, 1)
        loop.run_callbacks()
        assert len(loop.executor_calls) == expected_call_count


def test_queue_keeps_no_reference_to_idle_version_while_other_is_busy(harness, loop):
    harness.submit_job(harness.load_version(1), 1000)
    version_reference = weakref.ref(harness.submit_job(harness.load_version(2), 1).version)
    for _ in range(5):
        loop.run_callback()
    harness.completed_jobs.clear()
    assert version_reference() is None


def test_batcher_drops_remaining_rows_of_disconnected_job(harness, loop):
    version = harness.load_version()
    disconnected, connected = harness.submit_jobs(version, 16, 2)
    loop.run_callback()
    disconnected.is_disconnected = True
    loop.run_callbacks()
    assert version.scorer.batch_sizes == [10, 2]
    assert harness.completed_jobs == [connected]
    assert harness.counters.queue_rows[0] == 0


@pytest.mark.parametrize(
    ("settings", "row_count"),
    [
        ({"max_queue_rows": 20}, 10),
        ({"max_queue_ms": 1.95}, 10),
        ({"max_queue_rows": 2 * (2048 + 100)}, 2048 + 8 * 100),  # a bulk job's excess counts at 1/8
    ],
)
def test_check_capacity_rejects_at_limit_until_queue_drains(loop, tmp_path, settings, row_count):
    harness = Harness(loop, tmp_path, **settings)
    version, queue = harness.load_version(), harness.batcher.queue
    for _ in range(2):
        queue.check_capacity(version, row_count, None)
        harness.submit_job(version, row_count)
    with pytest.raises(OverloadedError):
        queue.check_capacity(version, row_count, None)
    loop.run_callbacks()
    queue.check_capacity(version, row_count, None)


def test_expected_wait_includes_time_between_batches(harness, loop):
    harness.submit_jobs(harness.load_version(), *[10] * 60)
    assert harness.batcher.queue.max_wait_seconds == pytest.approx(0.060)
    for _ in range(50):
        loop.now += 0.002  # twice a batch's compute time
        loop.run_callback()
    assert harness.batcher.queue.max_wait_seconds == pytest.approx(3 * 0.010, rel=0.01)


def test_seconds_per_row_clips_outliers_and_ignores_small_batches(harness):
    version = harness.load_version()
    for row_count, expected_seconds in [(4, 1e-4), (5, 1.1e-4)]:
        version.record_batch_time(row_count, 1.0)
        assert version.seconds_per_row == pytest.approx(expected_seconds)


def test_long_batch_is_offloaded_while_next_batch_accumulates(harness, loop):
    version = harness.load_version(seconds_per_row=1e-3)
    harness.submit_job(version, 9)
    loop.run_callbacks()
    harness.submit_jobs(version, 3, 4)
    assert (len(loop.executor_calls), len(loop.callbacks)) == (1, 0)
    loop.complete_executor_call()
    loop.run_callbacks()
    assert version.scorer.batch_sizes == [9, 7]


def test_batcher_is_unhealthy_while_offloaded_batch_is_stalled(harness, loop):
    harness.submit_job(harness.load_version(seconds_per_row=1e-3), 10)
    loop.run_callbacks()
    loop.now += 29
    assert harness.batcher.is_healthy()
    loop.now += 2
    assert not harness.batcher.is_healthy()
    loop.complete_executor_call()
    assert harness.batcher.is_healthy()


def test_new_connections_defer_batch_for_at_most_one_batch_time(harness, loop):
    version = harness.load_version()
    harness.submit_jobs(version, 10, 10)
    loop.run_callback()
    for expected_batch_count in (1, 1, 2):
        loop.now += 0.0004
        harness.batcher.record_connection()
        loop.run_callback()
        assert len(version.scorer.batch_sizes) == expected_batch_count


def test_inference_error_fails_only_job_with_invalid_value(harness, loop):
    first, invalid, last = harness.submit_jobs(harness.load_version(), 2, 2, 2)
    invalid.request.parsed_values[1] = INVALID_VALUE
    loop.run_callbacks()
    assert isinstance(invalid.result, FeatureError)
    assert all(job.result == job.expected_scores for job in (first, last))
    assert harness.batcher.is_healthy()


def test_broken_model_makes_batcher_unhealthy(harness, loop):
    job = harness.submit_job(harness.load_version(), 1)
    job.version.scorer.is_broken = job.version.receives_traffic = True
    loop.run_callbacks()
    assert isinstance(job.result, UnavailableError)
    assert not harness.batcher.is_healthy()


def test_device_batcher_keeps_two_batches_in_flight(loop, tmp_path):
    harness = Harness(loop, tmp_path, device="cuda")
    version, jobs = harness.load_version(), []
    for row_count in (1, 2, 3, 4):
        jobs.append(harness.submit_job(version, row_count))
        loop.run_callbacks()
    assert len(loop.executor_calls) == 2
    while loop.executor_calls:
        loop.complete_executor_call()
        loop.run_callbacks()
    assert version.scorer.batch_sizes == [1, 2, 7]
    assert harness.completed_jobs == jobs
