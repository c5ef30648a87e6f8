"""Errors caused by user input. The CLI and the server report them without a traceback."""

import difflib
import json
import re
from collections.abc import Iterable

_MAX_DISPLAY_LENGTH = 60
# Characters that `str.isprintable` accepts, but that render as nothing: fillers and selectors.
_BLANK_CHARACTER_PATTERN = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)


class UserError(Exception):
    """Invalid user input. The message states the cause and, where possible, the fix."""


class FeatureError(UserError, ValueError):
    """Raw features that the model cannot score.

    `column` and `row` are set if a single value is invalid, so that a file reader can report its line.
    """

    def __init__(
        self, location: str, reason: str, *, column: str | None = None, row: int | None = None
    ) -> None:
        super().__init__(f"{location}: {reason}")
        self.reason = reason
        self.column = column
        self.row = row


class LimitError(FeatureError):
    """Input that exceeds a documented limit."""


def truncate_text(text: str, max_length: int = _MAX_DISPLAY_LENGTH) -> str:
    """Truncate `text` to `max_length` characters, and escape the invisible ones."""
    return escape_invisible(_truncate(text, max_length))


def _truncate(text: str, max_length: int) -> str:
    return text[:max_length] + "..." if len(text) > max_length else text


def escape_invisible(text: str) -> str:
    """Replace each character that has no glyph, except the space, with its JSON escape."""
    return "".join(
        character
        if character.isprintable() and not _BLANK_CHARACTER_PATTERN.match(character)
        else json.dumps(character)[1:-1]
        for character in text
    )


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated."""
    return truncate_text(str(error).strip().partition("\n")[0], 300)


def format_value(value: object) -> str:
    """Format `value` for an error message. The length of the result is bounded."""
    if isinstance(value, str):
        return escape_invisible(
            json.dumps(_truncate(value, _MAX_DISPLAY_LENGTH), ensure_ascii=False)
        )
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    return truncate_text(str(value))


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" clause with the closest match for `name`, or "" if none is close."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(
        truncate_text(name).casefold(), by_casefold, n=1, cutoff=0.3
    )
    return f"; did you mean {format_value(by_casefold[matches[0]])}?" if matches else ""
