"""Clients that stay within the protocol but take as much of a worker as they can."""

import gzip
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Literal

import msgspec
import pyarrow as pa

from benchmarks.launch import HOST
from benchmarks.reference import TRAFFIC
from benchmarks.work_directory import MODEL_NAME

SLOW_MODEL, LIST_MODEL = "slow", "lists"

_MAX_ROWS, _MAX_BODY_BYTES = 100_000, 2**25 - 1024
_ARROW_HEADER = "content-type: application/vnd.apache.arrow.stream"
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class CarelessClient:
    name: str
    request: bytes
    connection_count: int = 1
    is_bulk: bool = False  # its requests are valid, so its throughput matters
    behavior: Literal["read", "never-read", "stall"] = "read"

    def send_one_request(self, port: int) -> str:
        with socket.create_connection((HOST, port), timeout=120) as connection:
            connection.sendall(self.request)
            return _read_status(connection)

    def send_requests(self, port: int, outcomes: Counter[str], stop: threading.Event) -> None:
        """Repeat the request until `stop` is set, and reconnect whenever the server closes."""
        while not stop.is_set():
            with (
                suppress(OSError, HTTPException),
                socket.create_connection((HOST, port), _POLL_SECONDS) as connection,
            ):
                while self._send_request(connection, stop):
                    if self.behavior != "never-read" and _wait_for_response(connection, stop):
                        outcomes[_read_status(connection)] += 1

    def _send_request(self, connection: socket.socket, stop: threading.Event) -> bool:
        unsent = memoryview(self.request)[: -1 if self.behavior == "stall" else None]
        connection.settimeout(_POLL_SECONDS)
        while unsent and not stop.is_set():
            with suppress(TimeoutError):
                unsent = unsent[connection.send(unsent) :]
        return not stop.is_set()


def _wait_for_response(connection: socket.socket, stop: threading.Event) -> bool:
    while not stop.is_set():
        with suppress(TimeoutError):
            connection.recv(1, socket.MSG_PEEK)
            return True
    return False


def _read_status(connection: socket.socket) -> str:
    connection.settimeout(120)
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return str(response.status)


def build_request(model: str, body: bytes, *headers: str, api_version: str = "v1") -> bytes:
    path = f"/{api_version}/models/{model}/{'score' if api_version == 'v1' else 'infer'}"
    lines = [f"POST {path} HTTP/1.1", f"host: {HOST}", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def _build_get_request(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nhost: {HOST}\r\n\r\n".encode()


def _fill_body(template: bytes) -> bytes:
    """Replace `%b` with as many zeros as the body limit allows."""
    return template % (b"0," * ((_MAX_BODY_BYTES - len(template)) // 2) + b"0")


def _build_columns_request(row_count: int, min_body_bytes: int = 0) -> bytes:
    table = TRAFFIC.generate_table(row_count, seed=2, integer_ids=True)
    body = msgspec.json.encode({"columns": table.to_pydict()})
    return build_request(MODEL_NAME, body.ljust(min_body_bytes))


def _build_arrow_request(row_count: int) -> bytes:
    table = TRAFFIC.generate_table(row_count, seed=2, integer_ids=True)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return build_request(MODEL_NAME, sink.getvalue().to_pybytes(), _ARROW_HEADER)


def _build_context_request(row_count: int) -> bytes:
    """Return a request whose parsed values are over 100 times its size."""
    (context,) = TRAFFIC.generate_rows(1, seed=2)
    del context["C1"]
    body = msgspec.json.encode({"context": context, "columns": {"C1": [0] * row_count}})
    return build_request(MODEL_NAME, body)


def build_careless_clients() -> Iterator[CarelessClient]:
    yield CarelessClient("100,001 rows", _build_columns_request(_MAX_ROWS + 1))
    pipelined = _build_get_request("/healthz") * 1000
    yield CarelessClient("pipelines and never reads", pipelined, behavior="never-read")
    zeros = build_request(MODEL_NAME, _fill_body(b'{"rows":[%b]}'))
    yield CarelessClient("32 MiB of zeros as rows", zeros)
    body = gzip.compress(_fill_body(b'{"inputs":[%b]}'))
    compressed = build_request(MODEL_NAME, body, "content-encoding: gzip", api_version="v2")
    yield CarelessClient("gzip of such a body", compressed)
    long_list = build_request(LIST_MODEL, _fill_body(b'{"context":{"tags":[%b]},"rows":[]}'))
    yield CarelessClient("a long list in the context", long_list)
    for name, build in [
        ("JSON", _build_columns_request),
        ("Arrow", _build_arrow_request),
        ("a context", _build_context_request),
    ]:
        yield CarelessClient(f"8 of 100,000 rows, {name}", build(_MAX_ROWS), 8, is_bulk=True)
    body = msgspec.json.encode(TRAFFIC.generate_requests(1, 500, seed=2)[0])
    yield CarelessClient("a busy slow model", build_request(SLOW_MODEL, body), 4, is_bulk=True)
    yield CarelessClient("stalled uploads", zeros, 12, behavior="stall")
    for path in ("/openapi.json", "/metrics", f"/v1/models/{MODEL_NAME}"):
        yield CarelessClient(f"{path} in a loop", _build_get_request(path), 8)


def build_largest_requests() -> Iterator[CarelessClient]:
    yield CarelessClient("100,000 rows, JSON", _build_columns_request(_MAX_ROWS, _MAX_BODY_BYTES))
    yield CarelessClient("100,000 rows, Arrow", _build_arrow_request(_MAX_ROWS))
