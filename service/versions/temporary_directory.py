"""The lifetime of a server's shared directory. The supervisor imports this without Numba or NumPy."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctrserve.common.filesystem import lock_directory

_DIRECTORY_PREFIX = "ctrserve-server-"


def _remove_if_unused(directory: Path) -> None:
    with suppress(OSError), lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_shared_directory() -> Iterator[Path]:
    """Create a directory that lasts until this process and all its forks have left the context.

    Each of them holds the shared lock through its inherited descriptor, which also makes
    systemd-tmpfiles skip the directory. After a kill, the next server to start removes it.
    """
    for marker in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*/in-use"):
        _remove_if_unused(marker.parent)
    directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
    try:
        with lock_directory(directory, fcntl.LOCK_SH):
            (directory / "in-use").touch()
            yield directory
    finally:
        _remove_if_unused(directory)
