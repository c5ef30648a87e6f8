"""Splitting of a delimited text file into record batches of strings, with errors by line."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ctrserve.common.errors import UserError, truncate_text
from ctrserve.common.file_options import FileOptions, format_option_hint
from ctrserve.data.files.csv_header import MAX_LINE_BYTES, CsvHeader, get_delimiter, split_records
from ctrserve.data.files.string_buffers import get_column_bytes, is_ascii_above
from ctrserve.data.files.table import is_gzip_path, open_text

_UNCLOSED_QUOTE_MESSAGE = (
    "a quoted value is not closed and extends into the following lines; if quotes are part of the"
    " text, set `quoting = false` under [file] in the training config, or pass --no-quoting"
)
_MAX_REGEX_REPEAT_COUNT = 100  # the regex engine limits counted repetition
_QUOTING_SAMPLE_RECORDS = 10_000


class CsvParser:
    """Reads the records after `header`. Arrow reads every cell as a string, or as null."""

    def __init__(
        self, path: Path, header: CsvHeader, options: FileOptions, keep_blank_lines: bool
    ) -> None:
        self._path, self._header, self._options = path, header, options
        self._keep_blank_lines = keep_blank_lines
        self._delimiter = get_delimiter(header.separator)
        self._quoting = options.quoting  # None until the first quote is read
        if self._quoting is None and header.separator in (",", ";"):
            self._quoting = True
        self._unclosed_quote_patterns = [
            _build_unclosed_quote_pattern(self._delimiter, index, len(header.names))
            for index in range(len(header.names))
        ]
        if self._has_unclosed_quote(header.names):
            raise UserError(f"{path}, in the header: {_UNCLOSED_QUOTE_MESSAGE}")

    def read_batches(self) -> Iterator[pa.RecordBatch]:
        row_count = 0
        if self._quoting is None:
            # Quoting makes no difference before the first quote, which most TSV files lack.
            with suppress(pa.ArrowException, OSError):  # the second pass reports the error
                for batch in self._parse_file(quoting=False):
                    if any(b'"' in get_column_bytes(column) for column in batch.columns):
                        break
                    row_count += len(batch)
                    yield batch
                else:
                    return
            self._quoting = self._detect_quoting()
        try:
            for batch in self._parse_file(self._quoting):
                if row_count < len(batch):
                    yield self._restore_separators(batch.slice(row_count))
                row_count = max(0, row_count - len(batch))
        except (pa.ArrowException, OSError) as error:
            raise self._diagnose_read_error(error) from None

    def read_numbered_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record with its line number. This is slow, but Arrow does not count lines."""
        skipped_line_count = self._header.skipped_line_count
        with open_text(self._path, self._options) as file:
            lines = islice(file, skipped_line_count, None)
            reader = split_records(lines, self._header.separator, bool(self._quoting))
            line_number = skipped_line_count + 1
            try:
                for record in reader:
                    yield line_number, record or [""]
                    line_number = skipped_line_count + reader.line_num + 1
            except csv.Error:
                reason = f"{_UNCLOSED_QUOTE_MESSAGE}; or the line exceeds {MAX_LINE_BYTES} bytes"
                raise UserError(f"{self._path}, line {line_number}: {reason}") from None

    def _parse_file(self, quoting: bool) -> Iterator[pa.RecordBatch]:
        names = [str(index) for index in range(len(self._header.names))]
        read_options = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=self._header.skipped_line_count,
            block_size=MAX_LINE_BYTES,
            use_threads=False,
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            quote_char=quoting and '"',
            newlines_in_values=quoting,
            invalid_row_handler=self._handle_invalid_row,
            ignore_empty_lines=not self._keep_blank_lines,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
            null_values=list(self._options.null_values or ()),
            strings_can_be_null=bool(self._options.null_values),
        )
        with open_text(self._path, self._options) as file:
            if next(islice(file, self._header.skipped_line_count, None), None) is None:
                return  # Arrow rejects a file that ends with its header
            if self._options.encoding or self._delimiter != self._header.separator:
                file.seek(0)
                stream = _Utf8Stream(file, self._header.separator, self._path)
            else:
                stream = pa.input_stream(self._path, "gzip" if is_gzip_path(self._path) else None)
            for batch in pyarrow.csv.open_csv(stream, read_options, parse_options, convert_options):
                for column, pattern in zip(
                    batch.columns, self._unclosed_quote_patterns, strict=True
                ):
                    if not is_ascii_above(column, "\r"):
                        _validate_column(column, pattern)
                if len(batch):
                    yield batch

    def _handle_invalid_row(self, row: pyarrow.csv.InvalidRow) -> str:
        """Tell Arrow to skip a row with the wrong column count only if it has no values."""
        return "error" if row.text.replace(self._delimiter, "").strip() else "skip"

    def _restore_separators(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Undo the substitution of the delimiter for a long separator inside quoted values."""
        if self._delimiter == self._header.separator:
            return batch
        columns = [
            pc.replace_substring(column, self._delimiter, self._header.separator)
            for column in batch.columns
        ]
        return pa.record_batch(columns, schema=batch.schema)

    def _detect_quoting(self) -> bool:
        """Return whether the first lines with quotes are valid CSV, unlike `"Tiny" kettle`.

        pandas and spreadsheets quote the values of a TSV file, but database dumps do not.
        """
        with open_text(self._path, self._options) as file:
            lines = islice(file, self._header.skipped_line_count, None)
            quoted_lines = (line for line in lines if '"' in line)
            reader = split_records(quoted_lines, self._header.separator, True, strict=True)
            try:
                return not any(
                    len(record) < len(self._header.names) or self._has_unclosed_quote(record)
                    for record in islice(reader, _QUOTING_SAMPLE_RECORDS)
                )
            except csv.Error:
                return False

    def _has_unclosed_quote(self, record: Iterable[str]) -> bool:
        # A malformed record may have any length.
        return any(
            re.search(pattern, value)
            for value, pattern in zip(record, self._unclosed_quote_patterns, strict=False)
            if "\n" in value or "\r" in value
        )

    def _diagnose_read_error(self, error: Exception) -> UserError:
        """Rescan the file to find the line that caused Arrow's `error`."""
        column_count = len(self._header.names)
        for line_number, record in self.read_numbered_records():
            if self._has_unclosed_quote(record):
                return UserError(f"{self._path}, line {line_number}: {_UNCLOSED_QUOTE_MESSAGE}")
            if len(record) != column_count and "".join(record).strip():
                reason = f"expected {column_count} values, got {len(record)}"
                if len(record) > column_count:
                    reason += "; quote values that contain the separator"
                    if self._header.is_padded:
                        reason += ", with no space before the quote"
                    if column_count == 1:
                        reason += f", or {format_option_hint('separator')}"
                return UserError(f"{self._path}, line {line_number}: {reason}")
        return UserError(f"{self._path}: {truncate_text(str(error), 160)}")


class _Utf8Stream(io.RawIOBase):
    """The text of `file` as Arrow requires it: in UTF-8, with a delimiter of one byte."""

    def __init__(self, file: TextIO, separator: str, path: Path) -> None:
        self._file, self._separator, self._path = file, separator, path
        self._delimiter = get_delimiter(separator)
        self._pending_bytes = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if len(self._pending_bytes) < len(buffer):
            text = self._file.read(len(buffer)) + self._file.readline(MAX_LINE_BYTES)
            if self._delimiter != self._separator and self._delimiter in text:
                raise UserError(
                    f"{self._path} contains the character {self._delimiter!r}, which is not"
                    " supported together with a separator of several bytes"
                )
            self._pending_bytes += text.replace(self._separator, self._delimiter).encode()
        byte_count = min(len(buffer), len(self._pending_bytes))
        buffer[:byte_count] = self._pending_bytes[:byte_count]
        self._pending_bytes = self._pending_bytes[byte_count:]
        return byte_count


def _build_unclosed_quote_pattern(delimiter: str, column_index: int, column_count: int) -> str:
    """Build a regex for a value that an unbalanced quote has extended into later rows.

    Such a value contains the delimiters of a full row on a later line, or those of the remainder
    of its row and of the next row up to `column_index`, where another quote has closed it.
    """
    delimiter = rf"\x{ord(delimiter):02x}"
    field = f"[^{delimiter}\r\n]*"

    def repeat_field(count: int) -> str:
        return f"({field}{delimiter}){{{min(count, _MAX_REGEX_REPEAT_COUNT)}}}"

    full_row = repeat_field(column_count - 1)
    row_suffix = repeat_field(column_count - 1 - column_index)
    row_prefix = repeat_field(column_index)
    return f"[\r\n]{full_row}|^{row_suffix}[^\r\n]*[\r\n]+{row_prefix}"


def _validate_column(column: pa.StringArray, unclosed_quote_pattern: str) -> None:
    """Raise `ArrowInvalid` on invalid UTF-8, or on a value that extends into later rows."""
    column.validate(full=True)
    content = get_column_bytes(column)
    has_line_break = b"\n" in content or b"\r" in content
    if has_line_break and pc.match_substring_regex(column, unclosed_quote_pattern).true_count:
        raise pa.ArrowInvalid(_UNCLOSED_QUOTE_MESSAGE)
