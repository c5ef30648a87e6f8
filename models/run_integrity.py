"""Detection of a damaged run, such as one whose files a partial copy left filled with zeros."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ctrserve.common.checksums import compute_file_checksum, matches_inserted_checksum
from ctrserve.common.filesystem import RUN_RECORD_FILE
from ctrserve.features import vocabulary

WEIGHTS_FILE, SAMPLE_FILE = "weights.safetensors", "sample.json"
# config.toml is not listed, because users edit it.
DATA_FILES = (WEIGHTS_FILE, vocabulary.FILE_NAME, SAMPLE_FILE)


def verify_checksums(directory: Path, record_data: bytes, checksums: Mapping[str, str]) -> None:
    """Raise ValueError unless the run's record and data files match `checksums`."""
    if not matches_inserted_checksum(record_data, checksums.get(RUN_RECORD_FILE, "")):
        raise ValueError(f"the checksum of {RUN_RECORD_FILE} does not match")
    for name in DATA_FILES:
        if compute_file_checksum(directory / name) != checksums.get(name):
            raise ValueError(f"the checksum of {name} does not match")


def reject_zeroed_files(directory: Path, *, is_imported: bool) -> None:
    """Raise ValueError if a run without checksums has zeros where no writer puts them."""
    if not vocabulary.Vocabulary.load(directory).has_valid_occupancy():
        raise ValueError(f"part of {vocabulary.FILE_NAME} was overwritten")
    quarters = np.array_split(np.memmap(directory / WEIGHTS_FILE, np.uint8, "r"), 4)
    # An imported table has blocks of zeros for the features that only the linear term reads.
    if not all(quarter.any() for quarter in (quarters[-1:] if is_imported else quarters)):
        raise ValueError(f"at least a quarter of {WEIGHTS_FILE} is zeros")
