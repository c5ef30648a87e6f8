"""A fixed-size pool of keep-alive connections, each with at most one request in flight."""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from time import perf_counter
from typing import cast

import httptools

from ctrserve.common.errors import UserError
from ctrserve.loadtest.target import Address, parse_error_message

# Pseudo-statuses of requests that received no HTTP response.
CONNECTION_LOST, TIMED_OUT, UNSENT = -1, -2, -3

_RECONNECT_DELAY_SECONDS = 0.05
_BACKOFF_SECONDS = 1.0  # the Retry-After of the server's 429 response
_NO_REQUEST = -1
_OK, _TOO_MANY_REQUESTS = HTTPStatus.OK.value, HTTPStatus.TOO_MANY_REQUESTS.value


class ConnectionPool:
    """Calls `on_complete(request_index, status)` per request, and `on_idle()` per freed connection.

    Connections are used round-robin, so that the load reaches every worker that holds one.
    """

    def __init__(
        self,
        address: Address,
        timeout_seconds: float,
        on_complete: Callable[[int, int], None],
        on_idle: Callable[[], None],
        *,
        use_backoff: bool,
    ) -> None:
        self._address, self._timeout_seconds = address, timeout_seconds
        self.on_complete, self._on_idle, self.use_backoff = on_complete, on_idle, use_backoff
        self.idle: deque[_Connection] = deque()
        self.busy: set[_Connection] = set()
        self.connections: set[_Connection] = set()
        self.first_error = ""
        self._reconnect_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def open_connections(self, connection_count: int) -> None:
        try:
            for _ in range(connection_count):
                await self._open_connection()
        except OSError as error:
            raise UserError(
                f"cannot open {connection_count} connections to {self._address.authority}:"
                f" {error.strerror or 'no response'}"
            ) from None

    def send_request(self, request_index: int, request: bytes) -> None:
        connection = self.idle.popleft()
        self.busy.add(connection)
        connection.request_index, connection.send_time = request_index, perf_counter()
        connection.transport.write(request)

    def release_connection(self, connection: _Connection) -> None:
        if not connection.transport.is_closing():
            self.idle.append(connection)
            self._on_idle()

    def abort_timed_out_requests(self) -> None:
        min_send_time = perf_counter() - self._timeout_seconds
        for connection in [c for c in self.busy if c.send_time < min_send_time]:
            connection.complete_request(TIMED_OUT)
            connection.transport.abort()

    def close_connections(self) -> None:
        self._is_closed = True
        for task in self._reconnect_tasks:
            task.cancel()
        for connection in self.connections:
            connection.transport.abort()

    def replace_connection(self, connection: _Connection) -> None:
        self.connections.discard(connection)
        if connection in self.idle:
            self.idle.remove(connection)
        if not self._is_closed:
            task = asyncio.create_task(self._open_connection_with_retries())
            self._reconnect_tasks.add(task)
            task.add_done_callback(self._reconnect_tasks.discard)

    async def _open_connection(self) -> None:
        address = self._address
        async with asyncio.timeout(self._timeout_seconds):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self), address.host, address.port, ssl=address.ssl_context
            )
        self.release_connection(connection)

    async def _open_connection_with_retries(self) -> None:
        while True:
            try:
                await self._open_connection()
            except OSError:
                await asyncio.sleep(_RECONNECT_DELAY_SECONDS)
            else:
                return


class _Connection(asyncio.Protocol):
    request_index, send_time = _NO_REQUEST, 0.0

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.connections.add(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != _OK and not self._pool.first_error:
            self._pool.first_error = parse_error_message(body)

    def on_message_complete(self) -> None:
        had_request = self.request_index != _NO_REQUEST
        status, pool = self._parser.get_status_code(), self._pool
        self.complete_request(status)
        if not (had_request and self._parser.should_keep_alive()):
            self.transport.abort()
        elif status == _TOO_MANY_REQUESTS and pool.use_backoff:
            asyncio.get_running_loop().call_later(_BACKOFF_SECONDS, pool.release_connection, self)
        else:
            pool.release_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.complete_request(CONNECTION_LOST)
        self._pool.replace_connection(self)

    def complete_request(self, status: int) -> None:
        request_index, self.request_index = self.request_index, _NO_REQUEST
        if request_index != _NO_REQUEST:
            self._pool.busy.remove(self)
            self._pool.on_complete(request_index, status)
