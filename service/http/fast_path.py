"""The parts of the fast path that hold no connection state: its URLs, its cycle and its responses."""

import re
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol

from ctrserve.service.errors import RequestError
from ctrserve.service.http.exchange import ApiVersion, ScoringExchange, ScoringRoute
from ctrserve.service.http.messages import Headers, HttpResponse

MAX_URL_BYTES = 256

_SCORING_URL = re.compile(
    rb"/(v[12])/models/([\w.-]{1,100})(?:/versions/([0-9]{1,18}))?/(score|infer)"
)
_API_VERSIONS: dict[tuple[bytes, bytes], ApiVersion] = {
    (b"v1", b"score"): "v1",
    (b"v2", b"infer"): "v2",
}


class _Connection(Protocol):
    def write_response(self, response: HttpResponse, keep_alive: bool) -> None: ...

    def reject_request(self, error: RequestError) -> None: ...


class _NullEvent:
    def set(self) -> None:
        pass


class FastPathCycle(ScoringExchange):
    """Replaces uvicorn's `RequestResponseCycle`. uvicorn reads and sets these attributes."""

    message_event = _NullEvent()
    disconnected = response_started = response_complete = False
    keep_alive = True

    connection: _Connection

    def send_response(self, response: HttpResponse) -> None:
        self.response_started = self.response_complete = True
        if not self.disconnected:
            self.connection.write_response(response, self.keep_alive)

    def abort_upload(self, error: RequestError) -> None:
        self.connection.reject_request(error)


@lru_cache(maxsize=1024)
def match_scoring_route(url: bytes) -> ScoringRoute | None:
    """Match a scoring URL that has no escapes and no query string. FastAPI routes all others."""
    if (match := _SCORING_URL.fullmatch(url)) and (api := _API_VERSIONS.get((match[1], match[4]))):
        return ScoringRoute(api, match[2].decode(), int(match[3]) if match[3] else None)
    return None


@lru_cache(maxsize=64)
def serialize_head(
    status_code: int, headers: Headers, keep_alive: bool, unix_seconds: int
) -> bytes:
    """Return a response's status line and all its headers but Content-Length."""
    headers += ((b"date", formatdate(unix_seconds, usegmt=True).encode()),)
    if not keep_alive:
        headers += ((b"connection", b"close"),)
    status_line = b"HTTP/1.1 %d %b\r\n" % (status_code, HTTPStatus(status_code).phrase.encode())
    return status_line + b"".join([b"%b: %b\r\n" % pair for pair in headers])
