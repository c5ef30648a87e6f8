"""Repeated reads of one model's directory, which wait until changed files have settled."""

from pathlib import Path
from time import monotonic

from ctrserve.runtime.store.model_store import list_version_numbers, read_version_inodes
from ctrserve.runtime.store.stored_model import StoredModel
from ctrserve.runtime.store.stored_version import Fingerprint, StoredVersion, read_fingerprint

SETTLE_SECONDS = 1.5  # files that have changed more recently may still be in a copy or a deletion
RETRY_SECONDS = 60  # for an unchanged bundle: the error may be transient, such as a full disk


class _Entry:
    def __init__(self, path: Path, inode: int, changed_at: float) -> None:
        self.version, self.inode, self.read_at = StoredVersion(path), inode, monotonic()
        self.fingerprint: Fingerprint = self.version.fingerprint  # the latest that was observed
        self.changed_at = changed_at


class ModelScanner:
    """Reads a new version at once, since `export` publishes it atomically, and a changed one later."""

    def __init__(self, model_directory: Path, *, assume_settled: bool) -> None:
        """`assume_settled` applies to the first scan, so that start-up reports errors at once."""
        self.directory = model_directory
        self._entries: dict[int, _Entry] = {}
        self._watched_numbers: set[int] = set()
        self._old_numbers = frozenset[int]()  # found before the latest scan, which may be running
        self._assume_settled = assume_settled
        self._changed_at = self._scanned_at = float("-inf")

    def scan_model(self) -> StoredModel:
        self._scanned_at, self._old_numbers = monotonic(), frozenset(self._entries)
        inodes = read_version_inodes(self.directory)
        entries = {number: self._update_entry(number, inodes[number]) for number in sorted(inodes)}
        if self._entries.keys() - entries.keys():
            self._changed_at = monotonic()
        self._changed_at = max([self._changed_at, *(e.changed_at for e in entries.values())])
        self._entries, self._watched_numbers, self._assume_settled = entries, set(), False
        return StoredModel(self.directory, {n: entry.version for n, entry in entries.items()})

    def watch_version(self, number: int) -> None:
        """Make the next scan look for changes to the version's files. Most are old and unused."""
        self._watched_numbers.add(number)

    def is_settled(self, number: int | None = None) -> bool:
        """Return whether the version, or by default the whole directory, has stopped changing."""
        entry = None if number is None else self._entries.get(number)
        return (
            self._scanned_at - (entry.changed_at if entry else self._changed_at) >= SETTLE_SECONDS
        )

    def read_new_input_names(self) -> frozenset[str]:
        """Return the input names of the versions published recently. Thread-safe."""
        numbers = set(list_version_numbers(self.directory)) - self._old_numbers
        return frozenset().union(
            *(StoredVersion(self.directory / str(number)).input_names for number in numbers)
        )

    def _update_entry(self, number: int, inode: int) -> _Entry:
        path, entry = self.directory / str(number), self._entries.get(number)
        if entry is None or entry.inode != inode:
            return _Entry(path, inode, float("-inf") if self._assume_settled else monotonic())
        has_error = entry.version.error is not None
        is_outdated = entry.fingerprint != entry.version.fingerprint
        if not (has_error or is_outdated or number in self._watched_numbers):
            return entry
        if (fingerprint := read_fingerprint(path)) != entry.fingerprint:
            entry.fingerprint, entry.changed_at = fingerprint, monotonic()
        elif self.is_settled(number) and (
            is_outdated or (has_error and monotonic() - entry.read_at >= RETRY_SECONDS)
        ):
            return _Entry(path, inode, entry.changed_at)
        return entry
