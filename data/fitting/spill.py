"""A parsed log spilled to a temporary file, which training can reread quickly and in any order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ctrserve.data.files.loader import read_batches
from ctrserve.data.files.table import Table
from ctrserve.data.metrics import require_both_classes
from ctrserve.features.parsed_values import MISSING, ParsedValues
from ctrserve.features.readers.parser import Parser

SAMPLE_ROW_COUNT = 2000
_CHUNK_BYTES = 2**26  # the size of the shuffle buffer
_BLOCKS_PER_CHUNK = 1024
_SEED_SALT = 0x5B111  # decorrelates the split keys from a log generated with the same seed


class SpilledLog:
    """Parsed rows in `file`. Each has a split key, uniform in [0, 1), that assigns it to a `Split`.

    `sample` contains the raw rows with the lowest split keys.
    """

    def __init__(self, table: Table, parser: Parser, label: str, file: BinaryIO, seed: int) -> None:
        self.parser = parser
        self.row_count = self.click_count = 0
        self.has_missing = np.zeros(parser.width, np.bool_)
        self._file = file
        self._record_dtype = np.dtype(
            [("parsed_values", "i8", (parser.width,)), ("split_key", "f4"), ("label", "f4")]
        )
        rng = np.random.default_rng([seed, _SEED_SALT])
        reservoir: list[tuple[float, dict[str, Any]]] = []
        for batch in read_batches(table, parser, label):
            records = np.empty(len(batch.parsed_values), self._record_dtype)
            records["parsed_values"], records["label"] = batch.parsed_values, batch.labels
            split_keys = records["split_key"] = rng.random(len(records), np.float32)
            file.write(records.data)
            self.row_count += len(records)
            self.click_count += int(batch.labels.sum())
            self.has_missing |= (batch.parsed_values == MISSING).any(0)

            indices = split_keys.argsort(kind="stable")[:SAMPLE_ROW_COUNT]
            if len(reservoir) == SAMPLE_ROW_COUNT:
                indices = indices[split_keys[indices] < reservoir[-1][0]]
            rows = batch.to_json_rows(indices.tolist())
            reservoir += zip(split_keys[indices].tolist(), rows, strict=True)
            reservoir = sorted(reservoir, key=lambda entry: entry[0])[:SAMPLE_ROW_COUNT]
        require_both_classes(self.click_count, self.row_count, table.path)
        self.sample = [row for _, row in reservoir]

    @property
    def click_rate(self) -> float:
        return self.click_count / self.row_count

    def read_records(self, rng: np.random.Generator | None) -> Iterator[NDArray[np.void]]:
        """Yield chunks of records. With `rng`, each chunk consists of random blocks of the file."""
        record_bytes = self._record_dtype.itemsize
        rows_per_block = max(1, _CHUNK_BYTES // _BLOCKS_PER_CHUNK // record_bytes)
        block_offsets = np.arange(0, self.row_count, rows_per_block)
        if rng is not None:
            rng.shuffle(block_offsets)
        chunk_count = -(-len(block_offsets) // _BLOCKS_PER_CHUNK)
        for chunk_offsets in np.array_split(block_offsets, chunk_count):
            records = np.empty(len(chunk_offsets) * rows_per_block, self._record_dtype)
            record_count = 0
            for row_offset in np.sort(chunk_offsets).tolist():
                self._file.seek(row_offset * record_bytes)
                buffer = records[record_count : record_count + rows_per_block].view(np.uint8)
                record_count += self._file.readinto(buffer) // record_bytes  # type: ignore[attr-defined]
            yield records[:record_count]


@dataclass(frozen=True)
class Split:
    """The rows of `log` whose split keys are in [`min_key`, `max_key`)."""

    log: SpilledLog
    min_key: float = 0.0
    max_key: float = 1.0

    @property
    def expected_row_count(self) -> int:
        return round(self.log.row_count * (self.max_key - self.min_key))

    def sample_rows(self, row_count: int) -> Self:
        """Return a random subset of about `row_count` rows, or all rows if there are fewer."""
        return replace(
            self, max_key=min(self.max_key, self.min_key + row_count / self.log.row_count)
        )

    def read_chunks(
        self, rng: np.random.Generator | None = None
    ) -> Iterator[tuple[ParsedValues, NDArray[np.float32]]]:
        """Yield parsed values and labels, in file order or shuffled by `rng`."""
        for records in self.log.read_records(rng):
            split_keys = records["split_key"]
            indices = np.flatnonzero((split_keys >= self.min_key) & (split_keys < self.max_key))
            if rng is not None:
                rng.shuffle(indices)
            if len(indices):
                yield records["parsed_values"][indices], records["label"][indices]
