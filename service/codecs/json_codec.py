"""The codec for `/v1` requests and responses in JSON."""

import re

from ctrserve.features.base_scorer import Scores
from ctrserve.service.codecs.base import (
    DecodedRequest,
    EncodedResponse,
    encode_json,
    select_top_indices,
)
from ctrserve.service.codecs.json_reader import create_json_reader
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

_PEEK_BYTES = 96
_SCALAR_FIELD = rb'\s*"\w+":\s*[\w.]+\s*'
_TIMEOUT_FIELD = rb'\s*"timeout_ms":\s*([1-9]\d*(?:\.\d+)?)\s*'
_LEADING_TIMEOUT = re.compile(rb"\{(?:%b,)*%b," % (_SCALAR_FIELD, _TIMEOUT_FIELD))
_TRAILING_TIMEOUT = re.compile(rb",%b(?:,%b)*\}\s*$" % (_TIMEOUT_FIELD, _SCALAR_FIELD))


def _encode_response_prefix(version: LoadedVersion) -> bytes:
    return encode_json({"model": version.name, "version": version.number})[:-1]


class JsonCodec:
    def decode_request(
        self, body: bytes, version: LoadedVersion, settings: Settings
    ) -> DecodedRequest:
        return version.get_or_create(create_json_reader).read_request(body, settings.max_rows)

    def peek_timeout_ms(self, body: bytes) -> float | None:
        # Even skipping the rows costs a tenth of scoring them. No match only means a full decode.
        match = _TRAILING_TIMEOUT.search(body[-_PEEK_BYTES:]) or _LEADING_TIMEOUT.match(
            body, 0, _PEEK_BYTES
        )
        return float(match[1]) if match else None

    def encode_response(
        self, request: DecodedRequest, scores: Scores, version: LoadedVersion
    ) -> EncodedResponse:
        prefix = version.get_or_create(_encode_response_prefix)
        if request.top_k is None:
            return EncodedResponse(b'%b,"scores":%b}' % (prefix, encode_json(scores.tolist())))
        indices = select_top_indices(scores, request.top_k)
        arrays = encode_json(scores[indices].tolist()), encode_json(indices.tolist())
        return EncodedResponse(b'%b,"scores":%b,"indices":%b}' % (prefix, *arrays))
