"""Numbers with a decimal comma or thousands separators, rewritten as plain literals."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.common.file_options import DecimalMark, format_option_hint
from ctrserve.data.files.string_buffers import get_column_bytes

_OTHER_MARKS: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUP_SEPARATORS = f"{_SPACES}'\N{RIGHT SINGLE QUOTATION MARK}"
# The last byte of each character that a plain literal lacks.
_NON_PLAIN_BYTES = [character.encode()[-1] for character in f",{_GROUP_SEPARATORS}"]
_NUMBER_PATTERNS = {
    mark: rf"^[{_SPACES}]*[-+]?((\d+|[1-9]\d?\d?([{other_mark}{_GROUP_SEPARATORS}]\d\d\d)+)"
    rf"([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?[{_SPACES}]*$"
    for mark, other_mark in _OTHER_MARKS.items()
}


class NumberNormalizer:
    """Normalizes the number columns of one file, chunk by chunk.

    A column's decimal mark is the one that its own values imply, as "7,68" and "1.234,5" imply a
    comma. For "1,050" it is the mark of the other columns, or else the `decimal` key.
    """

    def __init__(self, separator: str, decimal: DecimalMark | None) -> None:
        self._separator, self._decimal = separator, decimal
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        self._is_comma_plausible = separator == ";" or (decimal == "," and separator != ",")
        self._marks: dict[str, DecimalMark] = {}

    def normalize_columns(self, columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """Return the columns that change. Raise `FeatureError` if a number is ambiguous."""
        contents = {name: get_column_bytes(column) for name, column in columns.items()}
        if not (
            self._is_comma_plausible or self._marks or any(b"," in c for c in contents.values())
        ):
            return {}
        matches = {
            name: _match_numbers(columns[name])
            for name, content in contents.items()
            if any(byte in content for byte in _NON_PLAIN_BYTES)
            or (b"." in content and self._marks.get(name) != ".")
        }
        for name, masks in matches.items():
            self._record_mark(name, columns[name], masks)
        file_marks = set(self._marks.values())
        default_mark = file_marks.pop() if len(file_marks) == 1 else self._decimal
        normalized_columns = {}
        for name, masks in matches.items():
            column, mark = columns[name], self._marks.get(name, default_mark)
            is_ambiguous = pc.and_(
                pc.and_(*masks.values()), pc.match_substring_regex(column, "[.,]")
            )
            if is_ambiguous.true_count and mark is None:
                reason = "has either a decimal mark or a thousands separator"
                raise _make_error(
                    name, column, is_ambiguous, f"{reason}; {format_option_hint('decimal')}"
                )
            mark = mark or "."
            if is_ambiguous.true_count:
                self._marks[name] = mark
            normalized_columns[name] = pc.if_else(
                masks[mark], _rewrite_numbers(column, mark), column
            )
        return normalized_columns

    def _record_mark(
        self, name: str, column: pa.Array, masks: Mapping[DecimalMark, pa.BooleanArray]
    ) -> None:
        implying_rows = {
            mark: pc.and_not(masks[mark], masks[other_mark])
            for mark, other_mark in _OTHER_MARKS.items()
        }
        for mark in sorted(implying_rows, key=lambda mark: -implying_rows[mark].true_count):
            if implying_rows[mark].true_count and self._marks.setdefault(name, mark) != mark:
                reason = (
                    f'is not a number with the decimal mark "{self._marks[name]}", which the'
                    " column's other values have"
                )
                raise _make_error(name, column, implying_rows[mark], reason)


def detect_number_columns(columns: Mapping[str, pa.Array], decimal: DecimalMark | None) -> set[str]:
    """Return the columns that hold only numbers, with the decimal mark that the file uses."""
    marks_by_name = {}
    for name, column in columns.items():
        value_count = pc.match_substring_regex(column, f"[^{_SPACES}]").true_count
        masks = _match_numbers(column)
        marks_by_name[name] = {mark for mark in masks if masks[mark].true_count == value_count}
    file_mark = decimal or ("." if {"."} in marks_by_name.values() else ",")
    return {name for name, marks in marks_by_name.items() if file_mark in marks}


def parse_numbers(column: pa.Array, mark: DecimalMark) -> pa.DoubleArray:
    """Parse the strings that are numbers with the decimal `mark`. The others become null."""
    is_number = pc.match_substring_regex(column, _NUMBER_PATTERNS[mark])
    return pc.if_else(is_number, _rewrite_numbers(column, mark), None).cast(pa.float64())


def _match_numbers(column: pa.Array) -> dict[DecimalMark, pa.BooleanArray]:
    return {
        mark: pc.match_substring_regex(column, pattern).fill_null(False)
        for mark, pattern in _NUMBER_PATTERNS.items()
    }


def _rewrite_numbers(column: pa.Array, mark: DecimalMark) -> pa.Array:
    ungrouped = pc.replace_substring_regex(column, f"[{_OTHER_MARKS[mark]}{_GROUP_SEPARATORS}]", "")
    return pc.replace_substring(ungrouped, mark, ".")


def _make_error(name: str, column: pa.Array, mask: pa.BooleanArray, reason: str) -> FeatureError:
    row_index = pc.index(mask, True).as_py()
    value = format_value(column[row_index].as_py())
    return FeatureError(name, f"{value} {reason}", column=name, row=row_index)
