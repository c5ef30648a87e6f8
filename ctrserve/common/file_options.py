"""The `[file]` keys: the properties of a delimited text file that its content does not determine."""

from typing import Annotated, Literal, Self

import msgspec

from ctrserve.common.errors import format_value

DecimalMark = Literal[".", ","]


class FileOptions(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """None means that a key is unset."""

    separator: Annotated[str, msgspec.Meta(min_length=1, max_length=8)] | None = None
    decimal: DecimalMark | None = None
    null_values: tuple[str, ...] | None = None
    encoding: str | None = None
    quoting: bool | None = None  # False if double quotes are ordinary characters

    def __post_init__(self) -> None:
        if self.separator and set(self.separator) & set('"\r\n\0'):
            raise ValueError(
                "separator must not contain a double quote, a line break or NUL,"
                f" got {format_value(self.separator)}"
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, ValueError:
            raise ValueError(
                'encoding must be a text encoding such as "utf-16" or "cp1252",'
                f" got {format_value(self.encoding)}"
            ) from None

    def apply_overrides(self, overrides: FileOptions) -> Self:
        """Return a copy with the keys that are set in `overrides`."""
        fields = msgspec.structs.asdict(overrides)
        return msgspec.structs.replace(
            self, **{key: value for key, value in fields.items() if value is not None}
        )


def format_option_hint(key: str) -> str:
    """Return the clause of an error message that says how to set `key`."""
    return f"set `{key}` under [file] in the training config, or pass --{key.replace('_', '-')}"
