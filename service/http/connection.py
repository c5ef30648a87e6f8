"""One client connection: the limits on what it sends, and the fast path for scoring.

On the fast path a request goes from the parser to the `RequestHandler` with no ASGI task or routing,
and its response is one write. All other requests go through uvicorn to the FastAPI app.
"""

import asyncio
from time import monotonic, time
from typing import Any

import httptools

from ctrserve.service.errors import (
    MalformedRequestError,
    ReceiveTimeoutError,
    RequestError,
    RequestTooLargeError,
)
from ctrserve.service.http.buffered_protocol import SLICE_BYTES, BufferedProtocol
from ctrserve.service.http.exchange import ScoringHead, ScoringRoute, parse_scoring_head
from ctrserve.service.http.fast_path import (
    MAX_URL_BYTES,
    FastPathCycle,
    match_scoring_route,
    serialize_head,
)
from ctrserve.service.http.half_close import ProbingTransport
from ctrserve.service.http.messages import HttpResponse, build_error_response, check_api_key
from ctrserve.service.pipeline.decoding import clear_tracebacks

_MAX_HEADER_BYTES = 65_536
_KEEP_ALIVE_SECONDS = 620  # above the 60 to 600 s of load balancers, so that they close first
# Closing a socket with unread data resets the connection, and the client then loses the response.
_LINGER_SECONDS = 2.0
_MAX_CACHED_HEADS = 1024
_IDLE, _HEAD, _BODY, _CLOSING = range(4)


