"""The store: bundles in directories `STORE/NAME/N/`, where N is a non-negative integer."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ctrserve.common.errors import UserError, format_value
from ctrserve.common.filesystem import RUN_RECORD_FILE
from ctrserve.common.output_location import check_model_location
from ctrserve.runtime.store.history import HISTORY_FILE
from ctrserve.runtime.store.routing import ROUTE_FILE

MANIFEST_FILE = "manifest.json"

# Model names appear unescaped in URLs and metric labels.
_MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_VERSION_NUMBER_PATTERN = re.compile(r"0|[1-9][0-9]{0,17}")


def is_bundle(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file()


def check_model_directory(model_directory: Path) -> None:
    """Reject a path that cannot be `STORE/NAME`, before an export starts."""
    name = model_directory.absolute().name
    if path_type := _detect_wrong_path_type(model_directory):
        raise UserError(f"{model_directory} is a {path_type}; give a model's directory, STORE/NAME")
    check_model_location(model_directory)
    if not _MODEL_NAME_PATTERN.fullmatch(name):
        raise UserError(
            f"{format_value(name)} cannot name a model: use up to 100 letters, digits, '_', '.'"
            " and '-', starting with a letter or digit"
        )


def _detect_wrong_path_type(path: Path) -> str | None:
    """Return the type of `path` if it is one that users confuse with a model's directory."""
    if path.is_file():
        return "file"
    if (path / RUN_RECORD_FILE).is_file():
        return "run"
    if is_bundle(path):
        return "bundle"
    if path.is_dir() and not list_version_numbers(path) and list_model_names(path):
        return "store"
    return None


def check_store(store: Path) -> None:
    if not store.is_dir():
        raise UserError(
            f"{store} is not a directory; `ctrserve export RUN --out {store}/NAME` creates it"
        )
    if is_bundle(store) or any(
        is_bundle(store / str(number)) for number in list_version_numbers(store)
    ):
        store_root = store.absolute().parents[is_bundle(store)]
        raise UserError(f"{store} is inside a store; give the store itself, {store_root}")
    if not list_model_names(store) and any(path.is_file() for path in store.glob("[!.]*")):
        raise UserError(f"{store} is not a store: it has no STORE/NAME/N that `export` creates")


def list_model_names(store: Path) -> list[str]:
    return sorted(
        path.name
        for path in store.iterdir()
        if _MODEL_NAME_PATTERN.fullmatch(path.name) and list_version_numbers(path)
    )


def read_version_inodes(model_directory: Path) -> dict[int, int]:
    """Map each version number, complete or not, to its directory's inode."""
    try:
        with os.scandir(model_directory) as entries:
            return {
                int(entry.name): entry.inode()
                for entry in entries
                if _VERSION_NUMBER_PATTERN.fullmatch(entry.name)
            }
    except OSError:
        return {}


def list_version_numbers(model_directory: Path) -> list[int]:
    return sorted(read_version_inodes(model_directory))


def is_version_number(name: str) -> bool:
    return bool(_VERSION_NUMBER_PATTERN.fullmatch(name))


class UnusedEntries(NamedTuple):
    errors: dict[str, str]  # by name, for entries that are probably meant as a model or a version
    files: list[Path]  # other regular files, such as a README


def find_unused_entries(directory: Path, *, is_store: bool) -> UnusedEntries:
    """List what a server ignores in a store or a model's directory, except for hidden entries."""
    unused = UnusedEntries({}, [])
    # If `directory` is unreadable, the listing of its parent reports that.
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name
            is_used = not is_store and (
                name in (ROUTE_FILE, HISTORY_FILE) or is_version_number(name)
            )
            if is_used or name.startswith(".") or name == "lost+found":
                continue
            if os.path.isfile(entry):  # noqa: PTH113
                unused.files.append(directory / name)
            elif reason := _describe_unused_entry(entry, is_store):
                unused.errors[name] = f"{directory / name} is ignored: {reason}"
    return unused


def _describe_unused_entry(entry: os.DirEntry[str], is_store: bool) -> str | None:
    try:
        names = [path.name for path in Path(entry.path).iterdir()]
    except OSError as error:
        subject = "the target of its symlink" if entry.is_symlink() else "it"
        return f"cannot read {subject}: {error.strerror}"
    if not is_store:
        return "a version's directory must be named by a number without leading zeros"
    if not _MODEL_NAME_PATTERN.fullmatch(entry.name):
        return "a model's name has up to 100 letters, digits, '_', '.' and '-'"
    if not any(map(is_version_number, names)) and not all(name[0] == "." for name in names):
        return "it has no version's directory, STORE/NAME/N"
    return None
