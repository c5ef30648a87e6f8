"""Backpressure for a connection: it parses no more input than the worker has room for.

httptools cannot pause within a buffer, and one read can hold thousands of pipelined requests. So
input is parsed in slices, and what remains waits here with the socket paused.
"""

import asyncio
from abc import ABC, abstractmethod
from time import perf_counter

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ctrserve.service.errors import RequestError
from ctrserve.service.pipeline.memory_budget import Claim
from ctrserve.service.pipeline.request_handler import RequestHandler

SLICE_BYTES = 4096
_MAX_PARSE_SECONDS = 0.001  # in one iteration of the event loop
# After a read that fills its buffer, uvloop reads again, up to 32 times, before any other socket.
_FULL_READ_BYTES = 256_000
_BYTES_PER_PIPELINED_REQUEST = 3000  # uvicorn's scope, cycle and event


class _FlowControl(FlowControl):
    """Reading is paused while uvicorn or this module needs it, whichever of them resumes it."""

    is_held = _is_paused_by_uvicorn = False

    def pause_reading(self) -> None:
        self._is_paused_by_uvicorn = True
        self.set_held(self.is_held)

    def resume_reading(self) -> None:
        self._is_paused_by_uvicorn = False
        self.set_held(self.is_held)

    def set_held(self, is_held: bool) -> None:
        self.is_held = is_held
        if self._transport.is_closing():
            return
        if is_held or self._is_paused_by_uvicorn:
            super().pause_reading()
        else:
            super().resume_reading()


class BufferedProtocol(HttpToolsProtocol, ABC):
    flow: _FlowControl

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _FlowControl(transport)
        self.handler: RequestHandler = self.app_state["handler"]
        self.last_response_bytes = 0  # the transport keeps all of a partially sent response
        self._unparsed_input = memoryview(b"")
        self._buffer_claim: Claim | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.discard_input()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._hold_input()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.loop.call_soon(self.parse_buffered_input)

    @abstractmethod
    def parse_input(self, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def count_expected_body_bytes(self) -> int:
        """Return the length of the input that is known to belong to the current body."""

    @abstractmethod
    def acquire_body_memory(self) -> bool:
        """Return False if the current body must wait, and call `parse_buffered_input` later."""

    def buffer_input(self, data: bytes) -> None:
        unparsed = self._unparsed_input
        self._unparsed_input = memoryview(bytes(unparsed) + data if unparsed else data)
        self.parse_buffered_input(yield_to_loop=len(data) >= _FULL_READ_BYTES)

    def parse_buffered_input(self, *, yield_to_loop: bool = False) -> None:
        """Parse until the input ends or the connection must wait. Then resume or pause reading."""
        deadline = perf_counter() + _MAX_PARSE_SECONDS
        while not self.transport.is_closing():
            if self.pipeline or self.flow.write_paused or not self.acquire_body_memory():
                self._hold_input()
                return
            if perf_counter() > deadline or (yield_to_loop and not self._unparsed_input):
                self._hold_input()
                self.loop.call_soon(self.parse_buffered_input)
                return
            if not self._unparsed_input:
                self.discard_input()
                return
            size = self.count_expected_body_bytes() or SLICE_BYTES
            data, self._unparsed_input = self._unparsed_input[:size], self._unparsed_input[size:]
            self.parse_input(data)

    def discard_input(self) -> None:
        """Drop any unparsed input, and resume reading."""
        self._unparsed_input = memoryview(b"")
        if self._buffer_claim is not None:
            self._buffer_claim.release()
            self._buffer_claim = None
        if self.flow.is_held:
            self.flow.set_held(False)

    def record_write_progress(self) -> None:
        """Call periodically while writing is paused: the transport reports no partial writes."""
        if self._buffer_claim is not None and not self.transport.is_closing():
            self._buffer_claim.record_transfer(self.transport.get_write_buffer_size())

    def _hold_input(self) -> None:
        """Pause reading, and count the connection's buffers in the memory budget."""
        if not self._unparsed_input:
            self._unparsed_input = memoryview(b"")  # an empty slice keeps the whole read
        byte_count = len(self._unparsed_input.obj)  # type: ignore[arg-type]
        byte_count += len(self.pipeline) * _BYTES_PER_PIPELINED_REQUEST
        if self.flow.write_paused:
            byte_count += max(self.transport.get_write_buffer_size(), self.last_response_bytes)
        self.flow.set_held(True)
        if self._buffer_claim is None:
            self._buffer_claim = self.handler.budget.create_claim(0, self._abort_connection)
        self._buffer_claim.resize(byte_count)
        if self.flow.write_paused:
            self.record_write_progress()
        else:
            self._buffer_claim.end_transfer()
        if self.pipeline:
            try:
                self._buffer_claim.check_limit()
            except RequestError:
                self.transport.abort()

    def _abort_connection(self, _error: RequestError) -> None:
        self.transport.abort()
