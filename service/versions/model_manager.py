"""The models that a worker serves, updated by a thread that polls the store."""

import os
import threading
from pathlib import Path
from time import monotonic

from ctrserve.common.errors import UserError, format_suggestion, truncate_text
from ctrserve.runtime.session_factory import start_device
from ctrserve.runtime.store.model_store import find_unused_entries, list_model_names
from ctrserve.service.errors import NotFoundError
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.monitoring.logs import log_failure
from ctrserve.service.settings import Settings
from ctrserve.service.versions.error_reporter import ErrorReporter
from ctrserve.service.versions.model_scanner import SETTLE_SECONDS
from ctrserve.service.versions.model_snapshot import ModelSnapshot
from ctrserve.service.versions.shared_directory import SharedDirectory
from ctrserve.service.versions.watcher import ModelWatcher

_FIRST_POLL_TIMEOUT_SECONDS = 5  # then a worker that joins a running server serves without it


class ModelManager:
    """`worker_index` names this worker's counter files. By default, a free one is claimed."""

    def __init__(
        self,
        store: Path,
        settings: Settings,
        shared_directory: SharedDirectory,
        worker_index: int | None = None,
    ) -> None:
        self.shared_directory = shared_directory
        self._store, self._settings = store, settings
        self._reset_process_state(worker_index)

    def open(self) -> None:
        """Load the store and start polling. Raise if it has models and none can be loaded."""
        start_device(self._settings.device, self._settings.cuda_graphs)
        if self.shared_directory.has_opened():
            self._join_workers()
            return
        self._refresh_models()
        errors = [
            error
            for watcher in self._watchers.values()
            for error in watcher.reporter.errors.values()
        ]
        if errors and not self.get_models():
            raise UserError(f"nothing in {self._store} can be served: {'; '.join(errors[:2])}")
        self._has_polled.set()
        self.shared_directory.mark_opened()
        threading.Thread(target=self._poll_store, name="store", daemon=True).start()

    def reopen_if_forked(self) -> None:
        """Make a forked process a separate worker, which loads from the shared copies and polls.

        Call it before serving. A fork that never serves, such as a pool's, then loads nothing.
        """
        if self._pid != os.getpid():
            start_device(self._settings.device, self._settings.cuda_graphs)
            self._reset_process_state(None)
            self._join_workers()

    def close(self) -> None:
        if self._pid == os.getpid():  # an inherited event has no waiter, and its lock may be held
            self._stopped.set()

    def get_models(self) -> dict[str, ModelSnapshot]:
        return {
            name: watcher.model
            for name, watcher in self._watchers.items()
            if watcher.model.versions
        }

    def get_watcher(self, name: str) -> ModelWatcher:
        watcher = self._watchers.get(name)
        if watcher is None or not watcher.model.versions:
            suggestion = format_suggestion(name, self.get_models())
            raise NotFoundError(f"there is no model {truncate_text(name)}{suggestion}")
        return watcher

    def get_staleness_seconds(self) -> float:
        """Return the time since the end of the last poll that could read the store."""
        return monotonic() - self._synchronized_at

    def count_store_errors(self) -> int:
        reporters = [self._reporter, *(watcher.reporter for watcher in self._watchers.values())]
        return sum(len(reporter.errors) for reporter in reporters)

    def _reset_process_state(self, worker_index: int | None) -> None:
        """Create everything that two processes cannot share."""
        directory = self.shared_directory
        directory.create_directories()
        self._worker_index = (
            directory.claim_worker_index() if worker_index is None else worker_index
        )
        self.counters = WorkerCounters(directory.worker_counters_directory, self._worker_index)
        self._reporter = ErrorReporter(self.counters)
        self._report_times: dict[str, float] = {}
        self._watchers: dict[str, ModelWatcher] = {}
        self._stopped, self._has_polled = threading.Event(), threading.Event()
        self._synchronized_at = monotonic()
        self._pid = os.getpid()

    def _join_workers(self) -> None:
        """Load the other workers' copies, so that this one can serve even if the store hangs."""
        for name in list_model_names(self.shared_directory.copies_directory):
            self._watchers[name] = self._create_watcher(name)
            self._watchers[name].restore_model()
        threading.Thread(target=self._poll_store, name="store", daemon=True).start()
        self._has_polled.wait(_FIRST_POLL_TIMEOUT_SECONDS)

    def _poll_store(self) -> None:
        settings, stopped = self._settings, self._stopped
        while not stopped.wait(settings.poll_seconds if self._has_polled.is_set() else 0):
            try:
                self._refresh_models()
            except Exception as error:  # polling must survive any error in the store
                log_failure("cannot read the store", error)
            self._has_polled.set()

    def _refresh_models(self) -> None:
        errors: dict[int | str, str] = {}
        try:  # a cleaner of TMPDIR may have removed any of these
            self.shared_directory.create_directories()
            self.shared_directory.restore_counters()
            if self._has_polled.is_set():
                self.shared_directory.mark_opened()
        except OSError as error:
            errors["TMPDIR"] = f"cannot write the server's temporary directory: {error.strerror}"
        names, is_readable = set(self._watchers), True
        try:
            names.update(list_model_names(self._store))
            errors.update(self._find_unused_entries().items())
        except OSError as error:
            errors["store"], is_readable = f"cannot read {self._store}: {error.strerror}", False
        self._watchers = {
            name: self._watchers.get(name) or self._create_watcher(name) for name in sorted(names)
        }
        for name, watcher in self._watchers.items():
            try:
                watcher.refresh_model()
            except OSError as error:  # the other models are still updated
                errors[name] = f"cannot update the model {name}: {error.strerror}"
        self._reporter.set_errors(errors)
        if is_readable:
            self._synchronized_at = monotonic()

    def _find_unused_entries(self) -> dict[str, str]:
        """Return the errors that have lasted: a model that is being copied starts as one."""
        errors, files = find_unused_entries(self._store, is_store=True)
        self._reporter.set_unused_files(files)
        now = monotonic()
        report_at = now + SETTLE_SECONDS if self._has_polled.is_set() else now
        self._report_times = {name: self._report_times.get(name, report_at) for name in errors}
        return {name: error for name, error in errors.items() if now >= self._report_times[name]}

    def _create_watcher(self, name: str) -> ModelWatcher:
        return ModelWatcher(
            self._store / name,
            self._settings,
            self.shared_directory,
            self._worker_index,
            self.counters,
            assume_settled=not self.shared_directory.has_opened(),
        )
