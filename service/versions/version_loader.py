"""Loading and unloading the versions of one model, through the copies that the workers share."""

import os
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from ctrserve.common.errors import UserError
from ctrserve.runtime.memory_limits import check_memory_limit
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.store.bundle import read_manifest
from ctrserve.runtime.store.model_store import list_version_numbers
from ctrserve.runtime.store.stored_version import StoredVersion
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion
from ctrserve.service.versions.model_scanner import RETRY_SECONDS
from ctrserve.service.versions.shared_directory import SharedDirectory, measure_file_bytes

_LOADING_NICENESS = 10  # lower priority than scoring, but still a tenth of a busy core


def start_thread[T](function: Callable[[], T], niceness: int = 0) -> Future[T]:
    """Call `function` on a daemon thread. An executor's thread on a hung store would block exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            if sys.platform == "linux":  # where niceness is per thread
                with suppress(OSError):
                    os.nice(niceness)
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="load", daemon=True).start()
    return future


class VersionLoader:
    def __init__(
        self, name: str, settings: Settings, shared_directory: SharedDirectory, worker_index: int
    ) -> None:
        self.versions: dict[int, LoadedVersion] = {}
        self.errors: dict[int, str] = {}
        self._name, self._settings = name, settings
        self._shared_directory, self._worker_index = shared_directory, worker_index
        self._failures: dict[int, tuple[StoredVersion, float]] = {}  # with the time to retry

    def restore_versions(self) -> None:
        """Load the copies that the other workers serve, without reading the store."""
        copies_directory = self._shared_directory.copies_directory / self._name
        for number in list_version_numbers(copies_directory):
            with suppress(Exception):  # the next poll loads it from the store, or reports why not
                scorer = self._create_scorer(copies_directory / str(number))
                self.versions[number] = self._warm_up_version(number, scorer)

    def verify_files(self, stored: StoredVersion) -> None:
        if stored.needs_verification:
            self._call_in_background(stored.check_files)

    def try_load_version(self, number: int, stored: StoredVersion) -> bool:
        """Load `stored` unless it is loaded or in its retry delay. Return whether it is loaded."""
        loaded = self.versions.get(number)
        is_loaded = loaded is not None and loaded.scorer.manifest.digest == stored.digest
        if is_loaded and self._shared_directory.has_copy(self._name, number):
            return True
        failed_version, retry_at = self._failures.get(number, (None, 0.0))
        if failed_version is stored and monotonic() < retry_at:
            return is_loaded
        try:
            with self._shared_directory.fork_lock:
                self._load_version(number, stored, is_loaded)
        except Exception as error:  # no load error may affect the other versions
            self._failures[number] = stored, monotonic() + RETRY_SECONDS
            self.errors[number] = str(error)[:400]
            if loaded is None:
                self._shared_directory.discard_copy(self._name, number)
            return is_loaded
        self._failures.pop(number, None)
        self.errors.pop(number, None)
        return True

    def retain_versions(self, numbers: Collection[int], candidate_numbers: Collection[int]) -> None:
        """Unload the versions not in `numbers`. Keep only the errors of `candidate_numbers`."""
        for number in self.errors.keys() - candidate_numbers:
            del self.errors[number]
            self._failures.pop(number, None)
        for number in self.versions.keys() - numbers:
            del self.versions[number]
            self._shared_directory.discard_copy(self._name, number)
            self._shared_directory.prune_counters(self._name, set(numbers))
            self._failures.clear()  # the freed memory or disk space may be enough for them

    def _load_version(self, number: int, stored: StoredVersion, is_loaded: bool) -> None:
        """With `is_loaded`, only replace the copy, which a replacement worker will need."""
        if not is_loaded:
            self._check_memory(number, stored.path)
        with self._shared_directory.lock_copy(self._name, number) as copy:
            self._call_in_background(partial(self._shared_directory.update_copy, copy, stored))
            if is_loaded:
                return
            # A thread inherits its creator's priority, and a session's pool threads go on to serve.
            if self._settings.threads > 1 or self._settings.device != "cpu":
                scorer = self._create_scorer(copy)
            else:
                scorer = self._call_in_background(partial(self._create_scorer, copy))
        self.versions[number] = self._call_in_background(
            partial(self._warm_up_version, number, scorer)
        )

    def _check_memory(self, number: int, bundle: Path) -> None:
        """Tables are mapped once. Each worker packs the dense weights, 4 bytes for 2 FLOPs a row."""
        bundle_bytes = measure_file_bytes(bundle)
        mapped_bytes = measure_file_bytes(self._shared_directory.copies_directory)
        private_bytes = min(bundle_bytes, 2 * read_manifest(bundle).cost.flops_per_row)
        if not self._shared_directory.has_copy(self._name, number):
            mapped_bytes += bundle_bytes
            private_bytes *= max(1, self._settings.workers)
        try:
            check_memory_limit(mapped_bytes, private_bytes)
        except UserError as error:
            raise UserError(
                f"{bundle} is not loaded: {error}; raise the limit, or unload held versions with"
                " `ctrserve route --promote N` or `--reject N`"
            ) from None

    def _create_scorer(self, copy: Path) -> Scorer:
        settings = self._settings
        return Scorer(
            copy,
            device=settings.device,
            cuda_graphs=settings.cuda_graphs,
            threads=settings.threads,
            verified_copy=True,
        )

    def _warm_up_version(self, number: int, scorer: Scorer) -> LoadedVersion:
        counters_directory = self._shared_directory.get_counters_directory(self._name, number)
        return LoadedVersion(self._name, number, scorer, counters_directory, self._worker_index)

    def _call_in_background[T](self, function: Callable[[], T]) -> T:
        """Call `function` at low priority, once the server has requests to give way to."""
        if not self._shared_directory.has_opened():
            return function()
        return start_thread(function, _LOADING_NICENESS).result()
