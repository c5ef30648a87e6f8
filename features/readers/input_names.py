"""The column names that an input may contain, and errors for other names."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ctrserve.common.errors import (
    FeatureError,
    UserError,
    format_suggestion,
    format_value,
    truncate_text,
)
from ctrserve.common.validation import parse_validation_error
from ctrserve.features.readers.msgpack import NOT_SENT

_INVALID_CHARACTER = re.compile(r'["\\\x00-\x1f]')


def is_valid_field_name(name: str) -> bool:
    """Return False if `name` has quotes, backslashes or control characters, as msgspec forbids."""
    return not _INVALID_CHARACTER.search(name)


class UnknownNameError(FeatureError):
    """An input name that is neither used nor ignored."""


class InputNames:
    """`row_type` is a struct with a field for each `used` name, then for each `ignored` name."""

    def __init__(self, used: Sequence[str], ignored: Iterable[str]) -> None:
        for name in used:
            if not name or not is_valid_field_name(name):
                raise UserError(
                    f"{format_value(name)} is not a valid feature name: rename the column without"
                    " quotes, backslashes or control characters"
                )
        self.used = tuple(used)
        self.ignored = frozenset(ignored) - set(used)
        self.index_by_name = dict.fromkeys(self.ignored, -1) | {n: i for i, n in enumerate(used)}
        self.row_type = self._define_row_type()

    def get_index(self, name: str, location: str) -> int:
        """Return the index of `name` in `used`, or -1 if it is ignored."""
        if name not in self.index_by_name:
            raise self.make_unknown_name_error(name, location)
        return self.index_by_name[name]

    def translate_error(self, error: msgspec.ValidationError, root: str) -> FeatureError:
        """Convert msgspec's `error` to a FeatureError whose location is prefixed with `root`."""
        details = parse_validation_error(error, root)
        location = truncate_text(details.path)
        if details.unknown_field is not None:
            return self.make_unknown_name_error(details.unknown_field, location)
        return FeatureError(location, truncate_text(details.reason, 120))

    def make_unknown_name_error(self, name: str, location: str) -> FeatureError:
        reason = "not a feature of this model" + format_suggestion(name, self.used)
        return UnknownNameError(f"{location}.{truncate_text(name)}", reason)

    def _define_row_type(self) -> Any:
        ignored_fields = sorted(filter(is_valid_field_name, self.ignored))
        names = {f"f{i}": name for i, name in enumerate([*self.used, *ignored_fields])}
        fields = [(attribute, Any, NOT_SENT) for attribute in names]
        return msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
