"""Rejection of output directories that would damage a store.

A store has no marker file, so it is recognized by its layout, STORE/NAME/N.
"""

import os
from contextlib import suppress
from pathlib import Path

from ctrserve.common.errors import UserError

_BUNDLE_MARKERS = ("manifest.json", "model.onnx")  # each alone is a common file name
_CONVENTIONAL_STORE_NAME = "store"


def check_run_location(output_directory: Path) -> None:
    """Raise UserError if `output_directory` is in a store, which holds only models."""
    hint = "choose a directory outside the store"
    path = Path(os.path.realpath(output_directory))
    _check_outside_models(output_directory, path, hint)
    if _is_store(path.parent):
        raise UserError(f"{output_directory} is at the root of the store {path.parent}; {hint}")


def check_model_location(model_directory: Path) -> None:
    """Raise UserError if `model_directory` is deeper than STORE/NAME, or is an empty store."""
    hint = "give a model's directory, STORE/NAME"
    path = Path(os.path.realpath(model_directory))
    _check_outside_models(model_directory, path, hint)
    is_new_model = not _is_model_directory(path) and not _is_store(path.parent)
    if is_new_model and path.name == _CONVENTIONAL_STORE_NAME:
        raise UserError(f"{model_directory} is a store; {hint}")


def _check_outside_models(display_path: Path, path: Path, hint: str) -> None:
    for directory in (path, *path.parents):
        if _is_version_directory(directory):
            raise UserError(f"{display_path} is within the version directory {directory}; {hint}")
    if _is_model_directory(path.parent):
        raise UserError(f"{display_path} is within the model directory {path.parent}; {hint}")


def _is_bundle(path: Path) -> bool:
    return all(os.path.isfile(path / name) for name in _BUNDLE_MARKERS)  # noqa: PTH113


def _is_version_directory(path: Path) -> bool:
    """Return whether `path` is a bundle, or a server would take it for one once it exists."""
    if _is_bundle(path):
        return True
    parent = path.parent
    return path.name.isdecimal() and (
        _is_model_directory(parent) or (_is_store(parent.parent) and not _is_store(parent))
    )


def _is_model_directory(path: Path) -> bool:
    return any(entry.name.isdecimal() and _is_bundle(entry) for entry in _list_entries(path))


def _is_store(path: Path) -> bool:
    """A working directory may also contain a model, so other entries must be absent."""
    entries = _list_entries(path)
    if path.name == _CONVENTIONAL_STORE_NAME:
        return any(map(_is_model_directory, entries))
    return bool(entries) and all(map(_is_model_directory, entries))


def _list_entries(path: Path) -> list[Path]:
    with suppress(OSError):
        return [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    return []
