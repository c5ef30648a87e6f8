"""HTTP statuses, responses and the API key, shared by the fast path and the app."""

import binascii
import hmac
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ctrserve.common.errors import FeatureError
from ctrserve.service.codecs.base import encode_json
from ctrserve.service.errors import Outcome, RequestError, UnauthorizedError, get_outcome

type Headers = tuple[tuple[bytes, bytes], ...]

ARROW_CONTENT_TYPE = b"application/vnd.apache.arrow.stream"
MAX_INTEGER_DIGITS = 18
JSON_HEADERS: Headers = ((b"content-type", b"application/json"),)


class HttpStatus(NamedTuple):
    code: int
    description: str
    headers: Headers = ()


HTTP_STATUSES = {
    Outcome.SCORED: HttpStatus(200, "The request was scored."),
    Outcome.MALFORMED: HttpStatus(400, "The request is malformed."),
    Outcome.UNAUTHORIZED: HttpStatus(
        401, "The API key is missing or wrong.", ((b"www-authenticate", b"Bearer"),)
    ),
    Outcome.NOT_FOUND: HttpStatus(404, "There is no such model or version."),
    Outcome.RECEIVE_TIMEOUT: HttpStatus(408, "The request was not received in time."),
    Outcome.TOO_LARGE: HttpStatus(413, "The request exceeds a limit."),
    Outcome.INVALID_FEATURE: HttpStatus(422, "A feature is absent, unknown or of the wrong type."),
    Outcome.OVERLOADED: HttpStatus(429, "The server is overloaded.", ((b"retry-after", b"1"),)),
    Outcome.CLIENT_DISCONNECTED: HttpStatus(499, "The client disconnected."),  # nginx's code
    Outcome.UNAVAILABLE: HttpStatus(503, "The server is not ready."),
    Outcome.DEADLINE_EXCEEDED: HttpStatus(504, "`timeout_ms` has passed."),
}


class HttpResponse(msgspec.Struct, gc=False):
    status_code: int
    body: bytes
    headers: Headers = JSON_HEADERS


def build_error_response(error: RequestError | FeatureError) -> HttpResponse:
    status = HTTP_STATUSES[get_outcome(error)]
    body = encode_json({"error": str(error)})
    return HttpResponse(status.code, body, JSON_HEADERS + status.headers)


def check_api_key(headers: Iterable[tuple[bytes, bytes]], api_key: str) -> None:
    if not api_key:
        return
    for name, value in headers:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            name, value = b"x-api-key", value[7:]
        elif name == b"authorization" and value[:6].lower() == b"basic ":  # with any user name
            with suppress(binascii.Error):
                name, value = b"x-api-key", binascii.a2b_base64(value[6:]).partition(b":")[2]
        if name == b"x-api-key" and hmac.compare_digest(value.strip(), api_key.encode()):
            return
    raise UnauthorizedError("send the API key as `Authorization: Bearer KEY` or `X-API-Key: KEY`")
