"""The version policy: pure functions from a model's versions and route to each version's role.

`held_by_number` has the `held` flag of each version's manifest. `is_usable` may be expensive, so
it is called only for the candidates for a role.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ctrserve.runtime.store.routing import Route


class Roles(NamedTuple):
    live: int | None = None
    previous: frozenset[int] = frozenset()
    held: frozenset[int] = frozenset()
    canary: int | None = None
    shadow: int | None = None

    def map_versions(self) -> dict[int, str]:
        """Map each version to load to its highest-priority role."""
        roles = dict.fromkeys(self.held, "held") | dict.fromkeys(self.previous, "previous")
        for number, role in (self.shadow, "shadow"), (self.canary, "canary"), (self.live, "live"):
            if number is not None:
                roles[number] = role
        return dict(sorted(roles.items()))


def find_live_version(
    held_by_number: Mapping[int, bool], route: Route, is_usable: Callable[[int], bool]
) -> int | None:
    """An unusable pin falls back only to older versions: it may be a rollback from the newer."""
    candidates = _list_released_versions(held_by_number, route)
    if (pin := route.pin) is not None:
        fallback = pin if route.replaced is None else min(pin, route.replaced)
        candidates = [pin, fallback, *(number for number in candidates if number < fallback)]
    return _find_first_usable(candidates, held_by_number, route, is_usable)


def assign_roles(
    held_by_number: Mapping[int, bool], route: Route, is_usable: Callable[[int], bool]
) -> Roles:
    """Assign the roles in order of priority, so that a server loads the live version first."""

    def find_first(*candidates: int | None) -> int | None:
        return _find_first_usable(candidates, held_by_number, route, is_usable)

    live = find_live_version(held_by_number, route, is_usable)
    canary = find_first(route.canary) if route.canary != live else None
    shadow = find_first(route.shadow) if route.shadow != live else None
    previous = []
    if live is not None:
        released_numbers = _list_released_versions(held_by_number, route)
        previous.append(find_first(*(number for number in released_numbers if number < live)))
        if route.pin is not None or (route.replaced or 0) > live:
            previous.append(find_first(route.replaced))
    newest_promoted = max(route.promoted, default=-1)
    held = [
        find_first(number)
        for number in sorted(held_by_number, reverse=True)
        if held_by_number[number] and number > newest_promoted
    ]
    return Roles(live, _remove_none(previous), _remove_none(held), canary, shadow)


def _list_released_versions(held_by_number: Mapping[int, bool], route: Route) -> list[int]:
    """Return the versions that can go live without a command, newest first."""
    numbers = {number for number, is_held in held_by_number.items() if not is_held}
    return sorted(numbers.union(route.promoted).difference(route.skipped), reverse=True)


def _find_first_usable(
    candidates: Iterable[int | None],
    held_by_number: Mapping[int, bool],
    route: Route,
    is_usable: Callable[[int], bool],
) -> int | None:
    for number in () if route.retired else candidates:
        is_eligible = number in held_by_number and number not in route.rejected
        if number is not None and is_eligible and is_usable(number):
            return number
    return None


def _remove_none(numbers: Iterable[int | None]) -> frozenset[int]:
    return frozenset(number for number in numbers if number is not None)
