"""The route that a server applies: the store's, unless the store has lost a later one."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.history import HISTORY_FILE, History, read_history, write_history
from ctrserve.runtime.store.routing import ROUTE_FILE, Route
from ctrserve.runtime.store.stored_model import StoredModel


class RouteTracker:
    """Keeps the latest history and route, and saves them in `directory` for replacement workers."""

    def __init__(self, directory: Path) -> None:
        self.history = History()
        self.error: str | None = None  # why the route does not come from the store's route file
        self._directory = directory
        with suppress(UserError, OSError):
            self.history = read_history(directory)
        self._saved_history = self.history

    def update_route(self, stored: StoredModel) -> Route | None:
        """Return the route to apply, or None if the store's is damaged and no other is known."""
        known = self.history
        if known.route is not None and known.route.retired and not stored.versions:
            known = History()  # the model was deleted after it was retired, so its name is free
        route, self.error = stored.route, stored.file_errors.get(ROUTE_FILE)
        is_backup = stored.history.is_ancestor_of(known)
        if route is None:
            route = known.route
        elif route != known.route and (is_backup or _has_lost_route(stored, known)):
            route = known.route
            self.error = (
                f"{stored.directory / ROUTE_FILE} is missing or older than the route in use, which"
                " still applies; restore it, or write it again with `ctrserve route --pin N` or"
                " `--latest`"
            )
        history = known if is_backup or not stored.history.revisions else stored.history
        if not history.revisions and self.error is None:  # no command has recorded the versions
            digests = {
                n: version.digest for n, version in stored.versions.items() if version.digest
            }
            history = replace(history, digests=digests)
        input_names = tuple(sorted(stored.collect_input_names().union(known.input_names)))
        self.history = replace(history, route=route, input_names=input_names)
        return route

    def save_history(self) -> None:
        if self.history != self._saved_history or not (self._directory / HISTORY_FILE).exists():
            write_history(self._directory, self.history)
            self._saved_history = self.history


def _has_lost_route(stored: StoredModel, known: History) -> bool:
    """Return whether `stored` has no route file, and no record that supersedes the known route."""
    if stored.has_route_file or known.route is None:
        return False
    if stored.history.revisions:  # its copy lacks an edit made by hand or by release 0.1
        return stored.history.revisions == known.revisions
    skipped = known.route.skipped
    if known.route == Route(skipped=skipped) and set(stored.require_route().skipped) >= set(
        skipped
    ):
        return False  # the markers in the versions' directories say as much
    # A directory whose numbers identify other bundles is a new model, and needs no route.
    return all(
        version.digest in (None, known.digests.get(number, version.digest))
        for number, version in stored.versions.items()
    )
