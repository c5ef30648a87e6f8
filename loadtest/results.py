"""Load test results. `Report.as_dict` is the JSON output, so the field names are public."""

from typing import Any

import msgspec
import numpy as np

from ctrserve.loadtest.connections import CONNECTION_LOST, TIMED_OUT, UNSENT
from ctrserve.loadtest.generator import Load, Trace
from ctrserve.loadtest.server_metrics import ServerTimes

_ERROR_NAMES = {CONNECTION_LOST: "connection", TIMED_OUT: "timeout", UNSENT: "unsent"}
_TIMELINE_INTERVAL_COUNT = 100
_SATURATED_CPU_UTILIZATION = 0.9
# Scheduling delay is significant if it exceeds both limits. The fraction is of the p99 latency.
_MAX_DELAY_MS, _MAX_DELAY_FRACTION = 1.0, 0.25
_MAX_ERROR_FRACTION = 0.001  # in a step that meets the SLO


class GeneratorStats(msgspec.Struct):
    was_the_limit: bool
    cpu_share: float
    late_p99_ms: float
    share_waiting_for_a_connection: float


class Step(msgspec.Struct, kw_only=True):
    """One load step. Percentiles are None if every request was rejected."""

    rate: float | None  # offered; None is a closed loop
    seconds: float
    requests: int
    requests_per_second: float  # successful requests only
    rows_per_second: float
    errors: int
    errors_by_kind: dict[str, int]
    first_error: str
    p50_ms: float | None
    p90_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    p999_ms: float | None
    max_ms: float | None
    generator: GeneratorStats
    server: ServerTimes | None
    timeline: list[tuple[float, float, float]]  # due time in seconds, median ms, max ms

    def meets_slo(self, slo_p99_ms: float) -> bool:
        is_within_error_budget = self.errors <= _MAX_ERROR_FRACTION * self.requests
        return is_within_error_budget and self.p99_ms is not None and self.p99_ms <= slo_p99_ms


class Report(msgspec.Struct, kw_only=True):
    url: str
    model: str
    version: int
    kind: str
    precision: str
    device: str
    format: str
    rows: int
    connections: int
    slo_p99_ms: float | None
    max_rate: float | None  # the highest tested rate that met the SLO
    price_per_hour: float | None
    cost_per_million_scores: float | None
    headline: Step
    steps: list[Step]

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON output, with the fields of the headline step at the top level."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        headline: dict[str, Any] = fields.pop("headline")
        for step in (headline, *fields["steps"]):
            del step["timeline"]
        return headline | {"warnings": self.collect_warnings()} | fields

    def collect_warnings(self) -> list[str]:
        step, warnings = self.headline, []
        limited_steps = [s for s in self.steps if s.generator.was_the_limit]
        if limited_steps:
            rates = ", ".join(f"{s.rate:,.0f}/s" if s.rate else "full speed" for s in limited_steps)
            delay_ms = max(s.generator.late_p99_ms for s in limited_steps)
            utilization = max(s.generator.cpu_share for s in limited_steps)
            warnings.append(
                f"The load generator was the limit at {rates}: it used up to {utilization:.0%} of a"
                f" core and ran {delay_ms:.1f} ms late at p99. The server may be faster; give the"
                " generator a dedicated core."
            )
        if (blocked_fraction := step.generator.share_waiting_for_a_connection) > 0.01:
            warnings.append(
                f"{blocked_fraction:.0%} of requests found all {self.connections} connections busy;"
                " their latency includes that wait. Unless the server was saturated,"
                " raise --connections."
            )
        if step.errors:
            counts = ", ".join(f"{name}: {count:,}" for name, count in step.errors_by_kind.items())
            example = f" The first error: {step.first_error}" if step.first_error else ""
            warnings.append(
                f"{step.errors:,} of {step.requests:,} requests failed ({counts}).{example}"
            )
        if step.requests < 100:
            warnings.append(f"{step.requests} requests are too few for a p99; raise --duration.")
        if step.server is None:
            warnings.append(
                "The server's metrics could not be read; pass their URL with --metrics."
            )
        elif abs(step.server.requests - (step.requests - step.errors)) > 0.05 * step.requests:
            warnings.append(
                f"The server's metrics cover {step.server.requests:,} requests, of"
                f" {step.requests:,} sent: it has other clients, or replicas that are missing from"
                " --metrics."
            )
        return warnings


def summarize_step(
    trace: Trace, load: Load, rows_per_request: int, server_times: ServerTimes | None
) -> Step:
    is_scored = trace.status == 200
    # Fast rejections would bias the percentiles down. A request with no response counts its wait.
    is_timed = is_scored | (trace.status == TIMED_OUT) | (trace.status == UNSENT)
    due_times, latencies_ms = (
        trace.due_times[is_timed],
        1000 * (trace.end_times - trace.due_times)[is_timed],
    )
    p50, p90, p95, p99, p999, max_ms = (
        np.percentile(latencies_ms, [50, 90, 95, 99, 99.9, 100], method="higher").tolist()
        if len(latencies_ms)
        else [None] * 6
    )
    throughput = int(is_scored.sum()) / float(trace.end_times[is_scored].max(initial=load.seconds))
    error_statuses, error_counts = np.unique(trace.status[~is_scored], return_counts=True)
    split_indices = np.searchsorted(
        due_times, np.linspace(0, load.seconds, _TIMELINE_INTERVAL_COUNT + 1)[1:-1]
    )
    intervals = zip(
        np.split(due_times, split_indices), np.split(latencies_ms, split_indices), strict=True
    )
    return Step(
        rate=load.rate,
        seconds=load.seconds,
        requests=len(is_scored),
        requests_per_second=throughput,
        rows_per_second=throughput * rows_per_request,
        errors=int(error_counts.sum()),
        errors_by_kind={
            _ERROR_NAMES.get(status, str(status)): int(count)
            for status, count in zip(error_statuses, error_counts, strict=True)
        },
        first_error=trace.first_error,
        p50_ms=p50,
        p90_ms=p90,
        p95_ms=p95,
        p99_ms=p99,
        p999_ms=p999,
        max_ms=max_ms,
        generator=_compute_generator_stats(trace, load, p99 or 0),
        server=server_times,
        timeline=[
            (float(times[0]), float(np.median(latencies)), float(latencies.max()))
            for times, latencies in intervals
            if len(times)
        ],
    )


def _compute_generator_stats(trace: Trace, load: Load, p99_ms: float) -> GeneratorStats:
    delay_p99_ms = 1000 * float(np.percentile(trace.scheduling_delays, 99)) if load.rate else 0.0
    blocked_fraction = trace.blocked_count / max(1, len(trace.due_times))
    # High utilization alone does not imply saturation: the generator wakes once per arrival while
    # it has spare CPU time, and handles several arrivals per wakeup otherwise.
    is_saturated = trace.cpu_utilization > _SATURATED_CPU_UTILIZATION and (
        load.rate is None or blocked_fraction > 0.01
    )
    is_delayed = delay_p99_ms > max(_MAX_DELAY_MS, _MAX_DELAY_FRACTION * p99_ms)
    return GeneratorStats(
        is_saturated or is_delayed, trace.cpu_utilization, delay_p99_ms, blocked_fraction
    )
