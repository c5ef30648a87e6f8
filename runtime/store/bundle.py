"""The bundle: an immutable directory that scores raw rows without torch."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from ctrserve.common.checksums import CHECKSUM_PLACEHOLDER, compute_file_checksum, insert_checksum
from ctrserve.common.errors import UserError
from ctrserve.common.stored_format import Fields, StoredFormat
from ctrserve.features import vocabulary
from ctrserve.features.schema import Schema
from ctrserve.runtime.store.manifest_checksum import has_valid_checksum
from ctrserve.runtime.store.model_store import MANIFEST_FILE, is_bundle

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.weights"
SAMPLE_FILE = "sample.json"
DATA_FILES = (GRAPH_FILE, WEIGHTS_FILE, vocabulary.FILE_NAME, SAMPLE_FILE)

Precision = Literal["fp32", "fp16", "int8"]


class BundleError(UserError):
    """A directory is not a complete, readable bundle."""


class Cost(msgspec.Struct, kw_only=True):
    parameters: int
    flops_per_row: int
    weight_bytes: int


class Manifest(msgspec.Struct, kw_only=True):
    kind: str
    precision: Precision
    held: bool = False  # receives traffic only by version number or through a route
    created: str
    cost: Cost
    checks: dict[str, Any]
    schema: Schema
    diagnostics: dict[str, Any] | None = None  # weight statistics, displayed by `inspect`
    # Must be the last field, for `insert_checksum`.
    checksums: dict[str, str] = {}  # SHA-256 of each file, including the manifest

    @property
    def digest(self) -> str:
        """The bundle's identity: the manifest's checksum, which covers the other checksums."""
        return self.checksums[MANIFEST_FILE]


def _migrate_format_1(fields: Fields) -> Fields:
    """Keep every field, including the digest: the formats differ in how it is computed."""
    return fields


_MANIFEST_FORMAT = StoredFormat(Manifest, [_migrate_format_1], error_type=BundleError)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` with checksums to a directory that contains all of `DATA_FILES`."""
    checksums = {name: compute_file_checksum(directory / name) for name in DATA_FILES}
    checksums[MANIFEST_FILE] = CHECKSUM_PLACEHOLDER
    data = _MANIFEST_FORMAT.encode_record(msgspec.structs.replace(manifest, checksums=checksums))
    (directory / MANIFEST_FILE).write_bytes(insert_checksum(data))


def read_manifest(directory: Path) -> Manifest:
    """Read a manifest of any released format, and verify its own checksum."""
    if not is_bundle(directory):
        raise BundleError(f"{directory} is not a bundle: it has no {MANIFEST_FILE}")
    path = directory / MANIFEST_FILE
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from error

    def verify_checksum(format_number: int) -> None:
        if not has_valid_checksum(data, format_number):
            raise BundleError(f"{path} has changed since export; export the run again")

    return _MANIFEST_FORMAT.decode_record(data, path, verify_checksum)


def verify_files(directory: Path, display_path: Path | None = None) -> None:
    """Verify each file's checksum. Error messages name `display_path`, if given."""
    manifest, display_path = read_manifest(directory), display_path or directory
    for name in DATA_FILES:
        if not (directory / name).is_file():
            raise BundleError(f"{display_path} is incomplete: it has no {name}")
        if compute_file_checksum(directory / name) != manifest.checksums.get(name):
            raise BundleError(f"{display_path / name} is damaged: its checksum does not match")
