"""Atomic creation of files and directories, and temporary storage."""

import errno
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from ctrserve.common.errors import UserError
from ctrserve.common.output_location import check_run_location

RUN_RECORD_FILE = "run.json"  # distinguishes a run from a bundle without importing PyTorch
_STAGING_PREFIX = ".staging-"
_MAX_STAGING_AGE_SECONDS = 24 * 3600


def check_output_directory(target: Path) -> None:
    """Raise UserError unless `target` is writable, outside any store, and absent or empty."""
    if os.path.lexists(target) and not _is_empty_directory(target):
        raise UserError(f"{target} already exists; choose another path or remove it first")
    check_run_location(target)
    with open_temporary_file(target):
        pass


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging directory, whose contents are moved to `target` on success."""
    check_output_directory(target)
    # An existing directory is kept: it may be a mount point, a symlink or the working directory.
    target_exists = target.is_dir()
    parent = target if target_exists else target.parent
    with create_staging_directory(parent, display_path=target) as directory:
        yield directory
        check_output_directory(target)
        if not target_exists:
            commit_directory(directory, target)
            return
        _sync_tree(directory)
        for path in sorted(directory.iterdir(), key=lambda path: path.name == RUN_RECORD_FILE):
            path.rename(target / path.name)
            sync_directory(target)  # the record must not reach the disk before the other entries


@contextmanager
def create_file_atomically(target: Path, *, replace: bool = False) -> Iterator[BinaryIO]:
    """Yield a staging file, which is renamed to `target` on success."""

    def check_target() -> None:
        if target.is_dir() or (os.path.lexists(target) and not replace):
            raise UserError(f"{target} already exists; choose another name or remove it first")

    check_target()
    with create_staging_directory(target.parent, display_path=target) as directory:
        with (directory / target.name).open("wb") as file:
            yield file
        _sync_tree(directory)
        check_target()
        (directory / target.name).replace(target)
        sync_directory(target.parent)


@contextmanager
def open_temporary_file(target: Path) -> Iterator[BinaryIO]:
    """Yield an anonymous temporary file on the filesystem of `target`, which need not exist."""
    directory = _find_existing_ancestor(target)
    with ExitStack() as stack:
        stack.enter_context(_set_error_filename(target))
        try:
            file = stack.enter_context(tempfile.TemporaryFile(dir=directory))
        except OSError as error:
            raise UserError(f"cannot write in {directory.absolute()}: {error.strerror}") from None
        yield file


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a new subdirectory of the system's temporary directory, and remove it on exit."""
    with (
        tempfile.TemporaryDirectory(prefix="ctrserve-", ignore_cleanup_errors=True) as directory,
        _set_error_filename(Path(directory).parent, Path(directory)),
    ):
        yield Path(directory)


@contextmanager
def create_staging_directory(parent: Path, display_path: Path | None = None) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, removed on exit unless `commit_directory` renames it."""
    _find_existing_ancestor(parent)
    missing_parents = list(takewhile(lambda path: not path.exists(), [parent, *parent.parents]))
    directory = parent / f"{_STAGING_PREFIX}{secrets.token_hex(6)}"
    try:
        with _set_error_filename(display_path or parent, directory):
            for orphan in parent.glob(f"{_STAGING_PREFIX}*"):  # from a process that was killed
                with suppress(OSError):
                    if time.time() - orphan.stat().st_mtime > _MAX_STAGING_AGE_SECONDS:
                        shutil.rmtree(orphan)
            directory.mkdir(parents=True)
            for path in missing_parents:
                sync_directory(path.parent)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):  # the directory is not empty
            for path in missing_parents:
                path.rmdir()


@contextmanager
def lock_directory(directory: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def commit_directory(directory: Path, target: Path) -> None:
    """Rename `directory` durably, with its contents. Fails if `target` is not empty."""
    _sync_tree(directory)
    directory.rename(target)
    sync_directory(target.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a creation or rename survives a crash."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A write-only directory cannot be opened, and some network filesystems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def _sync_tree(root: Path) -> None:
    for directory, _, file_names in root.walk(top_down=False):
        for name in file_names:
            with (directory / name).open("rb+") as file:
                os.fsync(file.fileno())
        sync_directory(directory)


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and all(entry.name.startswith(_STAGING_PREFIX) for entry in path.iterdir())


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` or its nearest existing ancestor. Raise UserError if it is not a directory."""
    ancestor = next(filter(os.path.lexists, [path, *path.parents]))
    if not ancestor.is_dir():
        raise UserError(f"{ancestor} is not a directory, so nothing can be written in it")
    return ancestor


@contextmanager
def _set_error_filename(display_path: Path, internal_path: Path | None = None) -> Iterator[None]:
    """Set an OSError's filename to `display_path` if it is unset or is under `internal_path`."""
    try:
        yield
    except OSError as error:
        filename = error.filename2 or error.filename
        if filename is None or (internal_path and Path(filename).is_relative_to(internal_path)):
            error.strerror = error.strerror or f"cannot write ({error})"
            error.filename, error.filename2 = str(display_path), None
        raise
