"""The checksum that a manifest holds of itself, computed from the file's bytes in every format."""

import hashlib
import json

import msgspec

from ctrserve.common.checksums import get_stored_checksum, matches_inserted_checksum

_CHECKSUM_KEY = "manifest.json"


def has_valid_checksum(data: bytes, format_number: int) -> bool:
    checksum = get_stored_checksum(data, _CHECKSUM_KEY)
    if not checksum:
        return False
    if format_number == 1:
        return hashlib.sha256(_canonicalize_json(data)).hexdigest() == checksum
    return matches_inserted_checksum(data, checksum)


def _canonicalize_json(data: bytes, path: tuple[str | None, ...] = ()) -> bytes:
    """Return what format 1 hashes: sorted keys, no whitespace, and no checksum of the manifest.

    Scalars are copied from `data`, so the result does not depend on how an encoder spells them.
    `path` holds the keys that lead to `data`, with None for an array item.
    """
    first_byte = data.lstrip()[:1]
    if first_byte == b"[":
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
        return b"[%b]" % b",".join(_canonicalize_json(bytes(item), (*path, None)) for item in items)
    if first_byte == b"{":
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        return b"{%b}" % b",".join(
            json.dumps(key, ensure_ascii=False).encode()
            + b":"
            + _canonicalize_json(bytes(members[key]), (*path, key))
            for key in sorted(members)
            if (*path, key) != ("checksums", _CHECKSUM_KEY)
        )
    return data
