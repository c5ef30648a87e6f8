"""Checks of an Arrow stream's messages, before pyarrow builds its schema and batches from them.

pyarrow verifies each message's flatbuffer, but exposes neither the compression flag nor the size
that a schema takes once read, and it ignores whatever follows the end of the stream.
"""

from functools import lru_cache

import pyarrow as pa

from ctrserve.features.readers.parser import MAX_CACHED_SCHEMA_BYTES
from ctrserve.service.errors import MalformedRequestError, RequestTooLargeError

_MAX_ARRAY_COUNT = 65_536  # fields times batches
_MAX_SCHEMA_ENTRIES = 16_384  # fields and metadata keys
_MAX_SHARED_TEXT_BYTES = 2**20

# Field numbers in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_COMPRESSION = 2, 1, 3
_SCHEMA_FIELDS, _SCHEMA_METADATA = 1, 2
_FIELD_NAME, _FIELD_TYPE_TAG, _FIELD_TYPE, _FIELD_CHILDREN, _FIELD_METADATA = 0, 2, 3, 5, 6
_KEY, _VALUE, _TIMESTAMP_ZONE = 0, 1, 1
_TIMESTAMP_TAG = 10


class _Flatbuffer:
    """Reads a verified flatbuffer. Tables and vectors are byte offsets, and 0 is an absent one.

    The flatbuffers package takes longer to walk a schema than the model takes to score a row.
    """

    def __init__(self, data: bytes) -> None:
        view = memoryview(data)[: len(data) & ~3]
        self._shorts, self._words = view.cast("H"), view.cast("i")
        self.root = self._words[0]

    def find_field(self, table: int, field_number: int) -> int:
        vtable = (table - self._words[table >> 2]) >> 1
        if not table or 4 + 2 * field_number >= self._shorts[vtable]:
            return 0
        offset = self._shorts[vtable + 2 + field_number]
        return offset and table + offset

    def get_child(self, table: int, field_number: int) -> int:
        offset = self.find_field(table, field_number)
        return offset and offset + self._words[offset >> 2]

    def get_length(self, table: int, field_number: int) -> int:
        """Return the length of a string or a vector."""
        vector = self.get_child(table, field_number)
        return vector and self._words[vector >> 2]

    def list_tables(self, table: int, field_number: int) -> list[int]:
        vector = self.get_child(table, field_number)
        length = vector and min(self._words[vector >> 2], _MAX_SCHEMA_ENTRIES + 1)
        return [i + self._words[i >> 2] for i in range(vector + 4, vector + 4 + 4 * length, 4)]


def check_messages(body: bytes) -> None:
    source, field_count = pa.BufferReader(body), 0
    for message_index, message in enumerate(pa.ipc.MessageReader.open_stream(source)):
        metadata, message_type = message.metadata.to_pybytes(), message.type
        if message_index == 0 and message_type == "schema":
            is_cacheable = len(metadata) <= MAX_CACHED_SCHEMA_BYTES
            field_count = (_check_cached_schema if is_cacheable else _check_schema)(metadata)
        elif message_type not in ("record batch", "dictionary"):
            raise ValueError(f"message {message_index} is a {message_type}; send one stream")
        elif message_index * max(field_count, 8) > _MAX_ARRAY_COUNT:
            raise RequestTooLargeError(
                f"the stream's column count times its batch count exceeds {_MAX_ARRAY_COUNT}"
            )
        else:
            _check_batch(_Flatbuffer(metadata), message_type)
    if source.tell() < len(body):
        raise MalformedRequestError(
            f"{len(body) - source.tell()} bytes follow the end of the Arrow stream;"
            " send all batches in one stream"
        )


def _check_batch(message: _Flatbuffer, message_type: str) -> None:
    batch = message.get_child(message.root, _MESSAGE_HEADER)
    if message_type == "dictionary":
        batch = message.get_child(batch, _DICTIONARY_DATA)
    if message.find_field(batch, _BATCH_COMPRESSION):  # pyarrow decompresses without a limit
        raise MalformedRequestError(
            "compressed Arrow buffers are not supported; write the stream without compression"
        )


def _check_schema(metadata: bytes) -> int:
    """Return the field count. Many fields can refer to one string, which pyarrow copies for each."""
    message = _Flatbuffer(metadata)
    schema = message.get_child(message.root, _MESSAGE_HEADER)
    fields = message.list_tables(schema, _SCHEMA_FIELDS)
    pairs = message.list_tables(schema, _SCHEMA_METADATA)
    text_bytes = 0
    for field in fields:  # grows by each field's children
        fields += message.list_tables(field, _FIELD_CHILDREN)
        pairs += message.list_tables(field, _FIELD_METADATA)
        if len(fields) + len(pairs) > _MAX_SCHEMA_ENTRIES:
            break
        text_bytes += message.get_length(field, _FIELD_NAME)
        tag_offset = message.find_field(field, _FIELD_TYPE_TAG)
        if tag_offset and metadata[tag_offset] == _TIMESTAMP_TAG:
            text_bytes += message.get_length(message.get_child(field, _FIELD_TYPE), _TIMESTAMP_ZONE)
    text_bytes += sum(message.get_length(pair, part) for pair in pairs for part in (_KEY, _VALUE))
    if len(fields) + len(pairs) > _MAX_SCHEMA_ENTRIES:
        raise RequestTooLargeError(
            f"an Arrow schema may have at most {_MAX_SCHEMA_ENTRIES} fields and metadata keys"
        )
    if text_bytes > len(metadata) + _MAX_SHARED_TEXT_BYTES:
        raise RequestTooLargeError(f"the Arrow schema's strings expand to {text_bytes} bytes")
    return len(fields)


_check_cached_schema = lru_cache(maxsize=16)(_check_schema)
