"""The parser of msgspec's validation errors, which expose their details only as message text."""

import re
from typing import NamedTuple

import msgspec

# `reason` is greedy: it may quote user input that resembles the path suffix.
_MESSAGE_WITH_PATH = re.compile(
    r"(?P<reason>.*) - at `(?P<in_key>key` in `)?\$(?P<path>.*)`", re.DOTALL
)
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_MISSING_FIELD = re.compile(r"Object missing required field `(.*)`", re.DOTALL)
_INVALID_CHOICE = re.compile(r"Invalid (?:enum )?value (.*)", re.DOTALL)


class ValidationDetails(NamedTuple):
    """The components of a validation error. They may quote user input of any length."""

    path: str  # of the invalid value, such as "rows[3].price"; "" for the whole document
    reason: str  # a lowercase clause, such as "expected int, got str"
    unknown_field: str | None = None  # a field of the object at `path` that its type lacks
    missing_field: str | None = None  # a required field that the object at `path` lacks
    is_invalid_choice: bool = False  # the value is not one of a Literal's values or a union's tags


def parse_validation_error(error: msgspec.ValidationError, root: str = "") -> ValidationDetails:
    """Split the message of `error` into its components. `root` is the path of the document."""
    reason, path = str(error), ""
    if match := _MESSAGE_WITH_PATH.fullmatch(reason):
        reason, path = match["reason"], match["path"]
        if match["in_key"]:
            reason += " as a key"
    path = (root + path).removeprefix(".")
    if match := _UNKNOWN_FIELD.fullmatch(reason):
        return ValidationDetails(path, f"unknown field `{match[1]}`", unknown_field=match[1])
    if match := _MISSING_FIELD.fullmatch(reason):
        return ValidationDetails(
            path, f"missing required field `{match[1]}`", missing_field=match[1]
        )
    if match := _INVALID_CHOICE.fullmatch(reason):
        return ValidationDetails(path, f"invalid value {match[1]}", is_invalid_choice=True)
    reason = reason.replace("`", "")
    return ValidationDetails(path, reason[:1].lower() + reason[1:])
