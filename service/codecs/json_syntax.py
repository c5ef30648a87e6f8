"""The syntax check that JSON text must pass before a kernel reads it.

msgspec checks the text without building values. It holds the GIL meanwhile, so large text is split
at commas, and each piece is completed to a JSON document with the brackets that are open there.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.errors import format_value, truncate_text
from ctrserve.features.kernels.intrinsics import get_address, jit_nogil_kernel, load_u8
from ctrserve.features.readers.json_tokens import (
    ARRAY_START,
    COMMA,
    LOWER_CASE_BIT,
    OBJECT_END,
    OBJECT_START,
    QUOTE,
    skip_string,
)
from ctrserve.service.errors import MalformedRequestError

PIECE_BYTES = 2**20  # msgspec checks this much in at most a few milliseconds
NON_FINITE_MESSAGE = "only a feature's value may be NaN or Infinity"

_MAX_DEPTH = 1024  # of text that is split; otherwise msgspec's much higher limit applies
_TOO_DEEP = "the body is nested too deeply"
# An empty array is valid exactly where these literals are, in a string too, and keeps the offsets.
_NON_FINITE_SUBSTITUTES = {b"NaN": b"[ ]", b"-Infinity": b"[       ]", b"Infinity": b"[      ]"}
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")

_skip_document = msgspec.json.Decoder(msgspec.Raw).decode


def check_json_syntax(text: bytes) -> None:
    """Require UTF-8 JSON. NaN, Infinity and -Infinity are accepted, since Python writes them."""
    if len(text) <= PIECE_BYTES:
        _check_document(text, 0, text)
    else:
        for document, offset in split_into_documents(text, PIECE_BYTES):
            _check_document(document, offset, text)
    if not text.isascii():  # msgspec does not validate the strings that it skips
        _check_utf8(text)


def make_repeated_key_error(location: str) -> MalformedRequestError:
    return MalformedRequestError(f"{truncate_text(location, 120)}: this key is repeated")


def _check_document(document: bytes, offset: int, text: bytes) -> None:
    """Check `document`, whose byte 0 corresponds to `text[offset]`."""
    try:
        try:
            _skip_document(document)
        except msgspec.DecodeError:
            for literal, substitute in _NON_FINITE_SUBSTITUTES.items():
                document = document.replace(literal, substitute)
            _skip_document(document)
    except RecursionError:
        raise MalformedRequestError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        reason = truncate_text(str(error), 120)
        if text.startswith(codecs.BOM_UTF8):
            reason = "it has a byte-order mark; save it as UTF-8 without one"
        elif match := _BYTE_OFFSET.search(reason):
            offset += int(match[1])
            excerpt = text[max(offset - 20, 0) : offset + 20].decode(errors="replace")
            reason = f"{reason[: match.start()]}(byte {offset}), near {format_value(excerpt)}"
        raise MalformedRequestError(f"the body is not valid JSON: {reason}") from None


def _check_utf8(text: bytes) -> None:
    offset = 0
    try:
        while offset < len(text):
            end = offset + PIECE_BYTES
            offset += codecs.utf_8_decode(text[offset:end], None, end >= len(text))[1]
    except UnicodeDecodeError as error:
        raise MalformedRequestError(
            f"the body is not valid JSON: invalid UTF-8 (byte {offset + error.start})"
        ) from None


def split_into_documents(text: bytes, piece_bytes: int) -> Iterator[tuple[bytes, int]]:
    """Yield documents that are all valid only if `text` is, each with its offset in `text`."""
    brackets, depth, start, prefix = np.empty(_MAX_DEPTH, np.uint8), 0, 0, b""
    while True:
        end, depth = _find_comma(text, start, start + piece_bytes, brackets, depth)
        if depth > _MAX_DEPTH:
            raise MalformedRequestError(_TOO_DEEP)
        offset, piece = start - len(prefix), memoryview(text)[start : end + 1]
        if end >= len(text):
            yield b"".join((prefix, piece)) if start else text, offset
            return
        # Both documents have the comma, with a placeholder on the side that they lack.
        opening = brackets[:depth].tobytes()
        placeholder = b"0" if opening[-1] == ARRAY_START else b'"":0'
        closing = opening[::-1].translate(bytes.maketrans(b"[{", b"]}"))
        yield b"".join((prefix, piece, placeholder, closing)), offset
        start, prefix = end, opening.replace(b"{", b'{"":') + b"0"


@jit_nogil_kernel
def _find_comma(
    text: bytes, start: int, min_offset: int, brackets: Any, depth: int
) -> tuple[int, int]:
    """Return the offset of a container's first comma from `min_offset` on, and the depth there.

    `brackets` is the stack of open brackets. The text is unchecked, so every read is bounded.
    """
    base = get_address(text)
    address, end = base + start, base + len(text)
    while address < end:
        byte = load_u8(address)
        if byte == QUOTE:
            address = skip_string(address, end)
            continue
        if byte | LOWER_CASE_BIT == OBJECT_START:
            if depth == len(brackets):
                return address - base, depth + 1
            brackets[depth] = byte
            depth += 1
        elif byte | LOWER_CASE_BIT == OBJECT_END:
            depth = max(depth - 1, 0)
        elif address >= base + min_offset and byte == COMMA and depth:
            break
        address += 1
    return address - base, depth
