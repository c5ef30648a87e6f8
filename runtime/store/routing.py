"""The route: the decisions of `ctrserve route` for one model, stored in `route.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from ctrserve.common.filesystem import create_file_atomically
from ctrserve.common.stored_format import StoredFormat

ROUTE_FILE = "route.json"


class Route(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Every field needs a default, which is omitted from the file.

    A server rejects unknown keys, so it can read a later release's route until a new field is set.
    """

    pin: int | None = None
    replaced: int | None = None  # the live version before a pin or a rollback; it stays loaded
    canary: int | None = None
    canary_percent: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    shadow: int | None = None
    promoted: tuple[int, ...] = ()  # not held, regardless of their manifests
    skipped: tuple[int, ...] = ()  # passed over by a promotion; never live without a command
    rejected: tuple[int, ...] = ()  # never loaded
    retired: bool = False  # no version is loaded


# Release 0.1 rejects unknown keys, and its servers may share the store, so format 1 has no number.
_ROUTE_FORMAT = StoredFormat(
    Route,
    implicit_number=1,
    repair_hint="write it again with `ctrserve route --pin N` or `--latest`",
)


def read_route(model_directory: Path) -> Route | None:
    """Return the content of the route file, or None if there is no such file."""
    return _ROUTE_FORMAT.read_optional_file(model_directory / ROUTE_FILE)


def is_route_file_empty(model_directory: Path) -> bool:
    with suppress(OSError):
        return not (model_directory / ROUTE_FILE).read_bytes()
    return False


def write_route(model_directory: Path, route: Route) -> None:
    with create_file_atomically(model_directory / ROUTE_FILE, replace=True) as file:
        file.write(_ROUTE_FORMAT.encode_record(route))
