"""The temporary directory that one server's workers share: verified bundle copies and counters.

The workers map the same copies, so tables are in memory once, and a replacement worker finds the
versions that the others serve regardless of the store's state.
"""

import errno
import fcntl
import os
import shutil
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctrserve.common.filesystem import create_staging_directory, lock_directory
from ctrserve.runtime.store.bundle import BundleError, read_manifest
from ctrserve.runtime.store.model_store import list_version_numbers
from ctrserve.runtime.store.snapshot import copy_and_verify_bundle
from ctrserve.runtime.store.stored_version import StoredVersion, read_fingerprint
from ctrserve.service.monitoring.counters import restore_counter_files

_MAX_COUNTED_VERSIONS = 100  # per model; bounds the number of metric series


def measure_file_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`, from which others may be deleting."""
    byte_count = 0
    for parent, _, names in directory.walk(follow_symlinks=True):
        for name in names:
            with suppress(OSError):
                byte_count += (parent / name).stat().st_size
    return byte_count


class SharedDirectory:
    def __init__(self, root: Path) -> None:
        self.copies_directory = root / "bundles"  # laid out as a store
        self.worker_counters_directory = root / "workers"
        self._version_counters_directory = root / "versions"
        self._root, self._owner_id = root, os.geteuid()  # a worker may change its user later
        self.create_directories()
        # A fork waits for a load to end. Otherwise the child would inherit its locks (the flock on
        # a copy, and those inside libraries) without the thread that releases them.
        lock = self.fork_lock = threading.Lock()
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
        self._index_descriptor = os.open(root / "worker-indices", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._index_descriptor)

    def create_directories(self) -> None:
        """Create the root if it has been removed, unless another user has taken its name."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        if self._root.lstat().st_uid not in (os.geteuid(), self._owner_id):
            raise PermissionError(errno.EACCES, "it belongs to another user", str(self._root))
        self.copies_directory.mkdir(exist_ok=True)

    def has_opened(self) -> bool:
        """Return whether a worker has loaded the whole store, so that the copies are complete."""
        return (self._root / "opened").exists()

    def mark_opened(self) -> None:
        if not self.has_opened():
            (self._root / "opened").touch()

    def claim_worker_index(self) -> int:
        """Return the lowest index that no other process holds, and hold it until this one exits.

        Index `i` is a record lock on byte `i`. Unlike an flock, it is not inherited by a fork.
        """
        index = 0
        while True:
            try:
                fcntl.lockf(self._index_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
            except BlockingIOError, PermissionError:  # POSIX allows either for a held lock
                index += 1
            else:
                return index

    def has_copy(self, name: str, number: int) -> bool:
        return all(read_fingerprint(self.copies_directory / name / str(number)))

    @contextmanager
    def lock_copy(self, name: str, number: int) -> Iterator[Path]:
        """Yield the path of a version's copy, which no other worker changes meanwhile."""
        (self.copies_directory / name).mkdir(exist_ok=True)
        with lock_directory(self.copies_directory / name):
            yield self.copies_directory / name / str(number)

    def update_copy(self, copy: Path, stored: StoredVersion) -> None:
        """Make `copy`, which must be locked, a verified copy of `stored`."""
        if all(read_fingerprint(copy)) and read_manifest(copy).digest == stored.digest:
            return
        with create_staging_directory(copy.parent) as staging_directory:
            copy_and_verify_bundle(stored.path, staging_directory)
            if read_manifest(staging_directory).digest != stored.digest:
                raise BundleError(f"{stored.path} was replaced while it was being read")
            shutil.rmtree(copy, ignore_errors=True)
            staging_directory.rename(copy)

    def discard_copy(self, name: str, number: int) -> None:
        """Delete a version's copy. Existing memory mappings of its files stay valid."""
        copy = self.copies_directory / name / str(number)
        with suppress(OSError), self.fork_lock, lock_directory(copy.parent):
            shutil.rmtree(copy)

    def get_counters_directory(self, name: str, number: int) -> Path:
        return self._version_counters_directory / name / str(number)

    def restore_counters(self) -> None:
        restore_counter_files(self._root)

    def prune_counters(self, name: str, loaded_numbers: set[int]) -> None:
        numbers = list_version_numbers(self._version_counters_directory / name)
        for number in numbers[:-_MAX_COUNTED_VERSIONS]:
            if number not in loaded_numbers:
                shutil.rmtree(self.get_counters_directory(name, number), ignore_errors=True)

    def iter_version_counter_directories(self) -> Iterator[tuple[str, int, Path]]:
        for model_directory in sorted(self._version_counters_directory.glob("*")):
            for number in list_version_numbers(model_directory):
                yield model_directory.name, number, model_directory / str(number)
