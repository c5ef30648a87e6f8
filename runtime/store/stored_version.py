"""One version's directory in a store, as it was when it was read."""

import os
from contextlib import suppress
from pathlib import Path

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.bundle import DATA_FILES, read_manifest, verify_files
from ctrserve.runtime.store.model_store import MANIFEST_FILE

# Marks a version that the route keeps from going live. It travels with the version's directory,
# so a rollback also holds in a restored store whose route file has not arrived.
_WITHDRAWN_FILE = ".withdrawn"

type Fingerprint = tuple[tuple[int, int, int] | None, ...]


class StoredVersion:
    """`digest` is None if the manifest is unreadable. `error` says why the version is unusable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fingerprint = read_fingerprint(path)
        self.digest: str | None = None
        self.error: str | None = None
        self.is_held, self.input_names = False, frozenset[str]()
        self._is_verified = False
        try:
            manifest = read_manifest(path)
        except (UserError, OSError) as error:
            self.error = str(error)
            return
        schema = manifest.schema
        self.digest, self.is_held = manifest.digest, manifest.held
        self.input_names = frozenset([*(c.name for c in schema.get_columns()), *schema.ignored])

    @property
    def needs_verification(self) -> bool:
        return self.error is None and not self._is_verified

    def check_files(self) -> bool:
        """Return whether the files match their checksums, which are computed once."""
        if self.needs_verification:
            try:
                verify_files(self.path)
                self._is_verified = True
            except (UserError, OSError) as error:
                self.error = str(error)
        return self.error is None


def read_fingerprint(bundle: Path) -> Fingerprint:
    """Return a value that differs after any change to the bundle's files."""
    return tuple(_read_file_identity(f"{bundle}/{name}") for name in (MANIFEST_FILE, *DATA_FILES))


def _read_file_identity(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116  (every poll calls this, and a Path doubles its cost)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


def is_withdrawn(bundle: Path) -> bool:
    """The marker holds the version number, so it does not apply to a copy with another number."""
    with suppress(OSError):
        return (bundle / _WITHDRAWN_FILE).read_bytes() == bundle.name.encode()
    return False


def set_withdrawn(bundle: Path, withdrawn: bool) -> None:
    with suppress(OSError):  # a read-only or deleted version must not prevent a rollback
        if withdrawn != is_withdrawn(bundle):
            (bundle / _WITHDRAWN_FILE).unlink(missing_ok=True)  # it may be a hard link
            if withdrawn:
                (bundle / _WITHDRAWN_FILE).write_text(bundle.name)
