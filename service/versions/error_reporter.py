"""Logging and counting of the errors in a store: once each, however many polls find them."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.monitoring.logs import log_event


class ErrorReporter:
    def __init__(self, counters: WorkerCounters, model_name: str | None = None) -> None:
        self.errors: Mapping[int | str, str] = {}  # by version number or file name
        self._unused_files: set[Path] = set()
        self._counters, self._model_name = counters, model_name

    def set_errors(self, errors: Mapping[int | str, str]) -> None:
        for subject, message in errors.items():
            if self.errors.get(subject) != message:
                self._counters.load_failures[0] += 1
                log_event(
                    logging.ERROR,
                    "cannot load",
                    model=self._model_name,
                    version=subject,
                    cause=message,
                )
        self.errors = errors

    def set_unused_files(self, paths: Iterable[Path]) -> None:
        """Log each new one, without counting it as a failure."""
        old_paths, self._unused_files = self._unused_files, set(paths)
        for path in sorted(self._unused_files - old_paths):
            log_event(logging.WARNING, "ignoring a file in the store", path=path)
