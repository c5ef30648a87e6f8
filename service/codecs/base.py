"""The codec interface, and the limits and helpers that all codecs share."""

from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctrserve.features.base_scorer import Scores
from ctrserve.features.parsed_values import ABSENT, ParsedValues
from ctrserve.service.errors import RequestTooLargeError
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

MAX_ENVELOPE_BYTES = 2**20

encode_json = msgspec.json.Encoder().encode


class DecodedRequest(msgspec.Struct, gc=False):
    parsed_values: ParsedValues
    input_path: str  # "rows", "columns" or "inputs": the prefix of paths in error messages
    timeout_ms: float | None = None
    top_k: int | None = None
    codec_state: Any = None  # passed from the codec's `decode_request` to its `encode_response`
    context: ParsedValues | None = None  # one row, which is ABSENT where the context has no value

    def list_context_names(self, version: LoadedVersion) -> list[str]:
        if self.context is None:
            return []
        slots = version.parser.slots
        return [name for name, slot in slots.items() if self.context[0, slot.start] != ABSENT]


class EncodedResponse(msgspec.Struct, gc=False):
    body: bytes
    json_length: int | None = None  # set only if binary data follows the JSON in `body`


class Codec(Protocol):
    def decode_request(
        self, body: bytes, version: LoadedVersion, settings: Settings
    ) -> DecodedRequest: ...

    def peek_timeout_ms(self, body: bytes) -> float | None:
        """Return the request's timeout, or None if reading it would cost as much as decoding."""

    def encode_response(
        self, request: DecodedRequest, scores: Scores, version: LoadedVersion
    ) -> EncodedResponse: ...


def check_row_count(row_count: int, max_rows: int) -> None:
    if row_count > max_rows:
        raise RequestTooLargeError(f"a request may have at most {max_rows} rows, got {row_count}")


def check_envelope_size(byte_count: int) -> None:
    """Limit the part of a request that is decoded to Python objects, which is all but features."""
    if byte_count > MAX_ENVELOPE_BYTES:
        raise RequestTooLargeError(
            f"apart from its feature values, a request may take at most {MAX_ENVELOPE_BYTES} bytes"
        )


def select_top_indices(scores: Scores, top_k: int) -> NDArray[np.intp]:
    return np.argsort(-scores, kind="stable")[: min(top_k, len(scores))]
