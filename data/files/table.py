"""The interface of every file format: named columns of raw values, read in chunks."""

import codecs
import gzip
import re
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ctrserve.common.errors import (
    FeatureError,
    UserError,
    format_suggestion,
    format_value,
    truncate_text,
)
from ctrserve.common.file_options import FileOptions, format_option_hint

Chunk = dict[str, Any]
"""Columns of equal length, each an Arrow array or a list of JSON values."""

CHUNK_ROW_COUNT = 16_384


def normalize_name(name: str) -> str:
    """Normalize the case, whitespace and Unicode form of a column name."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def match_names(header: Sequence[str], requested_names: Iterable[str]) -> list[str]:
    """Return the names in `header`, using the spelling in `requested_names` if there is one."""
    # Spreadsheets export the line breaks of a wrapped header cell.
    names = [re.sub(r"\s*[\r\n]\s*", " ", name.strip()) for name in header]
    requested = set(requested_names)
    unmatched = {normalize_name(name): name for name in requested.difference(names)}
    return [
        name if name in requested else unmatched.get(normalize_name(name), name) for name in names
    ]


class Table(ABC):
    """Input rows. `names` lists the columns, and `path` identifies the input in messages."""

    has_text_cells = False  # True for delimited text, to which the `[file]` keys apply

    def __init__(
        self, path: Path | str, header: Sequence[str], requested_names: Iterable[str]
    ) -> None:
        self.path = path
        self.names = match_names(header, requested_names)

    @abstractmethod
    def read_chunks(
        self, names: Sequence[str], number_names: Collection[str] = ()
    ) -> Iterator[Chunk]:
        """Read the columns in `names`, starting at the first row.

        In delimited text, the numbers in the columns `number_names` are rewritten as plain literals.
        """

    def detect_number_columns(self, names: Sequence[str]) -> set[str]:
        """Return the `number_names` for reading the columns in `names`, whose types are unknown."""
        return set()

    @abstractmethod
    def format_row_location(self, row_index: int) -> str:
        """Return the location of a row for an error message, such as "line 12"."""

    def get_column_index(self, name: str) -> int:
        """Return the index of column `name`. Raise `UserError` if it is missing or duplicated."""
        if name not in self.names:
            raise make_missing_column_error(self.path, name, self.names)
        if self.names.count(name) > 1:
            raise UserError(f"{self.path} has two columns named {format_value(name)}; rename one")
        return self.names.index(name)

    def make_error(self, row_index: int | None, column_name: str | None, reason: str) -> UserError:
        """Return an error that prefixes `reason` with the path, row and column."""
        location = [str(self.path)]
        if row_index is not None:
            location.append(self.format_row_location(row_index))
        if column_name is not None:
            location.append(f"column {format_value(column_name)}")
        return UserError(f"{', '.join(location)}: {reason}")

    def locate_error(self, error: FeatureError, row_offset: int) -> UserError:
        """Add the location to an error raised for the chunk that starts at `row_offset`."""
        row_index = None if error.row is None else row_offset + error.row
        return self.make_error(row_index, error.column, error.reason)


def make_missing_column_error(
    path: Path | str, name: str, header: Sequence[str], hint: str = ""
) -> UserError:
    header_text = truncate_text(", ".join(header), 100)
    hint = hint or format_suggestion(name, header)
    return UserError(f"{path} has no column {format_value(name)} (it has {header_text}){hint}")


def is_gzip_path(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, options: FileOptions | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be gzipped, and convert decoding errors to `UserError`.

    It is UTF-8 unless `options` set another encoding.
    """
    open_file = gzip.open if is_gzip_path(path) else open
    encoding = (options and options.encoding) or "UTF-8"
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with open_file(path, "rt", encoding=codec, newline="") as file:
            yield file
    except UnicodeError:
        hint = "save it as UTF-8"
        if options:
            hint += f", or {format_option_hint('encoding')}, such as utf-16 or cp1252"
        raise UserError(f"{path} is not {encoding} text; {hint}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a valid gzip file: {error}") from None
