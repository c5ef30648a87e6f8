"""Parsing and validation of configuration files, with errors that name the invalid key."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ctrserve.common.errors import UserError, truncate_text
from ctrserve.common.validation import ValidationDetails, parse_validation_error
from ctrserve.data.files.table import open_text


def read_toml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        try:
            return tomllib.loads(file.read())
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not TOML: {error}") from None


def convert_config[T](
    value: Any,
    target_type: type[T],
    location: str,
    root_key: str = "",
    format_reason: Callable[[ValidationDetails], str] = lambda details: details.reason,
) -> T:
    """Convert `value` to `target_type`, or raise a UserError that starts with `location`.

    `root_key` is the key of `value` in the file. `format_reason` may add a hint to the reason.
    """
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        details = parse_validation_error(error, root_key)
    reason = truncate_text(details.reason, 200).replace(" | null", "")  # TOML has no null
    reason = format_reason(details._replace(reason=reason))
    raise UserError(": ".join(filter(None, [location, details.path, reason])))
