"""Compressed request bodies. A body stays compressed until it is decoded."""

import zlib
from io import BytesIO

from ctrserve.common.errors import format_value
from ctrserve.features.base_scorer import Scores
from ctrserve.service.codecs.base import Codec, DecodedRequest, EncodedResponse
from ctrserve.service.errors import MalformedRequestError, RequestTooLargeError
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

WINDOW_BITS = {b"deflate": zlib.MAX_WBITS, b"gzip": 16 + zlib.MAX_WBITS}
"""zlib's `wbits` for each supported Content-Encoding."""

_INPUT_STEP_BYTES, _OUTPUT_STEP_BYTES = 2**16, 2**18  # zlib copies its output and unread input


class DecompressingCodec:
    """Decompresses a body for another codec."""

    def __init__(self, codec: Codec, encoding: bytes) -> None:
        self._codec, self._encoding = codec, encoding.decode("latin-1")
        if encoding not in WINDOW_BITS:
            raise MalformedRequestError(
                f"Content-Encoding must be gzip or deflate, got {format_value(self._encoding)}"
            )
        self._window_bits = WINDOW_BITS[encoding]

    def decode_request(
        self, body: bytes, version: LoadedVersion, settings: Settings
    ) -> DecodedRequest:
        try:
            body = self._decompress_body(body, settings.max_body_bytes)
        except zlib.error:
            raise MalformedRequestError(
                f"Content-Encoding is {self._encoding}, but the body is not {self._encoding} data"
            ) from None
        return self._codec.decode_request(body, version, settings)

    def peek_timeout_ms(self, body: bytes) -> float | None:
        return None

    def encode_response(
        self, request: DecodedRequest, scores: Scores, version: LoadedVersion
    ) -> EncodedResponse:
        return self._codec.encode_response(request, scores, version)

    def _decompress_body(self, body: bytes, max_bytes: int) -> bytes:
        stream, source, output = zlib.decompressobj(self._window_bits), BytesIO(body), BytesIO()
        while not stream.eof:
            compressed = stream.unconsumed_tail or source.read(_INPUT_STEP_BYTES)
            written_bytes = output.write(stream.decompress(compressed, _OUTPUT_STEP_BYTES))
            if output.tell() > max_bytes:
                raise RequestTooLargeError(
                    f"the decompressed body exceeds the limit of {max_bytes} bytes"
                )
            if not (compressed or written_bytes or stream.eof):
                raise MalformedRequestError(f"the body's {self._encoding} stream is truncated")
        if stream.unused_data or source.tell() < len(body):
            raise MalformedRequestError(
                f"the body has trailing bytes after its {self._encoding} stream"
            )
        return output.getvalue()
