"""Careless clients, against a server in this process, whose memory and state a test can read."""

import asyncio
import gc
import gzip
import json
import shutil
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import uvicorn

from ctrserve import Scorer, create_app
from ctrserve.service.http import documentation
from ctrserve.service.http.connection import Connection
from ctrserve.service.pipeline import throttle
from ctrserve.service.pipeline.memory_budget import Claim
from tests.support.manual import CHECKOUT
from tests.support.servers import build_raw_request, read_response, wait_until

PATH = "/v1/models/ads/score"
ROW = json.loads((CHECKOUT / "tests/format-1/expected.json").read_bytes())["rows"][0]
SMALL_REQUEST = build_raw_request(PATH, {"rows": [ROW]})
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n"
MIB = 2**20


def make_body(row_count, padding_bytes=0):
    context = {name: value for name, value in ROW.items() if name != "ad"}
    body = json.dumps({"context": context, "columns": {"ad": [0] * row_count}})
    return body.encode() + b" " * padding_bytes


class ThreadServer:
    def __init__(self, app, protocol):
        self._app, self._listener = app, socket.create_server(("127.0.0.1", 0))
        self._address = self._listener.getsockname()
        config = uvicorn.Config(app, http=protocol, ws="none", log_config=None)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started)
        self.handler = self._server.lifespan.state["handler"]
        self.connections = self._server.server_state.connections
        return self

    def __exit__(self, *_error):
        self._server.should_exit = True
        self._thread.join()

    def connect(self):
        return socket.create_connection(self._address, timeout=60)

    def send_request(self, request):
        with self.connect() as connection, connection.makefile("rb") as stream:
            connection.sendall(request)
            return read_response(stream)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    shutil.copytree(CHECKOUT / "tests/format-1/fp32", store / "ads/1")
    return store


