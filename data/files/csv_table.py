"""CSV and TSV files: the data rows among a file's records, and the values of their cells."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import FeatureError
from ctrserve.common.file_options import FileOptions
from ctrserve.data.files.csv_header import detect_header
from ctrserve.data.files.csv_numbers import NumberNormalizer, detect_number_columns
from ctrserve.data.files.csv_parser import CsvParser
from ctrserve.data.files.csv_totals import classify_last_row
from ctrserve.data.files.string_buffers import get_column_bytes, is_ascii_above
from ctrserve.data.files.table import Chunk, Table, normalize_name

_NAME_PADDING = ' "\N{ZERO WIDTH NO-BREAK SPACE}'  # `cat` keeps each file's byte-order mark
_logger = logging.getLogger(__name__)


class CsvTable(Table):
    """A delimited text file. If it has no header, `columns` names its columns, `label` optionally.

    With `keep_empty_rows`, a row that is empty in every column is read as missing values. A file
    with the `label` column always skips such rows, so that all commands read the same rows from it.
    """

    has_text_cells = True

    def __init__(
        self,
        path: Path,
        requested_names: Sequence[str],
        columns: Sequence[str],
        label: str | None,
        keep_empty_rows: bool,
        options: FileOptions,
    ) -> None:
        self._header = detect_header(path, requested_names, columns, label, options)
        self._decimal, self._null_values = options.decimal, options.null_values or ()
        # It is shared by all reads: a read of fewer columns may have no evidence of the mark.
        self._normalizer = NumberNormalizer(self._header.separator, self._decimal)
        names = self._header.names
        has_label = label and normalize_name(label) in map(normalize_name, names)
        self._keep_empty_rows = keep_empty_rows and not has_label
        self._parser = CsvParser(
            path, self._header, options, self._keep_empty_rows and len(names) == 1
        )
        # With one column, a repeated header cannot be told from a value.
        self._header_cells = [name.strip(_NAME_PADDING) for name in names] if names[1:] else []
        self._logged_messages: set[str] = set()  # training reads a file more than once
        if self._header.is_padded:
            names = _strip_padding(pa.array(names)).to_pylist()
        super().__init__(path, names, requested_names)

    def read_chunks(
        self, names: Sequence[str], number_names: Collection[str] = ()
    ) -> Iterator[Chunk]:
        column_indices = {name: self.get_column_index(name) for name in names}
        row_offset = 0
        for batch in self._drop_totals_row(self._read_data_batches()):
            chunk = {name: batch.column(index) for name, index in column_indices.items()}
            if self._header.is_padded:
                chunk = {
                    name: _replace_with_null(_strip_padding(column), self._null_values)
                    for name, column in chunk.items()
                }
            try:
                chunk |= self._normalizer.normalize_columns(
                    {name: column for name, column in chunk.items() if name in number_names}
                )
            except FeatureError as error:
                raise self.locate_error(error, row_offset) from None
            row_offset += len(batch)
            yield chunk

    def detect_number_columns(self, names: Sequence[str]) -> set[str]:
        if self._header.separator != ";" and self._decimal is None:
            return set()  # "3,5" could be a list of two items
        return detect_number_columns(next(self.read_chunks(names), {}), self._decimal)

    def format_row_location(self, row_index: int) -> str:
        line_numbers = (
            line_number
            for line_number, record in self._parser.read_numbered_records()
            if [cell.strip(_NAME_PADDING) for cell in record] != self._header_cells
            and (
                "".join(record).strip()
                or (self._keep_empty_rows and len(record) == len(self.names))
            )
        )
        return f"line {next(islice(line_numbers, row_index, None))}"

    def _read_data_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield non-empty batches without repeated headers, and without empty rows unless kept."""
        row_count = empty_row_count = 0
        for parsed_batch in self._parser.read_batches():
            batch = parsed_batch
            is_empty = _find_rows(batch, _is_blank)
            empty_row_count += is_empty.true_count
            if is_empty.true_count and self._keep_empty_rows:
                columns = [pc.if_else(is_empty, "", column) for column in batch.columns]
                batch = pa.record_batch(columns, schema=batch.schema)
            elif is_empty.true_count:
                batch = batch.filter(pc.invert(is_empty))
            batch = self._drop_repeated_headers(batch, row_count)
            row_count += len(batch)
            if len(batch):
                yield batch
        if empty_row_count:
            action = (
                "read as missing values" if self._keep_empty_rows else "skipped like blank lines"
            )
            self._log_once(f"rows with no value in any column ({empty_row_count}) are {action}")

    def _drop_repeated_headers(self, batch: pa.RecordBatch, row_offset: int) -> pa.RecordBatch:
        # A header puts a name into every column, and the smallest is the fastest to search.
        columns = [c for c, name in zip(batch.columns, self._header_cells, strict=False) if name]
        if not columns:
            return batch
        content = get_column_bytes(min(columns, key=pa.Array.get_total_buffer_size))
        if not any(name.encode() in content for name in self._header_cells if name):
            return batch
        cells = pa.array(self._header_cells, pa.string())
        is_header = _find_rows(batch, lambda c: pc.is_in(pc.utf8_trim(c, _NAME_PADDING), cells))
        is_kept = [True] * len(batch)
        for index in pc.indices_nonzero(is_header).to_pylist():
            record = [column[index].as_py().strip(_NAME_PADDING) for column in batch.columns]
            is_kept[index] = record != self._header_cells
            if is_kept[index] and sorted(record) == sorted(self._header_cells):
                reason = "a second header has another column order; pass the files separately"
                raise self.make_error(row_offset + sum(is_kept[:index]), None, reason)
        return batch.filter(is_kept)

    def _drop_totals_row(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        last_batches: list[pa.RecordBatch] = []
        row_count = 0
        for batch in batches:
            yield from last_batches[-1:]
            last_batches = [*last_batches[-1:], batch]
            row_count += len(batch)
        if not last_batches:
            return
        batch = last_batches[-1]
        match classify_last_row(last_batches, sum(map(len, last_batches)) == row_count):
            case "unverified":
                reason = "the last row appears to be a row of totals; remove it"
                raise self.make_error(row_count - 1, None, reason)
            case "totals":
                location = self.format_row_location(row_count - 1)
                self._log_once(f"{location} is a row of totals, and is skipped")
                batch = batch[:-1]
        if len(batch):
            yield batch

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            _logger.warning("%s: %s", self.path, message)


def _strip_padding(column: pa.Array) -> pa.Array:
    """Strip whitespace, then quotes: Arrow parses a quote after a space as part of the value."""
    column = pc.utf8_trim_whitespace(column)
    is_quoted = pc.and_(pc.starts_with(column, '"'), pc.ends_with(column, '"'))
    if not is_quoted.true_count:
        return column
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(column, 1, -1), '""', '"')
    return pc.if_else(is_quoted, unquoted, column)


def _replace_with_null(column: pa.Array, null_values: Sequence[str]) -> pa.Array:
    return pc.if_else(pc.is_in(column, pa.array(null_values, pa.string())), None, column)


def _is_blank(column: pa.Array) -> pa.BooleanArray:
    is_empty = pc.equal(pc.binary_length(column), pa.scalar(0, pa.int32()))
    return is_empty if is_ascii_above(column, " ") else pc.or_(is_empty, pc.utf8_is_space(column))


def _find_rows(
    batch: pa.RecordBatch, predicate: Callable[[pa.Array], pa.BooleanArray]
) -> pa.BooleanArray:
    """Return a mask of the rows in which `predicate` is true for every cell."""
    mask = pa.scalar(True)
    for column in batch.columns:
        mask = pc.and_(mask, predicate(column))
        if not mask.true_count:
            return mask
    return mask.fill_null(False)
