"""Servers on loopback, each pinned to one core, and stopped however the benchmark ends."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path

import msgspec
import numpy as np
import psutil  # type: ignore[import-untyped]
from numpy.typing import NDArray

from benchmarks import CHECKOUT
from benchmarks.peers.settings import VARIABLE, Settings
from benchmarks.work_directory import MODEL_NAME, WorkDirectory
from benchmarks.workloads import Tuning, get_precision

HOST = "127.0.0.1"
JSON = {"Content-Type": "application/json"}
# The length of the JSON before Triton's binary tensors. At 0, the body is the one input's bytes.
_TRITON_HEADER = "Inference-Header-Content-Length"
_START_TIMEOUT_SECONDS, _STOP_TIMEOUT_SECONDS = 120, 10


class BenchmarkError(Exception):
    """A server did not start, or gave a response that invalidates its timing."""


class _ScoreResponse(msgspec.Struct):
    scores: list[float]


@dataclass(frozen=True)
class Endpoint:
    port: int
    path: str
    headers: Mapping[str, str] = field(default_factory=JSON.copy)

    def connect(self) -> HTTPConnection:
        return HTTPConnection(HOST, self.port, timeout=60)

    def post(self, connection: HTTPConnection, body: bytes) -> tuple[HTTPResponse, bytes]:
        connection.request("POST", self.path, body, self.headers)
        response = connection.getresponse()
        response_body = response.read()
        if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
            raise ConnectionError("the server is not ready")
        if response.status != HTTPStatus.OK:
            raise BenchmarkError(f"{self.path} returned {response.status}: {response_body[:200]!r}")
        return response, response_body

    def score(self, body: bytes) -> NDArray[np.floating]:
        with closing(self.connect()) as connection:
            response, response_body = self.post(connection, body)
        if json_length := response.getheader(_TRITON_HEADER):
            return np.frombuffer(response_body[int(json_length) :], np.float32)
        return np.array(msgspec.json.decode(response_body, type=_ScoreResponse).scores)


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    command: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


def make_ctrserve_server(store: Path) -> Server:
    port = find_free_port()
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    endpoint = Endpoint(port, f"/v1/models/{MODEL_NAME}/score")
    return Server(endpoint, [sys.executable, "-m", "ctrserve", "serve", store, *options])


def make_named_server(name: str, variant: str, tuning: Tuning, work: WorkDirectory) -> Server:
    """One of `workloads.SERVERS`, with all that it needs made."""
    program, _, mode = name.partition("-")
    if program == "ctrserve":
        return make_ctrserve_server(
            work.prepare_store(work.prepare_run(variant), get_precision(name))
        )
    port = find_free_port()
    model_directory = work.prepare_baseline_model(variant)
    settings = Settings(str(model_directory), get_precision(name), port, mode == "tensors", *tuning)
    python = Path(sys.executable) if program == "plain" else work.prepare_peer_python(program)
    environment = {VARIABLE: json.dumps(settings)}
    endpoint = Endpoint(port, "/score")
    if program == "triton":
        endpoint = Endpoint(port, "/v2/models/score/infer", {_TRITON_HEADER: "0"})
    if program == "mosec":
        environment |= {"MOSEC_ADDRESS": HOST, "MOSEC_PORT": str(port), "MOSEC_LOG_LEVEL": "error"}
    return Server(endpoint, [python, "-m", f"benchmarks.peers.{program}_service"], environment)


def make_other_server(name: str, variant: str, checkout: Path, work: WorkDirectory) -> Server:
    """The ctrserve server `name`, run from another checkout."""
    store = work.prepare_other_store(checkout, variant, get_precision(name))
    return replace(make_ctrserve_server(store), environment={"PYTHONPATH": str(checkout)})


def select_cores() -> tuple[int, int]:
    """The server's core and the client's."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise BenchmarkError("this needs two cores: one for the server and one for its client")
    return allowed[0], allowed[1]


def pin_to_core(core: int | None, command: Sequence[str | Path]) -> list[str | Path]:
    """The command on `core` if given, and stopped by the kernel if this process is killed outright."""
    pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
    return ["setpriv", "--pdeathsig", "TERM", *pinning, *command]


@contextmanager
def run_server(server: Server, core: int | None, probe: bytes) -> Iterator[Endpoint]:
    """Start the server, and wait until it scores `probe`."""
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: sys.exit(128 + number))
    inherited = {
        name: text for name, text in os.environ.items() if not name.startswith("CTRSERVE_")
    }
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log:
        process = subprocess.Popen(
            pin_to_core(core, server.command),
            cwd=directory,
            env={
                **inherited,
                "PYTHONPATH": str(CHECKOUT),
                "TMPDIR": directory,
                **server.environment,
            },
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            _wait_until_scoring(process, server.endpoint, probe, Path(log.name))
            if core is not None:
                _check_confinement(psutil.Process(process.pid), core)
            yield server.endpoint
        finally:
            _stop_process(process)


def _wait_until_scoring(
    process: subprocess.Popen[bytes], endpoint: Endpoint, probe: bytes, log: Path
) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        try:
            endpoint.score(probe)
            return
        except (OSError, HTTPException) as error:
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise BenchmarkError(f"a server did not start ({error}):\n{tail}") from error
        time.sleep(0.05)


def _check_confinement(root: psutil.Process, core: int) -> None:
    """A library may move its threads to other cores, or listen where it was not told to."""
    for process in [root, *root.children(recursive=True)]:
        if any(os.sched_getaffinity(thread.id) != {core} for thread in process.threads()):
            raise BenchmarkError(f"{process.name()} has a thread that is not pinned to core {core}")
        for listener in process.net_connections():
            if listener.status == psutil.CONN_LISTEN and listener.laddr[:1] != (HOST,):
                raise BenchmarkError(f"{process.name()} listens on {listener.laddr}")


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
