"""Detection of the separator and the header of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ctrserve.common.errors import UserError
from ctrserve.common.file_options import FileOptions, format_option_hint
from ctrserve.data.files.table import make_missing_column_error, normalize_name, open_text

MAX_LINE_BYTES = 2**21
_SEPARATORS = (",", "\t", ";", "|", "\x01", "::")
_SUBSTITUTE_DELIMITER = "\x1a"
_MAX_HEADER_SEARCH_LINES = 100

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class CsvHeader(NamedTuple):
    separator: str
    skipped_line_count: int  # lines before the first data row, including the header
    names: Sequence[str]

    @property
    def is_padded(self) -> bool:
        """Whether the file is formatted as "a, b, c", so that the spaces belong to the separator."""
        return all(name != name.strip() for name in self.names[1:] or [""])


def get_delimiter(separator: str) -> str:
    """Return the one-byte character that stands for `separator`, as CSV parsers require."""
    return separator if len(separator.encode()) == 1 else _SUBSTITUTE_DELIMITER


def split_records(lines: Iterable[str], separator: str, quoting: bool, strict: bool = False) -> Any:
    """Return a `csv.reader` of `lines`."""
    delimiter = get_delimiter(separator)
    return csv.reader(
        (line.replace(separator, delimiter) for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        strict=strict,
    )


def detect_header(
    path: Path,
    requested_names: Sequence[str],
    columns: Sequence[str],
    label: str | None,
    options: FileOptions,
) -> CsvHeader:
    """Return the first record that matches the most column names, under any separator.

    If the file has no header, the names are `columns`, with or without `label`. The separator in
    `options` is tried first, but not alone: it may be remembered from a file in another format.
    """
    records_by_dialect = _read_first_records(path, options)
    candidates = [record for records in records_by_dialect for record in records]
    expected_names = {normalize_name(name) for name in [*requested_names, *columns]}

    def count_matches(candidate: CsvHeader) -> int:
        return len(expected_names & {normalize_name(name.strip(' "')) for name in candidate.names})

    def rank_candidate(candidate: CsvHeader) -> tuple[int, bool, int]:
        # A title line may equal the label's name, so a record with several names ranks higher.
        has_several_names = sum(map(bool, candidate.names)) > 1
        return count_matches(candidate), has_several_names, -candidate.skipped_line_count

    best_candidate = max((records[0] for records in records_by_dialect), key=rank_candidate)
    if rank_candidate(best_candidate) < (len(expected_names), True, -1):  # the highest rank
        best_candidate = max(candidates, key=rank_candidate)
    if count_matches(best_candidate) > len(columns) // 2:
        return best_candidate
    first_records = sorted(
        (records[0] for records in records_by_dialect),
        key=lambda record: (record.separator != options.separator, -len(record.names)),
    )
    widest_record = max(candidates, key=lambda c: (len(c.names), -c.skipped_line_count))
    separator_hint = f"; if its separator is unusual, {format_option_hint('separator')}"
    if not columns:
        if first_records[0].names[0].startswith('{"'):
            raise UserError(f"{path} appears to be JSON Lines; use the file extension .jsonl")
        hint = ""
        if any(re.fullmatch(r"-?[\d.]+", name) for name in widest_record.names):
            hint = "; if it has no header, list its `columns` in the training config"
        elif len(widest_record.names) == 1 or any(
            requested_names[0] in name.split() for name in widest_record.names
        ):
            hint = separator_hint
        raise make_missing_column_error(path, requested_names[0], widest_record.names, hint)
    for record in first_records:
        is_split = len(record.names) > 1 or all(len(other.names) == 1 for other in first_records)
        for names in (columns, [name for name in columns if name != label]):
            if is_split and len(names) == len(record.names):
                return CsvHeader(record.separator, 0, names)
    raise UserError(
        f"{path}, line {first_records[0].skipped_line_count}: expected a header or {len(columns)}"
        f" values (the length of `columns` in the config), got {len(first_records[0].names)} values"
        + separator_hint
    )


def _read_first_records(path: Path, options: FileOptions) -> list[list[CsvHeader]]:
    """Parse the first lines in every dialect, and return the nonblank records of each."""
    with open_text(path, options) as file:
        line_iterator = iter(lambda: file.readline(MAX_LINE_BYTES), "")
        lines = list(islice(line_iterator, _MAX_HEADER_SEARCH_LINES))
    text = "".join(lines)
    _reject_wrong_encoding(path, text, options.encoding)
    dialects = [
        (separator, quoting)
        for separator in dict.fromkeys([options.separator or ",", *_SEPARATORS])
        for quoting in (True, False)
        if separator == "," or separator in text
        if options.quoting is quoting
        or (options.quoting is None and (quoting or (separator not in ",;" and '"' in text)))
    ]
    records_by_dialect = []
    for separator, quoting in dialects:
        reader = split_records(lines, separator, quoting)
        try:
            records = [
                CsvHeader(separator, reader.line_num, record)
                for record in reader
                if "".join(record).strip()
            ]
        except csv.Error as error:
            raise UserError(f"{path} is not a CSV file: {error}") from None
        if records:
            records_by_dialect.append(records)
    if not records_by_dialect:
        raise UserError(f"{path} is empty")
    return records_by_dialect


def _reject_wrong_encoding(path: Path, text: str, encoding: str | None) -> None:
    """Raise on the two mismatches that decode without an error, and would garble every category."""
    hint = format_option_hint("encoding")
    if text.count("\0") > len(text) / 4:
        raise UserError(f"{path} is not {encoding or 'UTF-8'} text; if it is UTF-16, {hint}")
    if encoding and not text.isascii():
        with suppress(UnicodeError):
            if text.encode(encoding).decode("utf-8-sig") != text:
                raise UserError(
                    f"{path} is UTF-8 text, but its encoding is set to {encoding}; {hint}"
                )
