"""Writing to a model's directory: a new version or route, and the history that records it."""

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ctrserve.common.errors import UserError, format_value
from ctrserve.common.filesystem import commit_directory, lock_directory
from ctrserve.runtime.store.history import HISTORY_FILE, History, write_history
from ctrserve.runtime.store.model_store import is_version_number
from ctrserve.runtime.store.routing import Route, write_route
from ctrserve.runtime.store.stored_model import StoredModel
from ctrserve.runtime.store.stored_version import StoredVersion, set_withdrawn

_MAX_REVISIONS = 500


@contextmanager
def lock_model(model_directory: Path) -> Iterator[StoredModel]:
    """Yield the model's state, which no other command on this host changes meanwhile."""
    with lock_directory(model_directory):
        model = StoredModel(model_directory)
        if HISTORY_FILE in model.file_errors:
            raise UserError(model.file_errors[HISTORY_FILE])
        yield model


def save_model(model: StoredModel, route: Route) -> None:
    """Write `route`, and record it and the model's versions in the history."""
    if route != model.route or not model.has_route_file:
        write_route(model.directory, route)
    digests = {n: version.digest for n, version in model.versions.items() if version.digest}
    history = History(
        max_number=_find_max_number(model),
        digests=dict(sorted((digests | model.history.digests).items())),
        input_names=tuple(sorted(model.collect_input_names())),
        route=route,
        revisions=(*model.history.revisions, secrets.token_hex(6))[-_MAX_REVISIONS:],
    )
    write_history(model.directory, history)
    for number, version in model.versions.items():
        is_newer_than_pin = route.pin is not None and number > route.pin
        is_excluded = route.retired or number in route.rejected or number in route.skipped
        set_withdrawn(version.path, is_excluded or (is_newer_than_pin and not version.is_held))


def select_version_number(model: StoredModel, requested_number: int | None = None) -> int:
    """Return the next version's number, which is greater than any that the model has used."""
    max_number = _find_max_number(model)
    number = max_number + 1 if requested_number is None else requested_number
    if type(number) is not int or not is_version_number(str(number)) or number < 1:
        raise UserError(
            f"version must be a positive integer of up to 18 digits, got {format_value(number)}"
        )
    if number <= max_number:
        raise UserError(
            f"version must be greater than {max_number}, the highest number that"
            f" {model.directory} has used, got {number}"
        )
    return number


def publish_version(
    staging_directory: Path, model_directory: Path, requested_number: int | None = None
) -> Path:
    """Rename a complete staging directory to the model's next version number."""
    while True:
        with lock_model(model_directory) as model:
            route, number = model.require_route(), select_version_number(model, requested_number)
            bundle = model_directory / str(number)
            try:
                commit_directory(staging_directory, bundle)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # taken from another host
                    continue
                raise
            versions = {**model.versions, number: StoredVersion(bundle)}
            model = StoredModel(model_directory, versions)
            save_model(model, model.route or route)
            return bundle


def _find_max_number(model: StoredModel) -> int:
    route = model.route or Route()
    routed_numbers = [route.pin, route.replaced, route.canary, route.shadow]
    routed_numbers += [*route.promoted, *route.skipped, *route.rejected]
    return max([model.history.max_number, *model.versions, *filter(None, routed_numbers)])
