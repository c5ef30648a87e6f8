"""JSON Lines files, decoded to Python values so that large integer ids keep their precision."""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple

from ctrserve.common.errors import UserError, format_value
from ctrserve.data.files.table import CHUNK_ROW_COUNT, Chunk, Table, normalize_name, open_text
from ctrserve.features.readers.input_names import is_valid_field_name
from ctrserve.features.readers.msgpack import NOT_SENT

_KEY_CHECK_INTERVAL_ROWS = 1000
_MAX_SKIPPED_KEYS = 200  # each one adds decoding time to every line
_decode_json = msgspec.json.Decoder().decode


class JsonLinesTable(Table):
    """A JSON Lines file. With `scan_all_rows`, its columns are the keys of all its rows.

    Otherwise the scan for keys stops once it has found all of `requested_names`.
    """

    def __init__(self, path: Path, requested_names: Sequence[str], scan_all_rows: bool) -> None:
        merged_row: dict[str, Any] = {}
        requested = set(map(normalize_name, requested_names))
        for row_count, (line_number, line) in enumerate(_read_numbered_lines(path), 1):
            try:
                merged_row |= _decode_object(line)
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}") from None
            if (
                not scan_all_rows
                and row_count % _KEY_CHECK_INTERVAL_ROWS == 0
                and requested <= set(map(normalize_name, merged_row))
            ):
                break
        if not merged_row:
            raise UserError(f"{path} is empty")
        self._keys = list(merged_row)
        self._file_path = path
        super().__init__(path, self._keys, requested_names)

    def read_chunks(
        self, names: Sequence[str], number_names: Collection[str] = ()
    ) -> Iterator[Chunk]:
        decoder = _RowDecoder(
            [self._keys[self.get_column_index(name)] for name in names], self._keys
        )
        column_count, row_offset = len(names), 0
        with open_text(self._file_path) as file:
            lines = filterfalse(str.isspace, file)
            while True:
                values: list[Any] = []  # flattened while each row is still in the CPU cache
                for line in islice(lines, CHUNK_ROW_COUNT):
                    try:
                        values += decoder.decode_line(line)
                    except ValueError as error:
                        row_index = row_offset + len(values) // column_count
                        raise self.make_error(row_index, None, str(error)) from None
                if not values:
                    return
                yield {name: values[index::column_count] for index, name in enumerate(names)}
                row_offset += CHUNK_ROW_COUNT

    def format_row_location(self, row_index: int) -> str:
        line_number, _ = next(islice(_read_numbered_lines(self._file_path), row_index, None))
        return f"line {line_number}"


class _RowDecoder:
    """Decodes the values of `keys` from a line, matching by normalized name if a key is absent."""

    def __init__(self, keys: Sequence[str], all_keys: Sequence[str]) -> None:
        self._keys = keys
        keys_by_normalized_name = {normalize_name(key): key for key in keys}
        self._resolve_key = lru_cache(4096)(
            lambda key: key if key in keys else keys_by_normalized_name.get(normalize_name(key))
        )
        # A struct decodes faster than a dict. It rejects a line with a key that it does not declare.
        skipped_keys = [
            key for key in all_keys if self._resolve_key(key) is None and is_valid_field_name(key)
        ]
        declared_keys = [*keys, *skipped_keys[:_MAX_SKIPPED_KEYS]]
        keys_by_field = {f"f{index}": key for index, key in enumerate(declared_keys)}
        fields = [
            (field, Any if key in keys else msgspec.Raw, NOT_SENT)
            for field, key in keys_by_field.items()
        ]
        row_type = None
        if len(set(keys)) == len(keys) and all(map(is_valid_field_name, keys)):
            row_type = msgspec.defstruct(
                "Row", fields, rename=keys_by_field, forbid_unknown_fields=True, gc=False
            )
        self._decode_struct = msgspec.json.Decoder(row_type).decode

    def decode_line(self, line: str) -> Sequence[Any]:
        try:
            return astuple(self._decode_struct(line))[: len(self._keys)]
        except ValueError, TypeError, RecursionError:
            row = _decode_object(line)
        row = {self._resolve_key(key): value for key, value in row.items()} | row
        return [row.get(key, NOT_SENT) for key in self._keys]


def _read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each nonblank line with its line number."""
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if not line.isspace():
                yield line_number, line


def _decode_object(line: str) -> dict[Any, Any]:
    message = "expected one JSON object per line"
    if line.lstrip().startswith("["):
        raise ValueError(f"{message}, got an array; in pandas, save it with lines=True")
    try:
        # The json module writes NaN and Infinity, which msgspec rejects.
        row = json.loads(line) if "NaN" in line or "Infinity" in line else _decode_json(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{message} ({error})") from None
    if not isinstance(row, dict):
        raise ValueError(f"{message}, got {format_value(row)}")
    return row
