"""What a DATA argument refers to: a file, part files, or a table in memory."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from ctrserve.common.errors import UserError
from ctrserve.common.file_options import FileOptions
from ctrserve.common.validation import parse_validation_error

type Data = Any
"""A path, a glob, a list of those, an Arrow, pandas or Polars table, or a `DataSource`."""

_EXPECTED_DATA = "expected a CSV, TSV, Parquet or JSON Lines file, or a directory of them"
_GLOB_CHARACTER = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted rows in their data files.
_TABLE_FORMATS_BY_GLOB = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
}


class Part(NamedTuple):
    """A file, with the values of the `name=value` directories in its path."""

    path: Path
    partition_values: dict[str, str]  # of the directories below the root of DATA
    root_values: dict[str, str]  # of the root and its parents; columns only if they are requested


class DataSource:
    """`data`, with keys of `[file]` that override those of a config or a model."""

    def __init__(self, data: Data, **file_options: Any) -> None:
        try:
            self.options = msgspec.convert(file_options, FileOptions)
        except msgspec.ValidationError as error:
            details = parse_validation_error(error)
            raise UserError(": ".join(filter(None, [details.path, details.reason]))) from None
        if isinstance(data, DataSource):
            data, self.options = data.data, data.options.apply_overrides(self.options)
        self.data: Any = data
        self.is_in_memory = hasattr(data, "__arrow_c_stream__")
        paths = data if isinstance(data, list | tuple) else [] if self.is_in_memory else [data]
        if not self.is_in_memory and not (
            paths and all(isinstance(path, str | os.PathLike) for path in paths)
        ):
            raise UserError(
                "data must be a path, a glob, a non-empty list of paths, or an Arrow, pandas or"
                f" Polars table, got {type(data).__name__}"
            )
        self._paths = list(map(Path, paths))

    def __str__(self) -> str:
        if self.is_in_memory:
            return f"the {type(self.data).__name__}"
        first, *others = self._paths
        return f"{first} and {len(others)} more" if others else str(first)

    def list_parts(self) -> list[Part]:
        """Return the files in reading order. A table in memory has none."""
        if not self._paths:
            return []
        files = [file for path in self._paths for file in _list_files(path)]
        root = os.path.commonpath([_get_root(path).absolute() for path in self._paths])
        root_depth = len(Path(root).parts)
        parts = []
        for file in files:
            names = file.absolute().parent.parts
            parts.append(
                Part(file, *map(_parse_partitions, (names[root_depth:], names[:root_depth])))
            )
        return parts

    def compute_sha256(self) -> str | None:
        """Return the digest of a file, that of the digests of several, or None for a table."""
        digests = []
        for part in self.list_parts():
            with part.path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        if len(digests) > 1:
            return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
        return digests[0] if digests else None

    def overlaps_source(self, other: DataSource) -> bool:
        """Return True if both sources include the same file, or are the same table."""
        paths = {part.path.resolve() for part in self.list_parts()}
        return self.data is other.data or any(
            part.path.resolve() in paths for part in other.list_parts()
        )


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        candidates = [path]
    elif path.exists():
        raise UserError(
            f"{path} is a pipe or a device, which can be read only once; {_EXPECTED_DATA}"
        )
    elif _GLOB_CHARACTER.search(str(path)):
        root = _get_root(path)
        _reject_table_formats(root)
        candidates = [
            match
            for match in map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
            if not any(map(_is_metadata_name, match.relative_to(root).parts))
        ]
    else:
        raise UserError(f"{path} does not exist; {_EXPECTED_DATA}")
    files = {file for candidate in candidates for file in _walk_files(candidate)}
    if not files:
        reason = "is a directory with no data files" if path.is_dir() else "matches no data file"
        raise UserError(f"{path} {reason}; {_EXPECTED_DATA}")
    return sorted(files, key=lambda file: list(map(make_natural_sort_key, file.parts)))


def make_natural_sort_key(name: str) -> list[str]:
    """Return a key that sorts "day=2" before "day=10"."""
    tokens = re.split(r"(\d+)", name)
    return [*(token.zfill(20) if token.isdigit() else token for token in tokens), name]


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path`, except metadata and the empty files of empty partitions."""
    if path.is_dir():
        _reject_table_formats(path)
        for entry in path.iterdir():
            if not _is_metadata_name(entry.name):
                yield from _walk_files(entry)
    elif path.stat().st_size:
        yield path


def _reject_table_formats(directory: Path) -> None:
    for pattern, format_name in _TABLE_FORMATS_BY_GLOB.items():
        if any(directory.glob(pattern)):
            raise UserError(
                f"{directory} is a table in {format_name} format, whose files may include deleted"
                " rows; export it to plain Parquet"
            )


def _is_metadata_name(name: str) -> bool:
    """Return True for names such as _SUCCESS, _temporary and .part-0.crc."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _get_root(path: Path) -> Path:
    """Return the directory of a file, a directory itself, or the fixed prefix of a glob."""
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda name: not _GLOB_CHARACTER.search(name), path.parts))


def _parse_partitions(directory_names: tuple[str, ...]) -> dict[str, str]:
    pairs = (name.partition("=") for name in directory_names)
    return {
        unquote(name): "" if value == _HIVE_NULL else unquote(value)
        for name, equals_sign, value in pairs
        if name and equals_sign
    }
