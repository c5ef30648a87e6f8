"""Parsing of Python values without a Python-level loop.

msgspec serializes the values to MessagePack, whose items have type tags and lengths, and a kernel
iterates over that buffer. It always comes from `pack_values`, so the kernel does not validate it.
"""

import struct
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from ctrserve.features.kernels.intrinsics import (
    float_from_bits,
    float_from_bits32,
    get_address,
    jit_inline,
    jit_internal,
    jit_kernel,
    load_big_i64,
    load_big_u16,
    load_big_u32,
    load_u8,
)
from ctrserve.features.parsed_values import (
    ABSENT,
    LIST,
    MISSING,
    WRONG_TYPE,
    is_error_code,
)
from ctrserve.features.readers.list_ops import (
    append_list_item,
    finalize_list,
    store_split_text,
    store_value,
)
from ctrserve.features.value_rules import (
    parse_boolean,
    parse_float,
    parse_instant,
    parse_integer,
    parse_text,
)

_ABSENT_EXTENSION, _FLOAT32_EXTENSION, _TIMESTAMP_EXTENSION = 0, 1, 0xFF
NOT_SENT = msgspec.msgpack.Ext(_ABSENT_EXTENSION, b"")
"""The sentinel for a field that the input omits, as distinct from a null value."""

# MessagePack's type tags.
_FIXARRAY, _FIXSTR, _NIL, _FALSE, _TRUE, _BIN8, _EXT8 = 0x90, 0xA0, 0xC0, 0xC2, 0xC3, 0xC4, 0xC7
_FLOAT64, _UINT8, _INT8, _FIXEXT4, _STR8, _ARRAY16 = 0xCB, 0xCC, 0xD0, 0xD6, 0xD9, 0xDC
_FIXMAP, _FIXEXT8, _NEGATIVE_FIXINT = 0x80, 0xD7, 0xE0


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy or pandas value to a MessagePack type. Other types parse as WRONG_TYPE."""
    if isinstance(value, np.float32):
        return msgspec.msgpack.Ext(_FLOAT32_EXTENSION, struct.pack(">f", value))
    if isinstance(value, np.integer | np.float64 | np.bool_ | np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[ms]").item()
        if not isinstance(value, datetime):  # None for NaT, and an integer after the year 9999
            return value
    if isinstance(value, datetime):  # a subclass, such as pandas' Timestamp
        utc_time = datetime.combine(value.date(), value.time()) - (value.utcoffset() or timedelta())
        return utc_time.replace(tzinfo=UTC)
    return {}


def _format_decimal(value: Decimal) -> str:
    """Format `value` without its scale, as the Arrow reader does: 2.50 is "2.5"."""
    text = format(value, "f") if value.is_finite() and abs(value.adjusted()) < 80 else str(value)
    return text.rstrip("0").rstrip(".") if "." in text and "E" not in text else text


_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_convert_to_builtin).encode
_encode_normalized = msgspec.msgpack.Encoder(
    enc_hook=_convert_to_builtin, decimal_format=_format_decimal
).encode


def pack_values(values: Any, normalize_decimals: bool = False) -> bytes:
    """Serialize `values`. Unless `normalize_decimals` is set, a Decimal keeps its trailing zeros."""
    encode = _encode_normalized if normalize_decimals else _encode_msgpack
    try:
        return encode(values)
    except OverflowError, UnicodeEncodeError, RecursionError:
        return encode(_replace_unpackable(values, max_depth=3))


def _replace_unpackable(value: Any, max_depth: int) -> Any:
    """Replace integers over 64 bits with text, and other unserializable values with a WRONG_TYPE map."""
    if isinstance(value, list | tuple):
        return [_replace_unpackable(item, max_depth - 1) for item in value] if max_depth else {}
    try:
        _encode_msgpack(value)
    except OverflowError:
        return str(value) if isinstance(value, int) else {}
    except UnicodeEncodeError, RecursionError:
        return {}
    return value


@jit_inline
def _load_unsigned(address: int, size: int) -> int:
    if size == 1:
        return load_u8(address)
    if size == 2:
        return load_big_u16(address)
    return load_big_u32(address) if size == 4 else load_big_i64(address)


@jit_inline
def _read_text_header(address: int) -> tuple[int, int]:
    """Return the text's address and length. The length is -1 if the item is not text."""
    tag = load_u8(address)
    if _FIXSTR <= tag < _NIL:
        return address + 1, tag - _FIXSTR
    if _STR8 <= tag < _STR8 + 3 or _BIN8 <= tag < _BIN8 + 3:
        size = 1 << (tag - (_STR8 if tag >= _STR8 else _BIN8))
        return address + 1 + size, _load_unsigned(address + 1, size)
    return address, -1


