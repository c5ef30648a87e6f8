"""A bundle's sample: inputs, and the results that they gave at export, for the load check."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.stored_format import Fields, StoredFormat
from ctrserve.runtime.store.bundle import SAMPLE_FILE, BundleError

# Format 1 stores float64 probabilities, which determine a logit only within this range.
LOGIT_RANGE = (-700.0, 20.0)


class Sample(msgspec.Struct, kw_only=True):
    rows: list[dict[str, Any]]  # raw rows; synthetic, except in format 1
    row_values: list[list[int]] | None = None  # the parsed values of `rows`; None in format 1
    lookup_values: list[list[int]] = []  # parsed values of more rows, with known categories
    logits: list[float]  # of `rows`, then of `lookup_values`


def _migrate_format_1(fields: Fields) -> Fields:
    scores = np.array(fields.pop("scores"), np.float64)
    with np.errstate(divide="ignore"):
        logits = np.log(scores) - np.log1p(-scores)
    return fields | {"logits": logits.clip(*LOGIT_RANGE).tolist()}


_SAMPLE_FORMAT = StoredFormat(
    Sample, [_migrate_format_1], implicit_number=1, error_type=BundleError
)


def read_sample(directory: Path) -> Sample:
    path = directory / SAMPLE_FILE
    return _SAMPLE_FORMAT.decode_record(path.read_bytes(), path)


def write_sample(directory: Path, sample: Sample) -> None:
    (directory / SAMPLE_FILE).write_bytes(_SAMPLE_FORMAT.encode_record(sample))