@pytest.fixture(scope="module")
def servers(store):
    """The connection class of `serve`, and plain uvicorn as it would run `create_app`."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                ThreadServer(create_app(store, memory_budget_mb=12, max_queue_ms=60_000), protocol)
            )
            for name, protocol in {"serve": Connection, "create_app": "httptools"}.items()
        }


@pytest.fixture(params=["serve", "create_app"])
def server(request, servers):
    server = servers[request.param]
    yield server
    wait_until(lambda: not server.connections and server.handler.budget.used_bytes == 0, 10)


only_serve = pytest.mark.parametrize("server", ["serve"], indirect=True)


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_status"),
    [
        (PATH, make_body(100_001, 4 * MIB), [], 413),
        (PATH, b'{"rows":[{"unknown":1}]}' + b" " * 4 * MIB, [], 422),
        (PATH, b'{"rows":[{"unknown":1}]}' + b" " * (MIB - 100), [], 422),
        ("/v1/models/none/score", b" " * 4 * MIB, [], 404),
        ("/v2/models/ads/infer", gzip.compress(b" " * 4 * MIB), ["content-encoding: gzip"], 400),
    ],
    ids=["rows", "name", "name, inline", "model", "gzip"],
)
def test_rejected_body_is_freed_without_garbage_collection(
    server, path, body, headers, expected_status
):
    request = build_raw_request(path, body, *headers)
    server.send_request(request)  # fills the caches
    gc.disable()
    tracemalloc.start()
    try:
        assert server.send_request(request)[0] == expected_status
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < MIB / 2, 5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_body_is_freed_before_its_rows_are_scored(server, monkeypatch):
    request, traced_sizes = build_raw_request(PATH, make_body(3000, 9 * MIB)), []
    compute_logits = Scorer.compute_logits

    def record_traced_size(*arguments):
        traced_sizes.append(tracemalloc.get_traced_memory()[0])
        return compute_logits(*arguments)

    monkeypatch.setattr(Scorer, "compute_logits", record_traced_size)
    tracemalloc.start()
    try:
        assert server.send_request(request)[0] == 200
    finally:
        tracemalloc.stop()
    assert traced_sizes[-1] < 4 * MIB


@only_serve
def test_upload_through_app_is_not_read_while_it_waits_for_memory(server, monkeypatch):
    monkeypatch.setattr(Claim, "acquire", lambda *_: False)
    request = build_raw_request(f"{PATH}?through=fastapi", make_body(1, 31 * MIB))
    with server.connect() as connection:
        connection.settimeout(1)
        with pytest.raises(TimeoutError):
            connection.sendall(request)
        (protocol,) = server.connections
        assert len(protocol.cycle.body) < MIB
        (task,) = protocol.tasks
        protocol.loop.call_soon_threadsafe(task.cancel)


@pytest.mark.parametrize("path", [PATH, f"{PATH}?through=fastapi"])
def test_large_requests_wait_for_memory_while_small_ones_are_scored(server, path):
    request = build_raw_request(path, make_body(3000, 9 * MIB))
    with ThreadPoolExecutor(6) as pool:
        futures, max_used_bytes = [pool.submit(server.send_request, request) for _ in range(6)], 0
        while not all(future.done() for future in futures):
            assert server.send_request(SMALL_REQUEST)[0] == 200
            max_used_bytes = max(max_used_bytes, server.handler.budget.used_bytes)
    assert [len(future.result()[1]["scores"]) for future in futures] == [3000] * 6
    assert max_used_bytes < 40 * MIB


def test_stalled_uploads_do_not_block_large_request(server):
    request = build_raw_request(PATH, make_body(2, 3 * MIB))
    with ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(2)]
        for count, connection in enumerate(connections, 1):
            connection.sendall(request[:-1])
            wait_until(lambda count=count: server.handler.budget.used_bytes >= count * 3 * MIB, 10)
        assert server.send_request(request)[0] == 200
        status, response = read_response(stack.enter_context(connections[0].makefile("rb")))
        assert (status, "stalled" in response["error"]) == (408, True)


@only_serve
def test_client_that_reads_large_response_is_not_stalled(server):
    with server.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        (protocol,) = wait_until(lambda: list(server.connections))
        protocol.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16
        )
        connection.sendall(build_raw_request(PATH, make_body(100_000)))
        wait_until(lambda: protocol.flow.write_paused)
        share = wait_until(
            lambda: next((s for s in server.handler.budget.shares if s.transferring_claims), None)
        )
        (initial_progress,) = share.transferring_claims.values()
        with connection.makefile("rb") as stream:
            stream.read(MIB // 2)
        protocol.loop.call_soon_threadsafe(protocol.enforce_timeouts, 0)
        wait_until(lambda: initial_progress not in list(share.transferring_claims.values()), 10)
        assert protocol.flow.write_paused


def test_compressed_body_is_scored_in_every_size_class(server):
    inputs = [{"name": name, "datatype": "BYTES", "shape": [1], "data": ["1"]} for name in ROW]
    responses = [
        server.send_request(
            build_raw_request(
                "/v2/models/ads/infer",
                gzip.compress(json.dumps({"inputs": inputs}).encode() + b" " * size, 1),
                "content-encoding: gzip",
            )
        )
        for size in (0, 2 * MIB, 9 * MIB, 32 * MIB)
    ]
    assert [status for status, _ in responses] == [200, 200, 200, 413]
    assert responses[0] == responses[1] == responses[2]
    assert str(32 * MIB) in responses[3][1]["error"]


@only_serve
def test_client_that_pipelines_and_never_reads_is_paused(server):
    with server.connect() as connection:
        connection.sendall(HEALTH_REQUEST)
        connection.recv(1)
        (protocol,) = server.connections
        protocol.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )
        connection.settimeout(0.2)
        while not protocol.flow.write_paused:
            with suppress(TimeoutError):
                connection.sendall(HEALTH_REQUEST * 10_000)
            assert len(protocol.pipeline) < 120
        assert 0 < server.handler.budget.used_bytes < MIB
        assert server.send_request(SMALL_REQUEST)[0] == 200


@only_serve
def test_long_pipeline_is_answered_in_order(server):
    row_counts = [1, 2, 20_000, 3] + [1, 300] * 50
    requests = [build_raw_request(PATH, make_body(count)) + HEALTH_REQUEST for count in row_counts]
    with server.connect() as connection, connection.makefile("rb") as stream:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(connection.sendall, b"".join(requests))
            bodies = [read_response(stream)[1] for _ in range(2 * len(requests))]
        assert [len(body["scores"]) for body in bodies[::2]] == row_counts
        assert bodies[1::2] == [{"status": "ok"}] * len(requests)


@only_serve
@pytest.mark.parametrize("path", [PATH, f"{PATH}?through=fastapi"])
@pytest.mark.parametrize("row_counts", [[1], [9000], [9000, 9000]])
def test_half_closed_client_gets_its_responses(server, path, row_counts):
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(build_raw_request(path, make_body(n)) for n in row_counts))
        connection.shutdown(socket.SHUT_WR)
        for row_count in row_counts:
            assert stream.peek(1)[:1] == b"H"
            assert len(read_response(stream)[1]["scores"]) == row_count
        assert stream.read() == b""


@only_serve
def test_repeated_head_is_not_mistaken_for_whole_request(server):
    expected = server.send_request(SMALL_REQUEST)
    with server.connect() as connection, connection.makefile("rb") as stream:
        for data, response_count in [
            (SMALL_REQUEST, 1),
            (SMALL_REQUEST * 2, 2),
            (SMALL_REQUEST + SMALL_REQUEST[:-5], 1),
            (SMALL_REQUEST[-5:], 1),
            (SMALL_REQUEST, 1),
        ]:
            connection.sendall(data)
            assert [read_response(stream) for _ in range(response_count)] == [
                expected
            ] * response_count
    closing_request = build_raw_request(PATH, {"rows": [ROW]}, "connection: close")
    for _ in range(2):
        with server.connect() as connection, connection.makefile("rb") as stream:
            connection.sendall(closing_request)
            assert (read_response(stream), stream.read()) == (expected, b"")


def test_timeout_and_probe_are_answered_while_slow_batch_runs(server, monkeypatch):
    version = server.handler.model_manager.get_watcher("ads").model.live
    may_finish, compute_logits = threading.Event(), Scorer.compute_logits
    monkeypatch.setattr(version, "min_batch_seconds", 0.4)
    monkeypatch.setattr(
        Scorer, "compute_logits", lambda *args: may_finish.wait(60) and compute_logits(*args)
    )
    try:
        request = build_raw_request(PATH, {"rows": [ROW], "timeout_ms": 50})
        assert server.send_request(request)[0] == 504
        assert server.send_request(HEALTH_REQUEST)[0] == 200
    finally:
        may_finish.set()


def test_openapi_document_is_built_once(server, monkeypatch):
    request = HEALTH_REQUEST.replace(b"/healthz", b"/openapi.json")
    expected = server.send_request(request)
    monkeypatch.delattr(documentation, "add_model_operations")
    assert server.send_request(request) == expected
    assert PATH in expected[1]["paths"]


def test_throttle_pauses_for_three_times_the_work(monkeypatch):
    clock, pauses = iter([0, 0.01, 1, 1.02]), []
    monkeypatch.setattr(throttle, "perf_counter", lambda: next(clock))

    async def run_two_blocks():
        shared_throttle, loop = throttle.Throttle(), asyncio.get_running_loop()
        loop.call_later = lambda seconds, release: (pauses.append(seconds), loop.call_soon(release))

        async def run_block():
            async with shared_throttle:
                await asyncio.sleep(0)

        await asyncio.gather(run_block(), run_block())

    asyncio.run(run_two_blocks())
    assert pauses == pytest.approx([0.03, 0.06])
