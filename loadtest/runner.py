"""A load test: fixed rates, a closed loop, or a search for the highest rate that meets an SLO."""

import logging
import math
from collections.abc import Callable, Sequence

from ctrserve.common.errors import UserError
from ctrserve.data.files.source import Data
from ctrserve.loadtest.generator import Load, generate_load
from ctrserve.loadtest.payloads import BODY_ENCODERS, build_bodies, build_http_request
from ctrserve.loadtest.results import Report, Step, summarize_step
from ctrserve.loadtest.server_metrics import compute_server_times, fetch_histograms
from ctrserve.loadtest.target import Address, Target

_MAX_REQUESTS = 50_000_000  # per step; each takes about 100 bytes to record and summarize
_MAX_ROWS, _MAX_CONNECTIONS, _MAX_SECONDS = 1_000_000, 10_000, 3600
_MAX_SEARCH_STEPS, _SEARCH_TOLERANCE = 8, 0.05

_logger = logging.getLogger(__name__)


def run_loadtest(
    url: str,
    data: Data,
    *,
    rate: float | Sequence[float] | None = None,
    rows: int = 1,
    duration: float = 10.0,
    slo_p99_ms: float | None = None,
    price_per_hour: float | None = None,
    connections: int = 64,
    timeout: float = 10.0,
    format: str | None = None,
    api_key: str = "",
    metrics: Sequence[str] = (),
) -> Report:
    """Send a file's rows to a scoring URL. Keywords are the options of `ctrserve loadtest`.

    It runs its own event loop, so from async code call it through `asyncio.to_thread`.
    """
    rates = [] if rate is None else list(rate) if isinstance(rate, Sequence) else [rate]
    _validate_option("duration", duration, _MAX_SECONDS)
    _validate_option("timeout", timeout, _MAX_SECONDS)
    _validate_option("rows", rows, _MAX_ROWS)
    _validate_option("connections", connections, _MAX_CONNECTIONS)
    _validate_option("slo-p99-ms", slo_p99_ms)
    _validate_option("price-per-hour", price_per_hour)
    for step_rate in rates:
        _validate_option("rate", step_rate, _MAX_REQUESTS / duration)
    metrics_addresses = [Address(metrics_url) for metrics_url in metrics]
    target = Target(url, api_key)
    metrics_addresses = metrics_addresses or [Address(target.metrics_url)]
    format = format or next(iter(BODY_ENCODERS[target.api_version]))
    bodies = build_bodies(target, data, rows, format)
    # Fail early with the server's error message if it rejects these requests.
    target.address.fetch_content(
        target.address.path, target.headers | bodies[0].headers, bodies[0].content
    )
    requests = [build_http_request(target, body) for body in bodies]

    def run_step(rate: float | None) -> Step:
        _logger.info(
            "%s for %g s", f"{rate:,.1f} requests per second" if rate else "Full speed", duration
        )
        load = Load(rate=rate, seconds=duration, connections=connections, timeout=timeout)
        before = fetch_histograms(metrics_addresses, target)
        trace = generate_load(target.address, requests, load)
        server_times = compute_server_times(before, fetch_histograms(metrics_addresses, target))
        return summarize_step(trace, load, rows, server_times)

    steps = [run_step(step_rate) for step_rate in sorted(rates)] or [run_step(None)]
    best_step = None if slo_p99_ms is None else find_max_rate_step(steps, slo_p99_ms, run_step)
    headline = best_step or steps[-1]
    cost = None
    if price_per_hour and headline.rows_per_second and (best_step or slo_p99_ms is None):
        cost = price_per_hour / (3600 * headline.rows_per_second) * 1e6
    return Report(
        url=url,
        model=target.model_name,
        version=target.model.version,
        kind=target.model.kind,
        precision=target.model.precision,
        device=target.model.device,
        format=format,
        rows=rows,
        connections=connections,
        slo_p99_ms=slo_p99_ms,
        max_rate=best_step.rate if best_step else None,
        price_per_hour=price_per_hour,
        cost_per_million_scores=cost,
        headline=headline,
        steps=sorted(steps, key=lambda step: step.rate or math.inf),
    )


def find_max_rate_step(
    steps: list[Step], slo_p99_ms: float, run_step: Callable[[float], Step]
) -> Step | None:
    """Append to `steps` by bisection, and return the highest-rate step that meets the SLO.

    The upper bound is the highest rate in `steps`, or the closed-loop throughput.
    """
    best_step = next((s for s in reversed(steps) if s.rate and s.meets_slo(slo_p99_ms)), None)
    low = best_step.rate if best_step and best_step.rate else 0.0
    tested_rates = (step.rate or step.requests_per_second for step in steps)
    high = min((rate for rate in tested_rates if rate > low), default=low)
    for _ in range(_MAX_SEARCH_STEPS):
        if high - low <= _SEARCH_TOLERANCE * high:
            break
        rate = (low + high) / 2
        steps.append(run_step(rate))
        if steps[-1].meets_slo(slo_p99_ms):
            best_step, low = steps[-1], rate
        else:
            high = rate
    return best_step


def _validate_option(option: str, value: float | None, max_value: float = 1e12) -> None:
    if value is not None and not 0 < value <= max_value:
        raise UserError(f"--{option} must be above 0 and at most {max_value:,.0f}, got {value}")
