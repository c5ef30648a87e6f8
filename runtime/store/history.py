"""The history: what a model's directory must remember after its versions or route are lost."""

from pathlib import Path

import msgspec

from ctrserve.common.filesystem import create_file_atomically
from ctrserve.common.stored_format import StoredFormat
from ctrserve.runtime.store.routing import Route

HISTORY_FILE = "history.json"


class History(msgspec.Struct, frozen=True, kw_only=True):
    max_number: int = 0  # of every version that has existed
    digests: dict[int, str] = {}  # the one bundle that each number identifies
    input_names: tuple[str, ...] = ()  # of every version that has existed
    route: Route | None = None  # a copy of the route file
    # A random id for each recent write, oldest first. Unlike a counter or a time, the ids tell a
    # backup of this history from a history that was changed after it was restored.
    revisions: tuple[str, ...] = ()

    def is_ancestor_of(self, other: History) -> bool:
        return bool(self.revisions) and self.revisions[-1] in other.revisions[:-1]


_HISTORY_FORMAT = StoredFormat(
    History, repair_hint="restore it, or delete it and so forget the deleted versions"
)


def read_history(model_directory: Path) -> History:
    return _HISTORY_FORMAT.read_optional_file(model_directory / HISTORY_FILE) or History()


def write_history(model_directory: Path, history: History) -> None:
    with create_file_atomically(model_directory / HISTORY_FILE, replace=True) as file:
        file.write(_HISTORY_FORMAT.encode_record(history))
