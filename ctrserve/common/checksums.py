"""SHA-256 checksums of files, and the checksum that a JSON record holds of itself."""

import hashlib
from pathlib import Path

import msgspec

CHECKSUM_PLACEHOLDER = "0" * 64


class _ChecksumsField(msgspec.Struct):
    checksums: dict[str, str] = {}


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def insert_checksum(data: bytes) -> bytes:
    """Replace the last `CHECKSUM_PLACEHOLDER` in `data` with the SHA-256 of `data`."""
    return _replace_last(data, CHECKSUM_PLACEHOLDER, hashlib.sha256(data).hexdigest())


def get_stored_checksum(data: bytes, file_name: str) -> str | None:
    """Return the entry for `file_name` in the `checksums` field of the JSON record `data`."""
    return msgspec.json.decode(data, type=_ChecksumsField).checksums.get(file_name)


def matches_inserted_checksum(data: bytes, checksum: str) -> bool:
    """Return whether `data` is unchanged since `insert_checksum` wrote `checksum` into it."""
    original_data = _replace_last(data, checksum, CHECKSUM_PLACEHOLDER)
    return hashlib.sha256(original_data).hexdigest() == checksum


def _replace_last(data: bytes, old: str, new: str) -> bytes:
    return new.encode().join(data.rsplit(old.encode(), 1))
