"""Private, verified copies of bundles.

Weights and vocabularies are mapped, not read, so a change to a file in the store would change live
scores or kill the process. A scorer therefore maps a copy that no other process modifies.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ctrserve.common.filesystem import create_temporary_directory
from ctrserve.runtime.store.bundle import DATA_FILES, read_manifest, verify_files
from ctrserve.runtime.store.model_store import MANIFEST_FILE

# A file written in chunks of this size can be mapped in huge pages, which speeds up lookups.
_CHUNK_BYTES = 2**23


def copy_and_verify_bundle(bundle: Path, output_directory: Path) -> None:
    """Copy a bundle into an empty directory, and verify the copy's checksums."""
    read_manifest(bundle)
    for name in (MANIFEST_FILE, *DATA_FILES):
        if (bundle / name).is_file():
            with (
                (bundle / name).open("rb") as source,
                (output_directory / name).open("wb") as target,
            ):
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
    verify_files(output_directory, display_path=bundle)


@contextmanager
def create_snapshot(bundle: Path) -> Iterator[Path]:
    """Yield a verified temporary copy. Memory mappings stay valid after it is deleted."""
    with create_temporary_directory() as directory:
        copy_and_verify_bundle(bundle, directory)
        yield directory
