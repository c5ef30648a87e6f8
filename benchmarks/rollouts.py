"""Version swaps under load, as a client sees them: failures, wrong scores, latency and memory.

One worker on one core serves the reference model, and loads each new version on that same core.
Requests arrive at a fixed rate and are timed from when they were due. Steady and swapping phases
alternate, so that the machine's own noise falls on both.

With `--promote`, each swap publishes a held version, waits until it is loaded, and promotes it.
"""

import argparse
import asyncio
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter, sleep

import msgspec
import numpy as np

from benchmarks.launch import HOST, Endpoint, make_ctrserve_server, run_server, select_cores
from benchmarks.memory import measure_pss_mb
from benchmarks.reference import TRAFFIC, build_reference_run
from benchmarks.report import describe_machine, print_table
from benchmarks.work_directory import MODEL_NAME, add_work_option
from ctrserve.features.base_scorer import Scores
from ctrserve.models.run import Run
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from ctrserve.runtime.store.publishing import publish_version
from ctrserve.runtime.store.route_update import change_route

_CONNECTIONS, _BODIES, _PHASE_COUNT = 16, 64, 5


class _ScoreResponse(msgspec.Struct):
    version: int = 0
    scores: list[float] = []


class _Clients:
    """Odd versions must give `expected[1]`, and even ones `expected[0]`."""

    def __init__(
        self, endpoint: Endpoint, bodies: Sequence[bytes], expected: list[list[Scores]]
    ) -> None:
        self.phase = "warm-up"
        self.latencies: dict[str, list[float]] = defaultdict(list)
        self.failed = self.wrong = self.newest = 0
        self._endpoint, self._bodies, self._expected = endpoint, bodies, expected

    async def send_requests(self, first: int, start: float, rate: float) -> None:
        reader, writer = await asyncio.open_connection(HOST, self._endpoint.port)
        path = self._endpoint.path
        head = f"POST {path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: %d\r\n\r\n".encode()
        for number in range(first, 2**62, _CONNECTIONS):
            due, body_index = start + number / rate, number % len(self._bodies)
            await asyncio.sleep(due - perf_counter() - 0.001)  # timers are up to 1 ms late
            due = min(due, perf_counter())
            writer.write(head % len(self._bodies[body_index]) + self._bodies[body_index])
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(headers.rpartition(b"content-length:")[2].split()[0])
            response_body = msgspec.json.decode(
                await reader.readexactly(length), type=_ScoreResponse
            )
            self.latencies[self.phase].append(perf_counter() - due)
            self.newest = max(self.newest, response_body.version)
            if not response_body.version:
                self.failed += 1
            elif (
                np.abs(
                    self._expected[response_body.version % 2][body_index] - response_body.scores
                ).max()
                > 1e-5
            ):
                self.wrong += 1


async def _swap_versions(
    clients: _Clients,
    endpoint: Endpoint,
    model: Path,
    bundles: list[Path],
    options: argparse.Namespace,
) -> list[float]:
    """Returns the memory after each phase of swaps."""
    memory, number = [], 1
    async with asyncio.TaskGroup() as group:
        start = perf_counter() + 0.1
        tasks = [
            group.create_task(clients.send_requests(n, start, options.rate))
            for n in range(_CONNECTIONS)
        ]
        await asyncio.sleep(1)
        for _ in range(_PHASE_COUNT):
            clients.phase = "steady"
            await asyncio.sleep(4)
            clients.phase = "swapping"
            for _ in range(options.swaps // _PHASE_COUNT):
                number += 1
                await asyncio.to_thread(
                    _publish_version, bundles[number % 2], model, options.promote
                )
                if options.promote:
                    await asyncio.to_thread(_wait_until_loaded, endpoint, number)
                    await asyncio.to_thread(change_route, model, promote=number)
                async with asyncio.timeout(60):
                    while clients.newest < number:
                        await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)  # the oldest version is unloaded
            clients.phase = "reading memory"
            memory.append(await asyncio.to_thread(measure_pss_mb, endpoint))
            await asyncio.sleep(0.2)
        for task in tasks:
            task.cancel()
    return memory


def _publish_version(bundle: Path, model: Path, hold: bool) -> None:
    staging_directory = shutil.copytree(bundle, model / ".staged")
    write_manifest(staging_directory, msgspec.structs.replace(read_manifest(bundle), held=hold))
    publish_version(staging_directory, model)


def _wait_until_loaded(endpoint: Endpoint, number: int) -> None:
    deadline = perf_counter() + 60
    while perf_counter() < deadline:
        with closing(HTTPConnection(HOST, endpoint.port)) as connection:
            connection.request("GET", f"/v2/models/{MODEL_NAME}/versions/{number}/ready")
            if connection.getresponse().status == 200:
                return
        sleep(0.05)
    raise TimeoutError(f"version {number} was not loaded within 60 s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    parser.add_argument("--swaps", type=int, default=50)
    parser.add_argument("--promote", action="store_true", help="hold each version, then promote it")
    parser.add_argument("--rows", type=int, default=200, help="in each request")
    parser.add_argument("--rate", type=float, default=120, help="requests a second")
    add_work_option(parser)
    options = parser.parse_args()
    work = options.work
    runs = [
        work.prepare_run("dcn-v2-seed-1", lambda: build_reference_run(seed=1)),
        work.prepare_run("dcn-v2"),
    ]
    bundles = [work.prepare_store(run) / MODEL_NAME / "1" for run in runs]
    requests = TRAFFIC.generate_requests(_BODIES, options.rows, seed=1)
    expected = [[run.score(**request) for request in requests] for run in map(Run.load, runs)]
    bodies = [msgspec.json.encode(request) for request in requests]
    server_core, client_core = select_cores()
    with tempfile.TemporaryDirectory(dir=work.path) as store:
        model = Path(store, MODEL_NAME)
        _publish_version(bundles[1], model, hold=False)
        with run_server(make_ctrserve_server(Path(store)), server_core, bodies[0]) as endpoint:
            os.sched_setaffinity(0, {client_core})
            clients = _Clients(endpoint, bodies, expected)
            memory = asyncio.run(_swap_versions(clients, endpoint, model, bundles, options))

    def format_row(phase: str) -> list[str]:
        times = 1000 * np.array(clients.latencies[phase])
        return [
            phase,
            f"{len(times):,}",
            *(f"{q:.2f}" for q in np.quantile(times, [0.5, 0.99, 1])),
        ]

    title = f"{describe_machine()}. {options.rate:g} requests a second of {options.rows} rows."
    print_table(
        title,
        ["", "requests", "p50 ms", "p99 ms", "max ms"],
        map(format_row, ("steady", "swapping")),
    )
    print(
        f"{clients.newest - 1} swaps, {clients.failed} failed requests, {clients.wrong} wrong responses."
    )
    print("PSS in MB after each fifth of the swaps:", ", ".join(f"{mb:.0f}" for mb in memory))


if __name__ == "__main__":
    main()
