"""Versioned JSON records: decoding any released format, and encoding the current one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ctrserve.common.errors import UserError, format_value

type Fields = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat[T: msgspec.Struct]:
    """A JSON object with a `format` number, whose other keys are the fields of `record_type`.

    `migrations[i]` converts the fields of format `i + 1` to those of format `i + 2`, so appending a
    migration starts a new format. `implicit_number` is a format that has no `format` key.
    """

    record_type: type[T]
    migrations: Sequence[Callable[[Fields], Fields]] = ()
    implicit_number: int | None = None
    error_type: type[UserError] = UserError
    repair_hint: str = ""

    @property
    def current_number(self) -> int:
        return len(self.migrations) + 1

    def encode_record(self, record: T) -> bytes:
        fields = msgspec.to_builtins(record)
        if self.current_number != self.implicit_number:
            fields = {"format": self.current_number} | fields
        return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"

    def read_optional_file(self, path: Path) -> T | None:
        """Return the record in `path`, or None if nothing, not even a symlink, is there."""
        try:
            return self.decode_record(path.read_bytes(), path)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return None

    def decode_record(
        self, data: bytes, path: Path, verify_data: Callable[[int], None] | None = None
    ) -> T:
        """Decode `data`, the content of `path`, and migrate it to the current format.

        `verify_data` is called with the stored format number, before any migration.
        """
        try:
            fields = msgspec.json.decode(data, type=dict)
            number = fields.pop("format", self.implicit_number)
            if type(number) is not int or number < 1:
                raise ValueError(f"format must be a positive integer, got {format_value(number)}")
            if number > self.current_number:
                raise self.error_type(
                    f"{path} is in format {number}, and this ctrserve reads up to format"
                    f" {self.current_number}; upgrade ctrserve"
                )
            if verify_data is not None:
                verify_data(number)
            for migrate_fields in self.migrations[number - 1 :]:
                fields = migrate_fields(fields)
            return msgspec.convert(fields, self.record_type, str_keys=True)
        # A migration receives unvalidated fields, so it may raise KeyError or TypeError.
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"missing key {error}" if isinstance(error, KeyError) else error
            hint = f"; {self.repair_hint}" if self.repair_hint else ""
            raise self.error_type(f"{path} is damaged: {cause}{hint}") from error
