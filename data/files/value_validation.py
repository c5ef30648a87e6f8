"""Rejection of values that the parser accepts, but that differ from what a client would send."""

import re
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.common.file_options import format_option_hint
from ctrserve.data.files.json_values import has_binary_values

# Any bracketed text except a single unquoted word, because "[UNK]" is a plausible item.
LIST_LITERAL_PATTERN = re.compile(r"""\[(?![^\W\d]+\]$)(['"].*['"]|[^\[\]]*)\]""", re.DOTALL)

_SYMBOLS = "$€£¥₹%()\N{MINUS SIGN}"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_DIGITS = rf"(\d+|\d{{1,3}}([,.{_SPACES}]\d{{3}})+)"
_COMMA_NUMBER_PATTERN = re.compile(r"-?\d[\d.]*(,\d+)*(\.\d+)?")
_SYMBOL_NUMBER_PATTERN = re.compile(
    rf"[-+{_SYMBOLS}{_SPACES}]*{_DIGITS}([.,]\d+)?[-{_SYMBOLS}{_SPACES}]*"
)
_UNIT_NUMBER_PATTERN = re.compile(rf"-?{_DIGITS}[.,]\d+[{_SPACES}]?[A-Za-z]{{1,3}}")
_SYMBOL_OR_UNIT_PATTERN = re.compile(rf"[{_SYMBOLS}A-Za-z]|-$")
_MAX_CATEGORICAL_AMOUNTS = 32  # a few distinct amounts, such as price tiers, are valid categories


def reject_list_literals(name: str, column: Any) -> None:
    """Raise on a string such as "['a', 'b']", whose items would keep their brackets and quotes."""
    if not isinstance(column, list):
        if pa.types.is_nested(column.type):
            return
        column = column.cast(pa.large_string())
        if not pc.starts_with(column, "[").true_count:
            return
        column = column.to_pylist()
    for row_index, value in enumerate(column):
        if isinstance(value, str) and LIST_LITERAL_PATTERN.fullmatch(value):
            reason = (
                f"{format_value(value)} is a list printed as text; join its items with the feature's"
                ' separator, as in "a,b", or use the list type of Parquet or JSON Lines'
            )
            raise FeatureError(name, reason, column=name, row=row_index)


def reject_formatted_numbers(name: str, texts: list[str], value_counts: Counter[str]) -> None:
    """Raise on a column of "3,5", "1,050" or "$3.50", which would be inferred as non-numeric."""
    comma_texts = [text for text in value_counts if "," in text]
    have_one_comma = all(text.count(",") == 1 for text in comma_texts)
    are_majority = sum(value_counts[text] for text in comma_texts) > 0.75 * value_counts.total()
    resemble_numbers = (have_one_comma and are_majority) or any(
        re.search(r",0\d", text) for text in comma_texts
    )
    if resemble_numbers and all(map(_COMMA_NUMBER_PATTERN.fullmatch, value_counts)):
        example, alternative_type = comma_texts[0], "a list"
    else:
        amounts = [
            text
            for text in value_counts
            if _SYMBOL_NUMBER_PATTERN.fullmatch(text) or _UNIT_NUMBER_PATTERN.fullmatch(text)
        ]
        example = next(filter(_SYMBOL_OR_UNIT_PATTERN.search, amounts), "")
        alternative_type = "a category"
        if not example or len(amounts) <= max(_MAX_CATEGORICAL_AMOUNTS, 0.9 * len(value_counts)):
            return
    reason = (
        f"{format_value(example)} could be a number or {alternative_type}; format numbers as -1234.5,"
        " or declare the column under [features] in a config"
    )
    if alternative_type == "a list":
        reason += f", or {format_option_hint('decimal')}"
    raise FeatureError(name, reason, column=name, row=texts.index(example))


def reject_binary_values(name: str, column: Any) -> None:
    if has_binary_values(column):
        reason = "contains binary values, such as UUIDs; save them as the strings that clients send"
        raise FeatureError(name, reason, column=name)


def has_duration_type(column: Any) -> bool:
    dtype = getattr(column, "type", pa.null())
    return bool(pa.types.is_duration(getattr(dtype, "value_type", dtype)))


def reject_durations(name: str, column: Any) -> None:
    """Raise on a duration type: it parses as a count of its unit, which differs between writers."""
    if has_duration_type(column):
        reason = "contains durations, whose unit differs between formats; convert them to seconds"
        raise FeatureError(name, reason, column=name)
