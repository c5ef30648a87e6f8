"""One load step. Latency is measured from a request's due time, to avoid coordinated omission."""

import asyncio
import select
import selectors
import sys
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.loadtest.connections import UNSENT, ConnectionPool
from ctrserve.loadtest.target import Address

_POLL_INTERVAL_SECONDS = 0.02
_MIN_BACKLOG_DELAY_SECONDS = 0.0005  # with no idle connection, a wakeup per arrival is wasted

Seconds = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Load:
    rate: float | None  # None is a closed loop: a connection sends when it receives its response
    seconds: float
    connections: int
    timeout: float


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Every request of a step, ordered by due time. Times are relative to the step's start."""

    due_times: Seconds
    end_times: Seconds
    status: NDArray[np.int16]
    scheduling_delays: Seconds  # from the due time until the generator enqueued the request
    blocked_count: int  # requests that had to wait for an idle connection
    cpu_utilization: float
    first_error: str


def sample_arrival_times(rate: float, duration_seconds: float, seed: int = 0) -> Seconds:
    """Sample a Poisson process conditioned on its expected count, which makes the times uniform."""
    request_count = max(1, round(rate * duration_seconds))
    return np.sort(np.random.default_rng(seed).uniform(0, duration_seconds, request_count))


def generate_load(address: Address, requests: Sequence[bytes], load: Load) -> Trace:
    with asyncio.Runner(
        loop_factory=lambda: asyncio.SelectorEventLoop(_HighResolutionSelector())
    ) as runner:
        return runner.run(_LoadGenerator(address, requests, load).run_step())


class _HighResolutionSelector(selectors.DefaultSelector):
    """Waits with `select`: epoll rounds a timeout up to 1 ms, which can exceed a request's latency."""

    def select(self, timeout: float | None = None) -> Any:
        if timeout and sys.platform == "linux":
            select.select([self.fileno()], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class _LoadGenerator:
    def __init__(self, address: Address, requests: Sequence[bytes], load: Load) -> None:
        self._requests, self._load = requests, load
        on_idle = self._send_enqueued_requests if load.rate else self._fill_idle_connections
        # In a closed loop, immediate retries after a 429 would take server CPU time from scoring.
        self._pool = ConnectionPool(
            address, load.timeout, self._record_result, on_idle, use_backoff=not load.rate
        )
        schedule = sample_arrival_times(load.rate, load.seconds).tobytes() if load.rate else b""
        self._due_times = array("d", schedule)
        self._enqueue_times = array("d")
        self._end_times, self._statuses = array("d"), array("h")  # one entry per sent request
        self._blocked_count = 0
        # The backlog may drain after the step, so that a stall near its end is measured in full.
        drain_seconds = min(load.seconds, load.timeout) if load.rate else 0
        self._send_deadline = load.seconds + drain_seconds
        self._start_time = 0.0
        self._is_sending = False

    async def run_step(self) -> Trace:
        self._loop = asyncio.get_running_loop()
        try:
            await self._pool.open_connections(self._load.connections)
            self._start_time, start_cpu_time, self._is_sending = perf_counter(), thread_time(), True
            if self._load.rate:
                self._enqueue_due_requests()
            else:
                self._fill_idle_connections()
            while self._is_sending or self._pool.busy:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                self._pool.abort_timed_out_requests()
                all_sent = self._load.rate and len(self._statuses) == len(self._due_times)
                self._is_sending = not all_sent and self._get_elapsed_time() < self._send_deadline
            return self._build_trace((thread_time() - start_cpu_time) / self._get_elapsed_time())
        finally:
            self._is_sending = False
            self._pool.close_connections()

    def _get_elapsed_time(self) -> float:
        return perf_counter() - self._start_time

    def _enqueue_due_requests(self) -> None:
        now, enqueued_count = self._get_elapsed_time(), len(self._enqueue_times)
        due_count = bisect_right(self._due_times, now, enqueued_count)
        self._enqueue_times += array("d", [now]) * (due_count - enqueued_count)
        self._send_enqueued_requests()
        self._blocked_count += due_count - max(enqueued_count, len(self._statuses))
        if due_count < len(self._due_times):
            delay = self._due_times[due_count] - self._get_elapsed_time()
            delay = delay if self._pool.idle else max(delay, _MIN_BACKLOG_DELAY_SECONDS)
            self._loop.call_later(delay, self._enqueue_due_requests)

    def _send_enqueued_requests(self) -> None:
        while (
            self._is_sending and self._pool.idle and len(self._statuses) < len(self._enqueue_times)
        ):
            self._send_next_request()

    def _fill_idle_connections(self) -> None:
        while (
            self._is_sending
            and self._pool.idle
            and (now := self._get_elapsed_time()) < self._send_deadline
        ):
            self._due_times.append(now)
            self._enqueue_times.append(now)
            self._send_next_request()

    def _send_next_request(self) -> None:
        request_index = len(self._statuses)
        self._statuses.append(UNSENT)
        self._end_times.append(0)
        self._pool.send_request(request_index, self._requests[request_index % len(self._requests)])

    def _record_result(self, request_index: int, status: int) -> None:
        self._end_times[request_index] = self._get_elapsed_time()
        self._statuses[request_index] = status

    def _build_trace(self, cpu_utilization: float) -> Trace:
        due_times, now = np.array(self._due_times), self._get_elapsed_time()

        def pad_values(values: array[Any], fill_value: float) -> Any:
            return np.pad(values, (0, len(due_times) - len(values)), constant_values=fill_value)

        return Trace(
            due_times=due_times,
            end_times=pad_values(self._end_times, now),
            status=pad_values(self._statuses, UNSENT),
            scheduling_delays=pad_values(self._enqueue_times, now) - due_times,
            blocked_count=self._blocked_count,
            cpu_utilization=cpu_utilization,
            first_error=self._pool.first_error,
        )