@jit_inline
def _read_array_header(address: int) -> tuple[int, int]:
    """Return the first element's address and the length, which is -1 if the item is not an array."""
    tag = load_u8(address)
    if _FIXARRAY <= tag < _FIXSTR:
        return address + 1, tag - _FIXARRAY
    if _ARRAY16 <= tag < _ARRAY16 + 2:
        size = 2 << (tag - _ARRAY16)
        return address + 1 + size, _load_unsigned(address + 1, size)
    return address, -1


@jit_inline
def _parse_scalar(column: Any, address: int) -> tuple[int, int]:
    """Parse an item that is not text. Return the next item's address and the parsed value."""
    tag = load_u8(address)
    if tag == _FLOAT64:
        return address + 9, parse_float(column, float_from_bits(load_big_i64(address + 1)), False)
    if tag < _FIXMAP or tag >= _NEGATIVE_FIXINT:
        return address + 1, parse_integer(column, tag if tag < _FIXMAP else tag - 256, False)
    if _UINT8 <= tag < _INT8 + 4:
        size, is_signed = 1 << (tag & 3), tag >= _INT8
        value, unused_bits = _load_unsigned(address + 1, size), 64 - 8 * size
        if is_signed:
            value = (value << unused_bits) >> unused_bits
        return address + 1 + size, parse_integer(column, value, not is_signed)
    if tag == _NIL:
        return address + 1, MISSING
    if tag == _EXT8 and load_big_u16(address + 1) == _ABSENT_EXTENSION:
        return address + 3, ABSENT
    if _FALSE <= tag <= _TRUE:
        return address + 1, parse_boolean(column, tag == _TRUE)
    if tag == _FIXEXT4 and load_u8(address + 1) == _FLOAT32_EXTENSION:
        return address + 6, parse_float(column, float_from_bits32(load_big_u32(address + 2)), True)
    return _parse_timestamp(column, address)


@jit_internal
def _parse_timestamp(column: Any, address: int) -> tuple[int, int]:
    """Parse a datetime with a time zone, which takes 4, 8 or 12 bytes. Reject any other item."""
    tag = load_u8(address)
    payload = address + 2 + (tag == _EXT8)
    if tag not in (_FIXEXT4, _FIXEXT8, _EXT8) or load_u8(payload - 1) != _TIMESTAMP_EXTENSION:
        return address, WRONG_TYPE
    size, seconds, nanoseconds = 4, load_big_u32(payload), 0
    if tag == _FIXEXT8:
        size, seconds, nanoseconds = 8, load_big_i64(payload) & (2**34 - 1), seconds >> 2
    elif tag == _EXT8:
        size, seconds, nanoseconds = 12, load_big_i64(payload + 4), seconds
    return payload + size, parse_instant(column, 1000 * seconds + nanoseconds // 1_000_000)


@jit_inline
def _parse_item(column: Any, address: int) -> tuple[int, int]:
    """Parse an item that is not an array. Return the next item's address and the parsed value."""
    text_address, length = _read_text_header(address)
    if length >= 0:
        return text_address + length, parse_text(column, text_address, length)
    return _parse_scalar(column, address)


@jit_internal
def _store_list(column: Any, destination: int, address: int) -> tuple[int, int]:
    """Store text or an array as a list. Return the next item's address, and an error code or 0."""
    text_address, length = _read_text_header(address)
    if length >= 0:
        return text_address + length, store_split_text(column, destination, text_address, length)
    address, array_length = _read_array_header(address)
    item_count = 0
    for _ in range(array_length):
        address, parsed_value = _parse_item(column, address)
        if is_error_code(parsed_value):
            return address, parsed_value
        item_count = append_list_item(column, destination, item_count, parsed_value)
    return address, finalize_list(column, destination, item_count)


@jit_kernel
def parse_packed_values(
    packed: bytes, column_major: bool, plan: Any, parsed_values: Any
) -> tuple[int, int, int]:
    """Fill `parsed_values` from a packed list of vectors. Return (error code or 0, row, column).

    The vectors are rows or, if `column_major`, columns. One that is None changes no parsed value.
    """
    address, vector_count = _read_array_header(get_address(packed))
    for vector_index in range(vector_count):
        address, length = _read_array_header(address)
        address += length < 0
        for element_index in range(min(length, len(parsed_values) if column_major else len(plan))):
            row_index, column_index = (
                (element_index, vector_index) if column_major else (vector_index, element_index)
            )
            column = plan[column_index]
            destination = (
                get_address(parsed_values) + row_index * parsed_values.strides[0] + column.offset
            )
            if (
                column.value_type == LIST
                and max(_read_text_header(address)[1], _read_array_header(address)[1]) >= 0
            ):
                address, error_code = _store_list(column, destination, address)
            else:
                address, parsed_value = _parse_item(column, address)
                error_code = store_value(column, destination, parsed_value)
            if error_code:
                return error_code, row_index, column_index
    return 0, 0, 0
