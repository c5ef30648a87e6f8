"""A scoring request from its headers to its response, shared by the fast path and the app."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Literal, NamedTuple

import msgspec

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.service.codecs.arrow_codec import ArrowCodec
from ctrserve.service.codecs.base import Codec, EncodedResponse
from ctrserve.service.codecs.json_codec import JsonCodec
from ctrserve.service.codecs.v2_codec import V2Codec
from ctrserve.service.errors import MalformedRequestError, RequestError, RequestTooLargeError
from ctrserve.service.http.compression import WINDOW_BITS, DecompressingCodec
from ctrserve.service.http.messages import (
    ARROW_CONTENT_TYPE,
    JSON_HEADERS,
    MAX_INTEGER_DIGITS,
    HttpResponse,
    build_error_response,
)
from ctrserve.service.pipeline.memory_budget import MAX_UNCLAIMED_BYTES, Claim
from ctrserve.service.pipeline.request_handler import RequestHandler

type ApiVersion = Literal["v1", "v2"]

_BINARY_CONTENT_TYPE = (b"content-type", b"application/octet-stream")
_JSON_LENGTH_HEADER = b"inference-header-content-length"
_MAX_COMPRESSED_RESPONSE_BYTES = 2**17  # compression blocks the event loop
_JSON_CODEC, _ARROW_CODEC = JsonCodec(), ArrowCodec()


class ScoringRoute(NamedTuple):
    api_version: ApiVersion
    model_name: str
    version_number: int | None


class ScoringHead(msgspec.Struct, frozen=True, gc=False):
    """All that a request's URL and headers determine. Requests with equal heads may share one."""

    model_name: str
    version_number: int | None
    codec: Codec
    content_length: int  # 0 for a chunked body
    response_encoding: bytes


def parse_scoring_head(
    route: ScoringRoute, headers: Iterable[tuple[bytes, bytes]], max_body_bytes: int
) -> ScoringHead:
    is_v2 = route.api_version == "v2"
    is_arrow, json_length, content_length = False, None, 0.0
    request_encoding, response_encoding = None, b""
    for name, value in headers:
        if name == b"content-length":
            content_length = float(value)  # `int` rejects thousands of leading zeros
        elif name == b"content-type":
            is_arrow |= value.lower().startswith(ARROW_CONTENT_TYPE)
        elif name == b"content-encoding" and (encoding := value.strip().lower()) != b"identity":
            if not is_v2:
                raise MalformedRequestError(
                    "/v1 does not support Content-Encoding; send the body uncompressed"
                )
            request_encoding = encoding
        elif is_v2 and name == _JSON_LENGTH_HEADER:
            if not (value.strip().isdigit() and len(value) <= MAX_INTEGER_DIGITS):
                raise MalformedRequestError(
                    "Inference-Header-Content-Length must be a byte count,"
                    f" got {format_value(value.decode('latin-1'))}"
                )
            json_length = int(value)
        # Ignore a list of encodings, the default of most clients: scores compress poorly.
        elif is_v2 and name == b"accept-encoding" and value in WINDOW_BITS:
            response_encoding = value
    if content_length > max_body_bytes:
        raise _make_body_limit_error(max_body_bytes)
    codec: Codec = V2Codec(json_length) if is_v2 else _ARROW_CODEC if is_arrow else _JSON_CODEC
    if request_encoding is not None:
        codec = DecompressingCodec(codec, request_encoding)
    return ScoringHead(
        route.model_name, route.version_number, codec, int(content_length), response_encoding
    )


class ScoringExchange(ABC):
    """One scoring request and its response. It is the `Client` of the `RequestHandler`.

    Its owner appends the body, calls `acquire_memory` before it reads more, and finally must call
    `submit_request` or `discard_body`.
    """

    disconnected = False
    body_size = 0
    _first_chunk = b""
    _buffer: BytesIO | None = None  # it grows in place, and yields its bytes without a copy
    _claim: Claim | None = None

    def __init__(self, handler: RequestHandler, head: ScoringHead) -> None:
        self._handler, self.head = handler, head

    def append_body(self, chunk: bytes) -> None:
        if not self.body_size:
            self._first_chunk = chunk
        elif chunk:
            if self._buffer is None:
                self._buffer = BytesIO()
                self._buffer.write(self._first_chunk)
                self._first_chunk = b""
            self._buffer.write(chunk)
        self.body_size += len(chunk)
        if self.body_size > self._handler.max_body_bytes:
            raise _make_body_limit_error(self._handler.max_body_bytes)
        if self.body_size > MAX_UNCLAIMED_BYTES:
            if self._claim is None:
                budget = self._handler.budget
                self._claim = budget.create_claim(self.head.content_length, self.abort_upload)
            self._claim.resize(self.body_size)

    def acquire_memory(self, resume: Callable[[], None]) -> bool:
        """Return True if more of the body may be read. Otherwise call `resume` when it may."""
        if self._claim is None:
            return True
        if is_granted := self._claim.acquire(0, resume):
            self._claim.record_transfer(self.body_size)
        return is_granted

    def discard_body(self) -> None:
        if self._claim is not None:
            self._claim.release()
        self._first_chunk, self._buffer, self._claim = b"", None, None

    def submit_request(self) -> None:
        head, claim = self.head, self._claim
        body = self._first_chunk if self._buffer is None else self._buffer.getvalue()
        self._first_chunk, self._buffer, self._claim = b"", None, None
        if claim is not None:
            claim.end_transfer()
        self._handler.handle_request(
            head.model_name, head.version_number, head.codec, body, self, claim
        )

    def send_scores(self, encoded: EncodedResponse) -> None:
        body, headers, encoding = encoded.body, JSON_HEADERS, self.head.response_encoding
        if encoded.json_length is not None:
            headers = (_BINARY_CONTENT_TYPE, (_JSON_LENGTH_HEADER, b"%d" % encoded.json_length))
        if encoding and len(body) <= _MAX_COMPRESSED_RESPONSE_BYTES:
            body = zlib.compress(body, zlib.Z_BEST_SPEED, WINDOW_BITS[encoding])
            headers += ((b"content-encoding", encoding),)
        self.send_response(HttpResponse(200, body, headers))

    def send_error(self, error: RequestError | FeatureError) -> None:
        self.send_response(build_error_response(error))

    @abstractmethod
    def send_response(self, response: HttpResponse) -> None: ...

    @abstractmethod
    def abort_upload(self, error: RequestError) -> None:
        """Stop reading the body, discard it, and respond with `error`."""


def _make_body_limit_error(max_body_bytes: int) -> RequestTooLargeError:
    return RequestTooLargeError(f"the body exceeds the limit of {max_body_bytes} bytes")
