"""The codec for `/v1` requests as Arrow IPC streams. Responses are JSON.

The request's other fields (`OPTION_NAMES`) are JSON text in the metadata of the Arrow schema.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import msgspec
import pyarrow as pa

from ctrserve.common.errors import FeatureError, truncate_text
from ctrserve.features.readers.parser import MAX_CACHED_SCHEMA_BYTES, Parser
from ctrserve.service.codecs.arrow_limits import FLAT_TYPE_IDS, count_expansion_bytes
from ctrserve.service.codecs.arrow_messages import check_messages
from ctrserve.service.codecs.base import MAX_ENVELOPE_BYTES, DecodedRequest, check_row_count
from ctrserve.service.codecs.json_codec import JsonCodec
from ctrserve.service.codecs.json_reader import create_json_reader
from ctrserve.service.codecs.request_schema import OPTION_NAMES, TimeoutMs
from ctrserve.service.errors import MalformedRequestError, RequestError, RequestTooLargeError
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

_METADATA_KEYS = tuple(name.encode() for name in OPTION_NAMES)
# The limit on a stream's expanded size is a multiple of its own size, clamped to these bounds.
_MAX_EXPANSION_RATIO = 64
_MIN_EXPANDED_LIMIT_BYTES = 2**24
_MAX_BODY_LIMIT_MULTIPLE = 8
_MAX_BATCH_LIMIT_MULTIPLE = 2  # batches are expanded one at a time, so this bounds the memory
_STREAM_ERRORS = (pa.ArrowException, OSError, ValueError)

_decode_timeout_ms: Callable[[bytes], TimeoutMs] = msgspec.json.Decoder(TimeoutMs).decode


class _StreamLayout:
    """What decoding needs to know about a schema. Deriving it costs more than reading a few rows."""

    def __init__(self, parser: Parser, serialized_schema: bytes) -> None:
        schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
        names = schema.names  # also validates them as UTF-8
        used = [i for i, name in enumerate(names) if parser.names.get_index(name, "columns") >= 0]
        self.selection = None if len(used) == len(names) else used
        schema = pa.schema([schema.field(index) for index in used])
        self.reader = parser.get_arrow_reader(schema)
        self.expandable_indices = [
            i for i, data_type in enumerate(schema.types) if data_type.id not in FLAT_TYPE_IDS
        ]


def _create_layout_cache(version: LoadedVersion) -> Callable[[bytes], _StreamLayout]:
    return lru_cache(maxsize=16)(partial(_StreamLayout, version.parser))


class ArrowCodec(JsonCodec):
    def decode_request(
        self, body: bytes, version: LoadedVersion, settings: Settings
    ) -> DecodedRequest:
        try:
            check_messages(body)
            stream = pa.ipc.open_stream(pa.BufferReader(body))
            schema, batches = stream.schema, list(stream)
            check_row_count(sum(map(len, batches)), settings.max_rows)
            layout = _get_layout(schema.remove_metadata(), version)
            if layout.selection is not None:
                batches = [batch.select(layout.selection) for batch in batches]
            _validate_batches(batches, layout, len(body), settings.max_body_bytes)
        except FeatureError:
            raise
        except _STREAM_ERRORS as error:
            raise MalformedRequestError(
                f"the body is not an Arrow stream: {truncate_text(str(error), 120)}"
            ) from None
        return version.get_or_create(create_json_reader).read_request(
            _join_options(schema.metadata or {}),
            settings.max_rows,
            partial(version.parser.parse_batches, batches, layout.reader),
        )

    def peek_timeout_ms(self, body: bytes) -> float | None:
        if len(body) > MAX_ENVELOPE_BYTES:
            return None
        try:
            check_messages(body)
            metadata = pa.ipc.open_stream(pa.BufferReader(body)).schema.metadata or {}
            return _decode_timeout_ms(metadata[b"timeout_ms"])
        except (*_STREAM_ERRORS, KeyError, RequestError):
            return None


def _join_options(metadata: dict[bytes, bytes]) -> bytes:
    """Return the options as one JSON object, copying each only once: a context can be large."""
    parts: list[bytes] = []
    for key in _METADATA_KEYS:
        if key in metadata:
            parts += b',"' if parts else b'"', key, b'":', metadata[key]
    return b"".join([b"{", *parts, b"}"])


def _get_layout(schema: pa.Schema, version: LoadedVersion) -> _StreamLayout:
    serialized_schema = schema.serialize().to_pybytes()
    if len(serialized_schema) > MAX_CACHED_SCHEMA_BYTES:
        return _StreamLayout(version.parser, serialized_schema)
    return version.get_or_create(_create_layout_cache)(serialized_schema)


def _validate_batches(
    batches: list[pa.RecordBatch], layout: _StreamLayout, body_bytes: int, max_body_bytes: int
) -> None:
    remaining_bytes = max_bytes = min(
        max(_MAX_EXPANSION_RATIO * body_bytes, _MIN_EXPANDED_LIMIT_BYTES),
        _MAX_BODY_LIMIT_MULTIPLE * max_body_bytes,
    )
    max_batch_bytes = _MAX_BATCH_LIMIT_MULTIPLE * max_body_bytes
    for batch in batches:
        batch.validate()
        batch_bytes = batch.get_total_buffer_size()
        for index in layout.expandable_indices:
            batch_bytes += count_expansion_bytes(batch[index])
        remaining_bytes -= batch_bytes
        if remaining_bytes < 0:
            raise RequestTooLargeError(
                f"with its dictionaries and views expanded, the stream exceeds {max_bytes} bytes"
            )
        if batch_bytes > max_batch_bytes:
            raise RequestTooLargeError(
                f"with its dictionaries and views expanded, a batch exceeds {max_batch_bytes}"
                " bytes; write the stream in smaller batches"
            )
        batch.validate(full=True)
