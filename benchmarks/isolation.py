"""What one careless client takes of a worker's memory, and of another client's one-row requests."""

import argparse
import os
import re
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import CHECKOUT
from benchmarks.careless_clients import (
    LIST_MODEL,
    SLOW_MODEL,
    CarelessClient,
    build_careless_clients,
    build_largest_requests,
    build_request,
)
from benchmarks.launch import HOST, Endpoint, make_ctrserve_server, run_server, select_cores
from benchmarks.memory import list_workers
from benchmarks.reference import TRAFFIC
from benchmarks.report import describe_machine, log_progress, print_table
from benchmarks.work_directory import MODEL_NAME, WorkDirectory, add_work_option
from ctrserve.loadtest.generator import Load, generate_load
from ctrserve.loadtest.target import Address

_SETTLE_SECONDS = 3  # for queued work to end and memory to be released
_MEMORY_CAP_MB = 2**30 / 1e6


class _Worker:
    """Memory growth is measured from the worker's first idle state, so that leaks accumulate."""

    def __init__(self, endpoint: Endpoint) -> None:
        (self.process,) = list_workers(endpoint)
        self.endpoint, self._directory = endpoint, Path(f"/proc/{self.process.pid}")
        self.initial_mb = self.read_memory_mb("VmRSS")

    def read_memory_mb(self, field: str) -> float:
        status = (self._directory / "status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6

    def reset_peak_memory(self) -> None:
        (self._directory / "clear_refs").write_text("5")

    def count_scored_rows(self) -> float:
        with closing(self.endpoint.connect()) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read()
        return sum(map(float, re.findall(rb"^ctrserve_rows_total\S+ (\S+)", text, re.MULTILINE)))


@contextmanager
def _run_client(client: CarelessClient, port: int) -> Iterator[Counter[str]]:
    outcomes, stop_event = Counter[str](), threading.Event()
    threads = [
        threading.Thread(target=client.send_requests, args=(port, outcomes, stop_event))
        for _ in range(client.connection_count)
    ]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def _measure_client(
    client: CarelessClient, worker: _Worker, requests: list[bytes], load: Load
) -> list[str]:
    endpoint, throughput_text = worker.endpoint, ""
    address = Address(f"http://{HOST}:{endpoint.port}{endpoint.path}")
    worker.reset_peak_memory()
    with _run_client(client, endpoint.port) as outcomes:
        if client.is_bulk:  # first alone, for reference
            time.sleep(_SETTLE_SECONDS)
            initial_rows, started_at = worker.count_scored_rows(), time.monotonic()
            time.sleep(load.seconds / 2)
            middle_rows, middle_at = worker.count_scored_rows(), time.monotonic()
        trace = generate_load(address, requests, load)
        is_served = trace.status == HTTPStatus.OK
        if client.is_bulk:
            bulk_rows = worker.count_scored_rows() - middle_rows - is_served.sum()
            rate_alone = (middle_rows - initial_rows) / (middle_at - started_at)
            rate = bulk_rows / (time.monotonic() - middle_at)
            throughput_text = f"{rate / rate_alone:.0%}" if rate_alone else "too short a run"
    time.sleep(_SETTLE_SECONDS)
    return [
        client.name,
        ", ".join(f"{count:,} of {outcome}" for outcome, count in sorted(outcomes.items())),
        *(f"{worker.read_memory_mb(f) - worker.initial_mb:.0f}" for f in ("VmHWM", "VmRSS")),
        f"{is_served.mean():.1%}",
        f"{1000 * np.quantile(trace.end_times - trace.due_times, 0.99):.1f}",
        throughput_text,
    ]


def _measure_largest_requests(worker: _Worker) -> Iterator[list[str]]:
    """Sum the RSS of all processes. A cgroup would count their shared pages only once."""
    supervisor = worker.process.parent()
    other_processes = {supervisor, *supervisor.children()} - {worker.process}
    other_mb = sum(process.memory_info().rss for process in other_processes) / 1e6
    for client in build_largest_requests():
        worker.reset_peak_memory()
        status = client.send_one_request(worker.endpoint.port)
        peak_mb = worker.read_memory_mb("VmHWM") + other_mb
        is_within_cap = status == "200" and peak_mb < _MEMORY_CAP_MB
        size_text = f"{len(client.request) / 2**20:.1f}"
        yield [client.name, size_text, status, f"{peak_mb:.0f}", "yes" if is_within_cap else "no"]


def _copy_models(work: WorkDirectory, store: Path) -> None:
    for name, variant in [(MODEL_NAME, "dcn-v2"), (SLOW_MODEL, "xdeepfm")]:
        shutil.copytree(work.prepare_store(work.prepare_run(variant)) / MODEL_NAME, store / name)
    shutil.copytree(CHECKOUT / "tests/format-1/fp32", store / LIST_MODEL / "1")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.isolation", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each careless client")
    parser.add_argument("--rate", type=float, default=100, help="one-row requests a second")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the clients' names")
    add_work_option(parser)
    options = parser.parse_args()
    bodies = list(map(msgspec.json.encode, TRAFFIC.generate_requests(1000, 1, seed=1)))
    requests = [build_request(MODEL_NAME, body) for body in bodies]
    load = Load(rate=options.rate, seconds=options.seconds, connections=32, timeout=10)
    server_core, client_core = select_cores()
    with tempfile.TemporaryDirectory() as store:
        _copy_models(options.work, Path(store))
        with run_server(make_ctrserve_server(Path(store)), server_core, bodies[0]) as endpoint:
            os.sched_setaffinity(0, {client_core})
            worker, rows = _Worker(endpoint), []
            for client in build_careless_clients():
                if re.search(options.only, client.name):
                    rows.append(_measure_client(client, worker, requests, load))
                    log_progress(" | ".join(rows[-1]))
            largest_rows = list(_measure_largest_requests(worker))
    header = ["careless client", "its responses", "peak growth, MB", "final growth, MB"]
    header += ["one-row requests served", "their p99, ms", "bulk throughput, of that alone"]
    title = f"{describe_machine()}. {options.seconds:g} s each, beside {options.rate:g} requests/s."
    print_table(title, header, rows)
    header = ["request", "MiB", "status", "peak RSS of all processes, MB", "within 1 GiB"]
    print_table("The largest legal requests.", header, largest_rows)
    if any(row[-1] == "no" for row in largest_rows):
        raise SystemExit("a legal request was not served within 1 GiB")


if __name__ == "__main__":
    main()
