"""Loading of an input file as batches of parsed values, labels and raw rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import FeatureError, UserError, format_value
from ctrserve.common.file_options import FileOptions, format_option_hint
from ctrserve.data.files.csv_table import CsvTable
from ctrserve.data.files.file_formats import (
    NON_CSV_SUFFIXES,
    get_format_suffix,
    is_json_lines_file,
    is_parquet_file,
    reject_unsupported_format,
)
from ctrserve.data.files.json_lines import JsonLinesTable
from ctrserve.data.files.json_values import to_json_values
from ctrserve.data.files.labels import LabelParser
from ctrserve.data.files.memory_table import MemoryTable
from ctrserve.data.files.parquet import ParquetTable
from ctrserve.data.files.partitioned_table import PartitionedTable
from ctrserve.data.files.source import Data, DataSource
from ctrserve.data.files.table import Chunk, Table
from ctrserve.data.files.value_validation import (
    reject_binary_values,
    reject_durations,
    reject_list_literals,
)
from ctrserve.features.parsed_values import MISSING, ParsedValues
from ctrserve.features.readers.msgpack import NOT_SENT
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Schema

_NO_FILE_OPTIONS = FileOptions()
_logger = logging.getLogger(__name__)


@dataclass
class Batch:
    """Consecutive rows of a table. `labels` is empty unless a label column was requested."""

    table: Table
    parser: Parser
    row_offset: int
    chunk: Chunk
    parsed_values: ParsedValues
    labels: NDArray[np.bool_]

    def to_json_rows(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the features of the rows at `indices` as the JSON values that a client sends."""
        columns: dict[str, list[Any]] = {}
        for column in self.parser.columns:
            raw_values = self.chunk.get(column.name)
            if raw_values is None:
                columns[column.name] = [column.default] * len(indices)
            elif column.value_type == "numeric" and column.parse_as != "time":
                bits = self.parsed_values[indices, self.parser.slots[column.name].start]
                pairs = zip(bits == MISSING, bits.view(np.float64).tolist(), strict=True)
                columns[column.name] = [
                    None if is_missing else value for is_missing, value in pairs
                ]
            elif isinstance(raw_values, list):
                columns[column.name] = to_json_values(
                    [
                        column.default if raw_values[i] is NOT_SENT else raw_values[i]
                        for i in indices
                    ]
                )
            else:
                columns[column.name] = to_json_values(raw_values.take(np.array(indices, np.int64)))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def open_table(
    data: Data,
    requested_names: Sequence[str],
    columns: Sequence[str] = (),
    label: str | None = None,
    *,
    file_options: FileOptions = _NO_FILE_OPTIONS,
    keep_empty_rows: bool = False,
    scan_all_rows: bool = False,
) -> Table:
    """Open `data`, and match `requested_names` in it.

    `columns` names the columns of a CSV or TSV file with no header, which may omit `label`.
    `file_options` are the defaults for the keys that `data` does not set as a `DataSource`.
    `keep_empty_rows` keeps the empty rows of a CSV or TSV file, unless it has the `label` column.
    `scan_all_rows` scans a JSON Lines file to its end for keys that the first rows lack.
    """
    source = DataSource(data)
    if source.is_in_memory:
        return MemoryTable(str(source), source.data, requested_names)
    options = file_options.apply_overrides(source.options)

    def open_file(path: Path, names: Sequence[str]) -> Table:
        if is_parquet_file(path):
            return ParquetTable(path, names)
        if is_json_lines_file(path):
            return JsonLinesTable(path, names, scan_all_rows)
        if (suffix := get_format_suffix(path)) in NON_CSV_SUFFIXES:
            raise UserError(f"{path}: {suffix} files are not supported; save it as CSV or Parquet")
        try:
            return CsvTable(path, names, columns, label, keep_empty_rows, options)
        except UserError:
            reject_unsupported_format(path)
            raise

    parts = source.list_parts()
    if len(parts) == 1 and not (parts[0].partition_values or parts[0].root_values):
        return open_file(parts[0].path, requested_names)
    return PartitionedTable(str(source), parts, requested_names, open_file)


def open_table_for_schema(
    data: Data, schema: Schema, label: str | None = None, extra_names: Sequence[str] = ()
) -> Table:
    """Open `data` with the input columns of `schema`, and `label` and `extra_names` if given."""
    names = [column.name for column in schema.get_columns()] + ([label] if label else [])
    names += [name for name in extra_names if name not in names]
    return open_table(
        data,
        names,
        schema.file_columns,
        schema.label,
        file_options=schema.file_options,
        keep_empty_rows=not label,
    )


def read_batches(table: Table, parser: Parser, label: str | None = None) -> Iterator[Batch]:
    """Parse all rows in order. An invalid value raises a `UserError` with its row and column."""
    absent_names = [
        column.name
        for column in parser.columns
        if column.optional and column.name not in table.names
    ]
    if len(absent_names) == len(parser.columns):
        table.get_column_index(absent_names[0])  # raises: the file has none of the features
    feature_names = [column.name for column in parser.columns if column.name not in absent_names]
    names = [*feature_names, label] if label else feature_names
    for name in names:
        table.get_column_index(name)
    if absent_names:
        _logger.warning(
            "%s has no column for the optional %s: read as missing",
            table.path,
            ", ".join(map(format_value, absent_names)),
        )
    label_parser = LabelParser(label) if label else None
    list_names = [
        column.name
        for column in parser.columns
        if column.value_type == "list" and column.name in feature_names
    ]
    normalized_names = [
        column.name for column in parser.columns if column.parse_as and column.name in feature_names
    ]
    number_names = {
        column.name
        for column in parser.columns
        if column.value_type == "numeric"
        or (column.value_type == "categorical" and column.parse_as in ("number", "float64"))
    }
    row_offset = 0
    for chunk in table.read_chunks(names, number_names):
        try:
            for name, column in chunk.items():
                reject_binary_values(name, column)
            for name in normalized_names:
                reject_durations(name, chunk[name])
            for name in list_names:
                reject_list_literals(name, chunk[name])
            parsed_values = parser.parse_features({name: chunk[name] for name in feature_names})
            labels = label_parser.parse_column(chunk[label_parser.name]) if label_parser else ()
        except FeatureError as error:
            values = chunk.get(error.column or "")
            if error.row is None and isinstance(values, list):  # a JSON line lacks a required key
                error.row = values.index(NOT_SENT)
                error.reason += (
                    ". To allow an absent key, train with the feature's `default`, or with"
                    " `optional = true` instead of `optional = false`"
                )
            if table.has_text_cells and error.reason.startswith("expected a number"):
                error.reason += (
                    f"; if it means a missing value, {format_option_hint('null_values')}"
                )
            raise table.locate_error(error, row_offset) from None
        if len(parsed_values):
            yield Batch(
                table, parser, row_offset, chunk, parsed_values, np.asarray(labels, np.bool_)
            )
        row_offset += len(parsed_values)


def read_rows(table: Table, parser: Parser, max_rows: int) -> list[dict[str, Any]]:
    """Return the features of the first `max_rows` rows as JSON values."""
    rows: list[dict[str, Any]] = []
    for batch in read_batches(table, parser):
        rows += batch.to_json_rows(range(min(len(batch.parsed_values), max_rows - len(rows))))
        if len(rows) == max_rows:
            break
    if not rows:
        raise make_no_rows_error(table)
    return rows


def make_no_rows_error(table: Table) -> UserError:
    return UserError(f"{table.path} has no rows")
