"""Telling a client that has closed only its sending side from one that has disconnected.

Both send the same FIN, and only a write shows the difference: a closed socket answers with a reset.
So the server sends early the bytes with which every response begins.
"""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any

_RESPONSE_PREFIX = b"HTTP/1.1 "
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.1


class ProbingTransport:
    """Wraps a transport whose next write begins a response, and aborts it at a reset."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._socket = transport, transport.get_extra_info("socket")
        self._sent_bytes = 0
        if not transport.get_write_buffer_size():  # otherwise the pending write is the probe
            with suppress(OSError):
                self._sent_bytes = os.write(self._socket.fileno(), _RESPONSE_PREFIX)
        self._poll_socket(_FIRST_POLL_SECONDS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent_bytes :])
        self._sent_bytes = 0

    def _poll_socket(self, delay_seconds: float) -> None:
        """Poll, because the event loop does not watch a socket after its end of input."""
        if self._transport.is_closing():
            return
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            next_delay_seconds = min(2 * delay_seconds, _MAX_POLL_SECONDS)
            loop = asyncio.get_running_loop()
            loop.call_later(delay_seconds, self._poll_socket, next_delay_seconds)
