"""Changing a model's route, with validation that prevents an outage."""

from pathlib import Path

from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.bundle import read_manifest
from ctrserve.runtime.store.compatibility import find_breaking_change
from ctrserve.runtime.store.history import HISTORY_FILE
from ctrserve.runtime.store.model_store import list_version_numbers
from ctrserve.runtime.store.publishing import lock_model, save_model
from ctrserve.runtime.store.routing import ROUTE_FILE, Route
from ctrserve.runtime.store.stored_model import StoredModel

_RECORD_FILES = {ROUTE_FILE, HISTORY_FILE}


def check_has_versions(model_directory: Path) -> None:
    if not list_version_numbers(model_directory):
        raise UserError(f"{model_directory} has no versions; give a model's directory, STORE/NAME")


def change_route(
    model_directory: Path,
    *,
    pin: int | None = None,
    latest: bool = False,
    promote: int | None = None,
    retire: bool = False,
    reject: int | None = None,
    canary: tuple[int, float] | None = None,
    shadow: int | None = None,
    force: bool = False,
) -> StoredModel:
    """Apply the options of `ctrserve route`, or none of them. Return the model's new state."""
    if retire and not model_directory.is_dir():
        raise UserError(
            f"{model_directory} is not a directory; to retire a deleted model, create it as an empty"
            " directory first"
        )
    # Replicas serve on after every version is deleted, so such a model can still be retired.
    if not retire or {path.name for path in model_directory.glob("[!.]*")} - _RECORD_FILES:
        check_has_versions(model_directory)
    with lock_model(model_directory) as model:
        selects_live = pin is not None or promote is not None or latest or retire
        if not selects_live:  # only a choice of the live version repairs a damaged route file
            model.require_route()
        route = model.route or model.history.route or Route()
        old_live = model.find_live_version(replace(route, retired=False))
        if selects_live:
            route = replace(_end_canary(route), shadow=None, retired=retire)
        if pin is not None:
            route = _pin_version(route, pin, old_live)
        elif promote is not None:
            route = _promote_version(model, route, promote, old_live)
        elif latest:
            skipped = tuple(n for n in route.skipped if old_live is not None and n < old_live)
            route = replace(route, pin=None, replaced=None, skipped=skipped)
        if reject is not None:
            route = _reject_version(model, route, reject)
        canary_number = canary[0] if canary and canary[1] else None
        if canary is not None:
            route = replace(_end_canary(route), canary=canary_number, canary_percent=canary[1])
        if shadow is not None:
            route = replace(route, shadow=shadow)
        for number in (pin, promote, canary_number, shadow):
            if number is not None:
                _check_version(model, route, number)
        sends_traffic = selects_live or canary_number is not None or shadow is not None
        was_serving = old_live is not None and not route.retired
        if not retire and (sends_traffic or was_serving):
            live = _require_live_version(model, route, reject if reject == old_live else None)
            if live in (shadow, canary_number):
                raise UserError(f"version {live} is live; --pin a different version first")
            if not force:
                _check_clients(model, old_live, live)
                _check_clients(model, old_live, canary_number)
        save_model(model, route)
        return StoredModel(model_directory, model.versions)


def _end_canary(route: Route) -> Route:
    return replace(route, canary=None, canary_percent=0.0)


def _pin_version(route: Route, number: int, live: int | None) -> Route:
    return replace(route, pin=number, replaced=route.replaced if live == number else live)


def _promote_version(model: StoredModel, route: Route, number: int, live: int | None) -> Route:
    """Skip the versions that would outrank `number`, and those that a rollback is excluding."""
    promoted = {*route.promoted, number}
    if live is not None and live < number and model.versions[live].is_held:
        promoted.add(live)  # a pinned version becomes the previous one
    oldest_live = min(n for n in (number, live, route.pin) if n is not None)
    skipped = {
        n
        for n in {*model.versions, *model.history.digests}
        if n > oldest_live and n != live and (n in promoted or not model.held_by_number.get(n))
    }
    is_rollback = live is not None and live > number
    if live is not None and is_rollback:
        skipped.add(live)
    return replace(
        route,
        pin=None,
        replaced=live if is_rollback else route.replaced if live == number else None,
        promoted=tuple(sorted(promoted)),
        skipped=tuple(sorted(skipped.union(route.skipped) - {number})),
    )


def _reject_version(model: StoredModel, route: Route, number: int) -> Route:
    if number not in {*model.versions, *model.history.digests, route.pin, route.canary}:
        raise _make_missing_version_error(model, number)
    route = replace(route, rejected=tuple(sorted({*route.rejected, number})))
    if route.pin == number and (fallback := model.find_live_version(route)) is not None:
        route = replace(route, pin=fallback, replaced=None)  # the newer versions stay excluded
    if route.canary == number:
        route = _end_canary(route)
    return replace(route, shadow=None) if route.shadow == number else route


def _make_missing_version_error(model: StoredModel, number: int) -> UserError:
    newest_numbers = ", ".join(map(str, sorted(model.versions)[-10:]))
    return UserError(f"{model.directory} has no version {number}; its newest are {newest_numbers}")


def _check_version(model: StoredModel, route: Route, number: int) -> None:
    if number not in model.versions:
        raise _make_missing_version_error(model, number)
    if number in route.rejected:
        raise UserError(f"version {number} is rejected, which is permanent; export its run again")
    if not model.is_usable(number):
        raise UserError(model.get_version_error(number))


def _require_live_version(model: StoredModel, route: Route, rejected_live: int | None) -> int:
    if (live := model.find_live_version(route)) is not None:
        return live
    if route.retired:
        raise UserError(f"{model.directory} is retired; restore it with --promote N or --latest")
    if rejected_live is not None:
        raise UserError(
            f"no older version can replace version {rejected_live}; add --promote N or --retire"
        )
    raise UserError(
        f"every version of {model.directory} is held, rejected or damaged; make one live with"
        " --promote N"
    )


def _check_clients(model: StoredModel, live: int | None, number: int | None) -> None:
    if live is None or number is None:
        return
    schemas = [read_manifest(model.versions[n].path).schema for n in (live, number)]
    if breaking_change := find_breaking_change(*schemas):
        raise UserError(
            f"version {number} would reject or misread requests that the live version {live}"
            f" accepts: {breaking_change}. Add --force if the clients already send what it needs"
        )


def format_route_summary(model: StoredModel) -> str:
    route, roles = model.require_route(), model.assign_roles()
    if route.retired:
        return "retired: no version is served"
    live_suffix = (
        " (promoted)" if roles.live in route.promoted else " (the newest that is not held)"
    )
    if route.pin is not None:
        is_pinned = route.pin == roles.live
        live_suffix = " (pinned)" if is_pinned else f" (instead of the pinned {route.pin})"
    suffixes = {"live": live_suffix, "canary": f" ({route.canary_percent:g}% of requests)"}
    if roles.shadow == roles.canary:
        suffixes["canary"] += ", and shadow"
    labels = {number: "rejected" for number in route.rejected if number in model.versions}
    labels |= roles.map_versions()
    lines = [
        f"version {n}: {label}{suffixes.get(label, '')}" for n, label in sorted(labels.items())
    ]
    return "\n".join(lines) or "no version is served"
