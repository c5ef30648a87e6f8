"""The reference model over HTTP: `--device cuda` beside CPU workers on the same host."""

import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import CHECKOUT
from benchmarks.launch import HOST, Endpoint, Server, find_free_port, run_server
from benchmarks.traffic import Traffic
from benchmarks.wrk import run_round, write_bodies
from ctrserve.features.base_scorer import Scores
from ctrserve.models.run import Run
from ctrserve.runtime.cpu_limits import count_usable_cpus

_ROWS_PER_REQUEST, _REQUEST_COUNT = 200, 40
# Of the usable CPUs. On 16, these are 12 CPU workers, 3 threads of wrk and 96 connections.
_WORKER_FRACTION, _CLIENT_THREAD_FRACTION, _CONNECTIONS_PER_CPU = 0.75, 0.2, 6


class HttpResult(msgspec.Struct):
    requests_per_second: float
    loaded_p99_ms: float
    lone_p50_ms: float
    score_error: float  # the maximum, over requests that were sent during the load


def count_cpu_workers() -> int:
    return max(1, int(_WORKER_FRACTION * count_usable_cpus()))


def make_server(bundle: Path, options: Sequence[str], *, emulated: bool = False) -> Server:
    port, model_directory = find_free_port(), bundle.parent
    module = "benchmarks.emulated_cuda_cli" if emulated else "ctrserve"
    command = [sys.executable, "-m", module, "serve", str(model_directory.parent), *options]
    command.append("--max-queue-ms=30000")  # a slow host must queue the load, not reject it
    python_path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return Server(
        Endpoint(port, f"/v1/models/{model_directory.name}/score"),
        [*command, f"--host={HOST}", f"--port={port}", "--drain-seconds=0"],
        {"PYTHONPATH": python_path},
    )


def measure_servers(
    servers: dict[str, Server], run: Run, traffic: Traffic, seconds: int, directory: Path
) -> dict[str, HttpResult]:
    requests = traffic.generate_requests(_REQUEST_COUNT, _ROWS_PER_REQUEST, 1)
    expected = {json.dumps(request).encode(): run.score(**request) for request in requests}
    write_bodies(directory / "bodies", expected)
    results = {}
    for name, server in servers.items():
        with run_server(server, None, next(iter(expected))) as endpoint:
            results[name] = _measure_endpoint(endpoint, directory / "bodies", expected, seconds)
    return results


def _measure_endpoint(
    endpoint: Endpoint, bodies: Path, expected: dict[bytes, Scores], seconds: int
) -> HttpResult:
    connections = _CONNECTIONS_PER_CPU * count_usable_cpus()
    threads = max(1, int(_CLIENT_THREAD_FRACTION * count_usable_cpus()))
    errors = []
    with ThreadPoolExecutor(1) as executor:  # this round also warms the server up
        load = executor.submit(run_round, endpoint, bodies, connections, 1, None, threads)
        for body, scores in cycle(expected.items()):
            errors.append(np.abs(endpoint.score(body) - scores).max())
            if load.done():
                break
        load.result()
    loaded = run_round(endpoint, bodies, connections, seconds, None, threads)
    lone = run_round(endpoint, bodies, 1, 1, None)
    return HttpResult(loaded.rate, loaded.p99_ms, lone.p50_ms, float(np.max(errors)))
