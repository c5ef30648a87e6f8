"""A model's directory, `STORE/NAME`: its versions, route and history, and the roles they imply.

The server, `route`, `export` and `Scorer` all read a model through `StoredModel`.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.bundle import BundleError
from ctrserve.runtime.store.history import HISTORY_FILE, History, read_history
from ctrserve.runtime.store.model_store import is_bundle, list_version_numbers
from ctrserve.runtime.store.roles import Roles, assign_roles, find_live_version
from ctrserve.runtime.store.routing import ROUTE_FILE, Route, is_route_file_empty, read_route
from ctrserve.runtime.store.stored_version import StoredVersion, is_withdrawn


class StoredModel:
    """A snapshot of a model's directory. `versions` are read from it unless they are given."""

    def __init__(
        self, directory: Path, versions: Mapping[int, StoredVersion] | None = None
    ) -> None:
        self.directory = directory
        if versions is None:
            versions = {
                number: StoredVersion(directory / str(number))
                for number in list_version_numbers(directory)
            }
        self.versions = versions
        self.held_by_number = {number: version.is_held for number, version in versions.items()}
        self.file_errors: dict[str, str] = {}  # by file name
        self.history = History()
        try:
            self.history = read_history(directory)
        except (UserError, OSError) as error:
            self.file_errors[HISTORY_FILE] = str(error)
        self.has_route_file = False
        self.route: Route | None = None  # None if the file is damaged
        try:
            self.route = self._read_route()
        except (UserError, OSError) as error:
            self.file_errors[ROUTE_FILE] = str(error)
            # A crash or an interrupted copy leaves an empty file. Other damage may be an edit that
            # the history lacks, and a default route is no evidence against a rollback.
            if self.history.route != Route() and is_route_file_empty(directory):
                self.route = self.history.route

    def require_route(self) -> Route:
        """A damaged route file may have held a rollback, so no other route is safe."""
        if self.route is None:
            raise UserError(self.file_errors[ROUTE_FILE])
        return self.route

    def is_usable(self, number: int) -> bool:
        return self._is_recorded_bundle(number) and self.versions[number].check_files()

    def find_live_version(self, route: Route | None = None) -> int | None:
        return find_live_version(self.held_by_number, route or self.require_route(), self.is_usable)

    def assign_roles(self) -> Roles:
        return assign_roles(self.held_by_number, self.require_route(), self.is_usable)

    def collect_input_names(self) -> frozenset[str]:
        """Return the input names of every version, including the deleted ones."""
        names = {version.input_names for version in self.versions.values()}
        return frozenset(self.history.input_names).union(*names)

    def collect_errors(self) -> dict[int | str, str]:
        """Return the known errors, by version number or file name."""
        errors: dict[int | str, str] = dict(self.file_errors.items())
        route = self.route or Route()
        for number in (route.pin, route.canary, route.shadow):
            if number is not None and number not in self.versions:
                errors[number] = f"{self.directory / str(number)} is in the route and is missing"
        for number in self.versions.keys() - route.rejected:
            if error := self.get_version_error(number):
                errors[number] = error
        is_rolled_back = route.pin is None and (route.rejected or route.skipped)
        if is_rolled_back and find_live_version(self.held_by_number, route, lambda _: True) is None:
            errors["live"] = f"each version of {self.directory} is held, rejected or rolled back"
        return {} if route.retired else errors

    def get_version_error(self, number: int) -> str | None:
        version = self.versions[number]
        if version.digest is None or self._is_recorded_bundle(number):
            return version.error
        return (
            f"{version.path} is not the bundle that was published as version {number}; restore"
            " that bundle, or move this one to a new number"
        )

    def _is_recorded_bundle(self, number: int) -> bool:
        digest = self.versions[number].digest
        return self.history.digests.get(number, digest) == digest

    def _read_route(self) -> Route:
        route, route_copy = read_route(self.directory), self.history.route
        if route is not None:
            self.has_route_file = True
            rejected = {*route.rejected, *(route_copy.rejected if route_copy else ())}
            return replace(route, rejected=tuple(sorted(rejected)))
        if route_copy is None:  # from release 0.1, copied by hand, or partly restored
            numbers = sorted(
                n for n, version in self.versions.items() if is_withdrawn(version.path)
            )
            if not numbers:
                return Route()
            route_copy = Route(skipped=tuple(numbers))
        self.file_errors[ROUTE_FILE] = (
            f"{self.directory / ROUTE_FILE} is missing, and its rollbacks still apply; restore it,"
            " or write it again with `ctrserve route --pin N` or `--latest`"
        )
        return route_copy


def find_bundle(path: str | Path) -> Path:
    """Return the bundle at `path`, or the live version's if `path` is `STORE/NAME`."""
    path = Path(path)
    if is_bundle(path):
        return path
    if not path.exists():
        raise BundleError(f"{path} does not exist")
    if not list_version_numbers(path):
        raise BundleError(
            f"{path} is neither a bundle nor a model's directory, STORE/NAME, in a store"
        )
    model = StoredModel(path)
    live, errors = model.find_live_version(), model.collect_errors()
    if live is None:
        cause = "it is retired" if model.require_route().retired else "its versions are held"
        raise BundleError(
            f"{path} has no live version: {'; '.join(list(errors.values())[-2:]) or cause};"
            f" give a version's directory, such as {path / str(max(model.versions))}"
        )
    for subject, error in errors.items():
        if isinstance(subject, str) or subject > live:
            logging.getLogger("ctrserve").warning("using version %d: %s", live, error)
    return path / str(live)
