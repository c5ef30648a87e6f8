"""Keeps one model's loaded versions synchronized with its directory in the store."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from time import monotonic

from ctrserve.runtime.store.model_store import find_unused_entries
from ctrserve.runtime.store.roles import Roles, assign_roles, find_live_version
from ctrserve.runtime.store.routing import ROUTE_FILE, Route
from ctrserve.runtime.store.stored_model import StoredModel
from ctrserve.service.monitoring.counters import WorkerCounters
from ctrserve.service.monitoring.logs import log_event
from ctrserve.service.settings import Settings
from ctrserve.service.versions.error_reporter import ErrorReporter
from ctrserve.service.versions.model_scanner import ModelScanner
from ctrserve.service.versions.model_snapshot import ModelSnapshot
from ctrserve.service.versions.route_tracker import RouteTracker
from ctrserve.service.versions.shared_directory import SharedDirectory
from ctrserve.service.versions.version_loader import VersionLoader, start_thread

_NAME_SCAN_TIMEOUT_SECONDS = 0.25


class ModelWatcher:
    """Serves the roles that the store implies, as a restarted server would.

    A loaded version that is deleted or damaged in the store is retained while the store is
    incomplete or changing, and while no other version can be live.

    `refresh_model` runs on the polling thread. The event loop reads `model` and calls
    `refresh_input_names`, neither of which blocks on the store.
    """

    def __init__(
        self,
        model_directory: Path,
        settings: Settings,
        shared_directory: SharedDirectory,
        worker_index: int,
        counters: WorkerCounters,
        *,
        assume_settled: bool = False,
    ) -> None:
        name = model_directory.name
        self.model = self._logged_model = ModelSnapshot(name)
        self.reporter = ErrorReporter(counters, name)
        self._scanner = ModelScanner(model_directory, assume_settled=assume_settled)
        self._loader = VersionLoader(name, settings, shared_directory, worker_index)
        self._tracker = RouteTracker(shared_directory.copies_directory / name)
        self._input_names, self._names_lock = frozenset(settings.ignore), threading.Lock()
        self._name_scan: Future[None] | None = None
        self._name_scan_deadline = 0.0
        self._is_awaiting_restore = False

    def restore_model(self) -> None:
        """Serve what the other workers serve, without reading the store."""
        if (route := self._tracker.history.route) is not None:
            self._loader.restore_versions()
            self._add_input_names(self._tracker.history.input_names)
            roles = assign_roles(self._get_loaded_held_flags(), route, lambda _: True)
            self._publish_roles(roles, route)
            self._log_roles()

    async def refresh_input_names(self) -> None:
        """Accept the input names of versions published since the last poll, if the store responds."""
        if self._name_scan is None or self._name_scan.done():
            self._name_scan_deadline = monotonic() + _NAME_SCAN_TIMEOUT_SECONDS
            self._name_scan = start_thread(
                lambda: self._add_input_names(self._scanner.read_new_input_names())
            )
        if (timeout_seconds := self._name_scan_deadline - monotonic()) > 0:
            await asyncio.wait([asyncio.wrap_future(self._name_scan)], timeout=timeout_seconds)

    def refresh_model(self) -> None:
        stored, old_history = self._scanner.scan_model(), self._tracker.history
        route = self._tracker.update_route(stored)
        self._add_input_names(self._tracker.history.input_names)
        if not stored.versions:
            self._is_awaiting_restore = True
        elif self._tracker.history.revisions != old_history.revisions or route != old_history.route:
            self._is_awaiting_restore = False  # a command has accepted the store as it is
        if route is not None:
            self._apply_route(stored, route)
        self._report_errors(stored)
        self._tracker.save_history()

    def _apply_route(self, stored: StoredModel, route: Route) -> None:
        loader, candidate_numbers = self._loader, set[int]()

        @cache
        def is_intact(number: int) -> bool:
            candidate_numbers.add(number)
            self._scanner.watch_version(number)
            if number in stored.versions:
                loader.verify_files(stored.versions[number])
            return number in stored.versions and stored.is_usable(number)

        def is_usable(number: int) -> bool:
            if is_intact(number):
                return loader.try_load_version(number, stored.versions[number])
            return retains_versions and number in loader.versions

        held_by_number = stored.held_by_number | {
            number: is_held
            for number, is_held in self._get_loaded_held_flags().items()
            if number not in stored.versions or stored.get_version_error(number)
        }
        if self._is_awaiting_restore and stored.versions:
            self._is_awaiting_restore = not all(map(is_intact, loader.versions))
        retains_versions = (
            self._is_awaiting_restore
            or self._tracker.error is not None
            or not self._scanner.is_settled()
        )
        if (live := find_live_version(held_by_number, route, is_usable)) is None:
            retains_versions = True
        elif self.model.live not in (None, loader.versions[live]):
            # A rollback does not wait for the other roles' versions to load.
            loaded_flags = {n: held_by_number[n] for n in loader.versions}
            roles = assign_roles(loaded_flags, route, lambda n: n == live or is_usable(n))
            self._publish_roles(roles, route)
        roles = assign_roles(held_by_number, route, is_usable)
        roles = self._keep_live_version(roles, route, is_intact)
        self._publish_roles(roles, route)
        loader.retain_versions(self.model.versions, candidate_numbers)
        self._log_roles()

    def _keep_live_version(
        self, roles: Roles, route: Route, is_intact: Callable[[int], bool]
    ) -> Roles:
        """Keep serving if this host, for lack of memory or disk space, cannot load the pin."""
        live = self.model.live
        if roles.live is not None or live is None or route.retired or live.number in route.rejected:
            return roles
        if route.pin is None or not is_intact(route.pin):
            return roles
        return roles._replace(live=live.number)

    def _get_loaded_held_flags(self) -> dict[int, bool]:
        return {n: version.scorer.manifest.held for n, version in self._loader.versions.items()}

    def _publish_roles(self, roles: Roles, route: Route) -> None:
        roles_by_number = roles.map_versions()
        versions = {number: self._loader.versions[number] for number in roles_by_number}
        live, canary, shadow = (
            None if number is None else versions[number]
            for number in (roles.live, roles.canary, roles.shadow)
        )
        model = ModelSnapshot(
            self.model.name, versions, roles_by_number, live, canary, route.canary_percent, shadow
        )
        if model != self.model:
            with self._names_lock:
                for version in versions.values():
                    version.set_ignored_names(self._input_names)
                for version in (*self.model.versions.values(), *versions.values()):
                    version.receives_traffic = version in (live, canary)
                self.model = model

    def _log_roles(self) -> None:
        if self.model is not self._logged_model:
            self._logged_model = self.model
            log_event(logging.INFO, "serving", model=self.model.name, versions=self.model.roles)

    def _add_input_names(self, names: Iterable[str]) -> None:
        """Make every loaded version accept `names` in requests."""
        with self._names_lock:
            if not self._input_names.issuperset(names):
                self._input_names = self._input_names.union(names)
                for version in self.model.versions.values():
                    version.set_ignored_names(self._input_names)

    def _report_errors(self, stored: StoredModel) -> None:
        errors = stored.collect_errors()
        errors.update(self._loader.errors.items())
        unused_entries = find_unused_entries(stored.directory, is_store=False)
        errors.update(unused_entries.errors.items())
        self.reporter.set_unused_files(unused_entries.files)
        if self._tracker.error is not None and stored.versions:
            errors[ROUTE_FILE] = self._tracker.error
        for number in self.model.versions.keys() - stored.versions.keys():
            errors[number] = f"{stored.directory / str(number)} is missing; its loaded copy serves"
        # Files that are still being copied or deleted are not an error yet.
        old_errors = self.reporter.errors
        self.reporter.set_errors(
            {
                subject: message
                for subject, message in errors.items()
                if subject in old_errors
                or self._scanner.is_settled(subject if isinstance(subject, int) else None)
            }
        )
