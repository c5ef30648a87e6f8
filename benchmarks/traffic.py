"""Seeded raw rows for the reference model: Zipf-distributed ids and skewed numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

NUMBER_MEAN, NUMBER_STD = 20.0, 200**0.5  # of a gamma distribution with shape 2 and scale 10

_MIN_ID, _ID_RANGE = 10_000_000, 90_000_000
_ID_MULTIPLIER = 48_271_001  # shares no factor with the range, so distinct ranks get distinct ids

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Columns C1, C2, ... of `values` known ids each, and numeric columns I1, I2, ...

    An id has eight digits, so it can be sent as text or as an integer.
    """

    categorical_count: int = 26
    numeric_count: int = 13
    values: int = 20_000
    unknown_fraction: float = 0.01
    missing_fraction: float = 0.01

    @property
    def categorical_names(self) -> list[str]:
        return [f"C{index + 1}" for index in range(self.categorical_count)]

    @property
    def numeric_names(self) -> list[str]:
        return [f"I{index + 1}" for index in range(self.numeric_count)]

    @property
    def context_names(self) -> list[str]:
        """Every other column: 13 categorical and 7 numeric ones of the default 39."""
        return self.categorical_names[::2] + self.numeric_names[::2]

    def get_vocabulary(self, name: str) -> NDArray[np.int64]:
        """A column's known ids, the most frequent first."""
        return self._compute_ids(name, np.arange(self.values))

    def generate_table(self, rows: int, seed: int, *, integer_ids: bool = False) -> pa.Table:
        random = np.random.default_rng(seed)
        zipf = np.cumsum(1 / np.arange(1, self.values + 1))
        columns = {}
        for name in self.categorical_names:
            ranks = np.searchsorted(zipf, random.random(rows) * zipf[-1])
            ranks += self.values * (random.random(rows) < self.unknown_fraction)
            ids = pa.array(
                self._compute_ids(name, ranks), mask=random.random(rows) < self.missing_fraction
            )
            columns[name] = ids if integer_ids else ids.cast(pa.string())
        for name in self.numeric_names:
            numbers = random.gamma(2, 10, rows).round(3)
            columns[name] = pa.array(numbers, mask=random.random(rows) < self.missing_fraction)
        return pa.table(columns)

    def generate_rows(self, count: int, seed: int) -> list[Row]:
        rows: list[Row] = self.generate_table(count, seed).to_pylist()
        return rows

    def generate_requests(
        self, count: int, rows: int, seed: int, *, context: bool = False
    ) -> list[Row]:
        table = self.generate_table(count * rows, seed)
        return split_into_requests(table, rows, self.context_names if context else [])

    def _compute_ids(self, name: str, ranks: NDArray[np.integer]) -> NDArray[np.int64]:
        position = ranks.astype(np.int64) + 2 * self.values * self.categorical_names.index(name)
        return _MIN_ID + position * _ID_MULTIPLIER % _ID_RANGE


def split_into_requests(table: pa.Table, row_count: int, context_names: list[str]) -> list[Row]:
    """Return request bodies. Each holds the columns `context_names` once, from its first row."""
    chunks = [table.slice(start, row_count) for start in range(0, len(table), row_count)]
    if not context_names:
        return [{"rows": chunk.to_pylist()} for chunk in chunks]
    return [
        {
            "context": chunk.select(context_names).slice(0, 1).to_pylist()[0],
            "rows": chunk.drop_columns(context_names).to_pylist(),
        }
        for chunk in chunks
    ]