class Connection(BufferedProtocol):
    cycle: Any  # of the last request that was parsed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.handler.batcher.record_connection()
        # A client's heads differ in little but the length, so most need parsing only once.
        self._cached_heads: dict[bytes, ScoringHead] = self.app_state.setdefault("heads", {})
        self._cacheable_head: ScoringHead | None = None
        self._receiving_cycle: FastPathCycle | None = None  # set until its body is complete
        self._running_cycle: Any = None  # the last that was started from the pipeline or before it
        self._phase, self._phase_started_at, self._buffered_bytes = _IDLE, monotonic(), 0
        self._paused_at: float | None = None  # set while the body waits for memory
        self._is_upgrade_request = False

    def connection_lost(self, exc: Exception | None) -> None:
        self._discard_partial_body()
        self._disconnect_cycles()
        super().connection_lost(exc)
        self.cycle = self._running_cycle = None

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep the sending side open if a complete request still needs its response."""
        cycle = self.cycle
        if self._phase in (_BODY, _CLOSING) or not self._has_pending_response():
            return False
        cycle.keep_alive, self._phase = False, _IDLE
        if not cycle.response_started:
            self.transport = cycle.transport = ProbingTransport(self.transport)  # type: ignore[assignment]
        return True

    def enforce_timeouts(self, now: float) -> None:
        """Run at each tick, so that no request has to set and cancel timers."""
        elapsed, timeout = now - self._phase_started_at, self.handler.settings.receive_seconds
        if self._phase == _CLOSING:
            if elapsed > _LINGER_SECONDS:
                self.transport.abort()
        elif self.flow.write_paused or self.transport.is_closing():  # a response is unsent
            self.record_write_progress()
            if elapsed > timeout:
                self.transport.abort()
        elif self._phase != _IDLE:
            if elapsed > timeout and self._paused_at is None and not self.pipeline:
                self.reject_request(
                    ReceiveTimeoutError(f"the request was not received within {timeout:g} s")
                )
        elif elapsed > _KEEP_ALIVE_SECONDS and not self._has_pending_response():
            self.transport.close()

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._phase == _CLOSING:
            return
        cycle = self.cycle
        if (
            self._phase != _IDLE
            or len(data) > SLICE_BYTES
            or self.flow.is_held
            or (cycle is not None and not cycle.response_complete)
        ):
            self.buffer_input(data)
            return
        head_bytes, _, body = data.partition(b"\r\n\r\n")
        head, handler = self._cached_heads.get(head_bytes), self.handler
        if head is not None and head.content_length == len(body) and not handler.draining:
            cycle = self.cycle = FastPathCycle(handler, head)
            cycle.connection, self._phase_started_at = self, monotonic()
            handler.handle_request(head.model_name, head.version_number, head.codec, body, cycle)
            return
        self._cacheable_head = None
        self.parse_input(data)
        head = self._cacheable_head
        if self._phase == _BODY or self.pipeline:
            self.parse_buffered_input()
        elif head is not None and self._phase == _IDLE and 0 < head.content_length == len(body):
            # `data` was exactly one valid request.
            if len(self._cached_heads) >= _MAX_CACHED_HEADS:
                self._cached_heads.clear()
            self._cached_heads[head_bytes] = head

    def parse_input(self, data: bytes | memoryview) -> None:
        if self._phase != _IDLE:  # httptools buffers headers and trailers without a limit
            self._buffered_bytes += len(data)
        upgrade_offset = None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            upgrade_offset = upgrade.args[0]
        except httptools.HttpParserError as parser_error:
            clear_tracebacks(parser_error)
            error = parser_error.__context__  # what a callback raised, if any
            if not isinstance(error, RequestError):
                error = MalformedRequestError("the request is not valid HTTP")
            self.reject_request(error)
        else:
            if self._phase != _IDLE and self._buffered_bytes > _MAX_HEADER_BYTES:
                self.reject_request(_make_header_limit_error())
        if upgrade_offset is not None:  # inside `except`, it would replace an error's context
            self._decline_upgrade(bytes(data[upgrade_offset:]))

    def count_expected_body_bytes(self) -> int:
        cycle = self._receiving_cycle
        return 0 if cycle is None else max(cycle.head.content_length - cycle.body_size, 0)

    def acquire_body_memory(self) -> bool:
        if self._paused_at is None and self._receiving_cycle is not None:
            try:
                if not self._receiving_cycle.acquire_memory(self._resume_upload):
                    self._paused_at = monotonic()
            except RequestError as error:
                self.reject_request(error)
        return self._paused_at is None

    def on_message_begin(self) -> None:
        self.url, self.headers, self.expect_100_continue = b"", [], False
        self._phase, self._phase_started_at, self._buffered_bytes = _HEAD, monotonic(), 0
        self._header_bytes = self._host_count = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value) + 4
        name, value = name.lower(), value.rstrip(b" \t")
        if name == b"host":
            self._host_count += 1
        elif name == b"expect" and value.lower() == b"100-continue":
            self.expect_100_continue = True
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, url = self.parser, self.url
        if self._header_bytes + len(url) > _MAX_HEADER_BYTES:
            raise _make_header_limit_error()
        is_http_1_1 = parser.get_http_version() == "1.1"
        # RFC 9112, section 3.2. uvicorn applies the same rule, but not to the fast path.
        if self._host_count > 1 or (is_http_1_1 and not self._host_count):
            raise MalformedRequestError(
                f"a request must have exactly one Host header, got {self._host_count}"
            )
        if parser.should_upgrade():
            self._is_upgrade_request = True
            return
        route = match_scoring_route(url) if len(url) < MAX_URL_BYTES else None
        if self.cycle is not None and not self.cycle.response_complete:
            if not self.pipeline:
                self._running_cycle = self.cycle
            self._begin_asgi_request()  # uvicorn keeps pipelined requests in order
        elif route is None or parser.get_method() != b"POST" or not is_http_1_1:
            self._begin_asgi_request()
        else:
            self._begin_fast_path(route)
        self._phase, self._buffered_bytes = _BODY, 0

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        if self._receiving_cycle is None:
            super().on_body(body)
        else:
            self._receiving_cycle.append_body(body)

    def on_message_complete(self) -> None:
        if self._is_upgrade_request:
            return
        if self._receiving_cycle is None:
            super().on_message_complete()
        else:
            self._receiving_cycle.submit_request()
        self._phase, self._receiving_cycle = _IDLE, None

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._running_cycle, _ = self.pipeline[-1]
            if len(self.pipeline) == 1:
                self.loop.call_soon(self.parse_buffered_input)
        super().on_response_complete()
        self._phase_started_at = monotonic()

    def write_response(self, response: HttpResponse, keep_alive: bool) -> None:
        """Write a fast-path response, then close or start the next pipelined request."""
        if not self.transport.is_closing():
            head = serialize_head(response.status_code, response.headers, keep_alive, int(time()))
            size = self.last_response_bytes = len(response.body)
            self._phase_started_at = monotonic()
            self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, size, response.body))
        if keep_alive:
            if self.pipeline:
                self.on_response_complete()
        elif self._phase != _CLOSING:
            self.transport.close()

    def reject_request(self, error: RequestError) -> None:
        """Respond to a request that cannot be read to its end, and begin to close the connection."""
        # The response must not precede that of an earlier request, nor be this request's second.
        if self._phase == _BODY:
            can_respond = not self.pipeline and not self.cycle.response_started
        else:
            can_respond = not self._has_pending_response()
        self._phase, self._phase_started_at = _CLOSING, monotonic()
        if can_respond:
            self.handler.count_rejection(error)
            self.write_response(build_error_response(error), keep_alive=False)
        self._discard_partial_body()
        self._disconnect_cycles()
        self.discard_input()
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self.transport.write_eof()

    def _begin_asgi_request(self) -> None:
        """Replay the head to uvicorn, whose ASGI scope the fast path does not need."""
        url, headers, expect_100_continue = self.url, self.headers, self.expect_100_continue
        super().on_message_begin()
        self.url, self.expect_100_continue = url, expect_100_continue
        self.headers += headers
        super().on_headers_complete()

    def _begin_fast_path(self, route: ScoringRoute) -> None:
        handler = self.handler
        if handler.settings.api_key:
            check_api_key(self.headers, handler.settings.api_key)
        head = parse_scoring_head(route, self.headers, handler.max_body_bytes)
        cycle = self.cycle = self._receiving_cycle = FastPathCycle(handler, head)
        cycle.connection = self
        cycle.keep_alive = self.parser.should_keep_alive() and not handler.draining
        if self.expect_100_continue:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        elif cycle.keep_alive:
            self._cacheable_head = head

    def _has_pending_response(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _resume_upload(self) -> None:
        """Continue after a wait for memory, which does not count against the client's timeout."""
        if self._paused_at is not None:
            self._phase_started_at += monotonic() - self._paused_at
            self._paused_at = None
            self.parse_buffered_input()

    def _decline_upgrade(self, remaining_data: bytes) -> None:
        """Parse the request again without its Upgrade header, which makes httptools skip the body.

        Java's HTTP client offers an upgrade to HTTP/2 with every request.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.reject_request(MalformedRequestError("the method CONNECT is not supported"))
            return
        headers = b"".join(b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self._is_upgrade_request, self._phase = False, _IDLE
        self.parse_input(
            b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, remaining_data)
        )

    def _discard_partial_body(self) -> None:
        if self._receiving_cycle is not None:
            self._receiving_cycle.discard_body()
            self._receiving_cycle = self._paused_at = None

    def _disconnect_cycles(self) -> None:
        self.pipeline.clear()
        for cycle in (self._running_cycle, self.cycle):
            if cycle is not None and not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()


def _make_header_limit_error() -> RequestTooLargeError:
    return RequestTooLargeError(
        f"the URL and headers exceed the limit of {_MAX_HEADER_BYTES} bytes"
    )
