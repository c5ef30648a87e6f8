"""Part files as one table, as Spark and Hive write them."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from ctrserve.common.errors import format_value
from ctrserve.data.files.source import Part
from ctrserve.data.files.table import Chunk, Table, match_names, normalize_name
from ctrserve.features.readers.msgpack import NOT_SENT

_logger = logging.getLogger(__name__)


class PartitionedTable(Table):
    """The rows of `parts` in order. Its columns are those of any part, and the partition columns.

    A column that a part lacks is absent from its rows, like a key that a JSON line omits.
    """

    def __init__(
        self,
        display_name: str,
        parts: Sequence[Part],
        requested_names: Sequence[str],
        open_file: Callable[[Path, Sequence[str]], Table],
    ) -> None:
        requested = set(map(normalize_name, requested_names))
        names: dict[str, None] = {}
        self._tables: list[Table] = []
        self._partition_values: list[dict[str, str]] = []
        for part in parts:
            known_names = list(dict.fromkeys([*requested_names, *names]))
            table = open_file(part.path, known_names)
            values = {
                name: value
                for name, value in part.root_values.items()
                if normalize_name(name) in requested
            } | part.partition_values
            matched_names = match_names(list(values), [*known_names, *table.names])
            self._tables.append(table)
            self._partition_values.append(dict(zip(matched_names, values.values(), strict=True)))
            names |= dict.fromkeys([*table.names, *matched_names])
        super().__init__(display_name, list(names), requested_names)
        self.has_text_cells = any(table.has_text_cells for table in self._tables)
        self._row_counts: dict[int, int] = {}  # of the parts that have been read to their end
        self._logged_names: set[str] = set()

    def read_chunks(
        self, names: Sequence[str], number_names: Collection[str] = ()
    ) -> Iterator[Chunk]:
        for name in names:
            self.get_column_index(name)
        for part_index, table in enumerate(self._tables):
            values = self._partition_values[part_index]
            stored_names = [name for name in names if name in table.names]
            for name in set(names).difference(stored_names, values, self._logged_names):
                self._logged_names.add(name)
                _logger.warning("%s lacks the column %s", table.path, format_value(name))
            total_row_count = 0
            # Only a stored column gives the row count.
            for chunk in table.read_chunks(stored_names or table.names[:1], number_names):
                row_count = len(next(iter(chunk.values())))
                total_row_count += row_count
                yield {
                    name: chunk[name]
                    if name in chunk
                    else pa.repeat(values[name], row_count)
                    if name in values
                    else [NOT_SENT] * row_count
                    for name in names
                }
            self._row_counts[part_index] = total_row_count

    def detect_number_columns(self, names: Sequence[str]) -> set[str]:
        for table in self._tables:
            stored_names = [name for name in names if name in table.names]
            if stored_names and any(table.read_chunks(stored_names)):
                return table.detect_number_columns(stored_names)
        return set()

    def format_row_location(self, row_index: int) -> str:
        for part_index, table in enumerate(self._tables):
            row_count = self._row_counts.get(part_index, 0)
            if part_index not in self._row_counts:
                for chunk in table.read_chunks(table.names[:1]):
                    row_count += len(chunk[table.names[0]])
                    if row_count > row_index:
                        break
            if row_index < row_count:
                return f"part {table.path}, {table.format_row_location(row_index)}"
            row_index -= row_count
        raise IndexError(f"row_index exceeds the row count by {row_index + 1}")
