"""Inference of each feature's `parse_as` and `date_order`, from its column's type and values.

The first chunk decides most columns. A column of numbers as text or of ambiguous dates is read
further, because a sorted log may reach version 1.10, the id 007 or the 13th of a month late.
"""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from ctrserve.data.files.json_values import to_text_items
from ctrserve.data.files.table import Table
from ctrserve.data.fitting.feature_config import (
    FeatureConfig,
    ListConfig,
    NumericConfig,
    VectorConfig,
)
from ctrserve.features.schema import DateOrder, ParseAs

_MAX_DISTINCT_NUMBERS = 100_000
_MAX_UNPADDED_CHUNKS = 16  # the search for a first leading zero stops after these
_NUMERIC_SAMPLE_ROWS = 256
_DAY_MS = 86_400_000
_VERSION_NAME_PATTERN = re.compile(r"version|(^|[^a-z])(ver|release|build|sdk|os)($|[^a-z])")
_VERSION_PATTERN = re.compile(r"-?\d+\.\d*[1-9]0+")

# RE2 patterns, each for a whole value.
_INTEGER = r"-?\d+(\.0)?"
_FRACTION = r"-?((0|[1-9]\d*)?\.\d+|\d(\.\d+)?[eE][-+]\d+|\d\.\d+[eE]\d+)"
_EPOCH_MS = r"[1-3]\d{12}(\.0)?"  # from 2001 to 2096
_WHOLE_SECOND_EPOCH_MS = r"[1-3]\d{9}000(\.0)?"
_MONTH, _DAY, _LATE_DAY = r"(0?[1-9]|1[0-2])", r"(0?[1-9]|[12]\d|3[01])", r"(1[3-9]|2\d|3[01])"
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d"
_SECONDS = r":[0-6]\d(\.\d+)?"
_DATE = (
    rf"(\d{{4}}[-/]{_MONTH}[-/]{_DAY}|{_DAY}\.{_MONTH}\.\d{{4}}"
    rf"|({_MONTH}-{_DAY}|{_DAY}-{_MONTH})-\d{{4}}|({_MONTH}/{_DAY}|{_DAY}/{_MONTH})/(\d\d|\d{{4}}))"
)
_TIME = (
    rf"{_DATE}((T|,? ){_CLOCK}({_SECONDS})? ?([AaPp][Mm]|Z|UTC|[-+]\d\d(:?\d\d)?)?)?"
    rf"|{_CLOCK}{_SECONDS}"
)
_TIME_PLACEHOLDER = r"-?\d{1,3}|0000-00-00.*"
_ORDER_PATTERNS: dict[DateOrder, str] = {
    "month-first": rf"{_MONTH}[-/]{_LATE_DAY}[-/].*",
    "day-first": rf"{_LATE_DAY}[-/]{_MONTH}[-/].*",
}
_AMBIGUOUS_DATE = rf"{_MONTH}[-/]{_MONTH}[-/].*"


def infer_value_formats(
    table: Table, configs: Mapping[str, FeatureConfig]
) -> dict[str, FeatureConfig]:
    """Return `configs` with `parse_as` set, and `date_order` where the values determine it."""
    detectors = {
        name: _FormatDetector(name, config, has_types=not table.has_text_cells)
        for name, config in configs.items()
    }
    number_names = table.detect_number_columns(
        [name for name, config in configs.items() if not isinstance(config, ListConfig)]
    )
    for start, stop in ((0, 1), (1, None)):  # the second pass reads only the undecided columns
        names = [name for name, detector in detectors.items() if not detector.is_decided]
        for chunk in islice(table.read_chunks(names, number_names), start, stop) if names else ():
            for name in names:
                if not detectors[name].is_decided:
                    detectors[name].inspect_values(chunk[name])
            if all(detectors[name].is_decided for name in names):
                break
    return {name: detector.build_config() for name, detector in detectors.items()}


class _FormatDetector:
    """Collects the evidence of one column, chunk by chunk, until `is_decided`."""

    def __init__(self, name: str, config: FeatureConfig, *, has_types: bool) -> None:
        self._config, self._has_types = config, has_types
        self._parse_as, self._date_order = config.parse_as, config.date_order
        if isinstance(config, VectorConfig):
            self._parse_as = "number"
        self.is_decided = self._parse_as not in (None, "time")
        snake_case_name = re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()
        self._has_version_name = bool(_VERSION_NAME_PATTERN.search(snake_case_name))
        self._fractions: set[str] = set()
        self._integers = pa.array([], pa.large_string())
        self._chunk_count = 0
        self._has_float_type = self._has_other_text = self._has_digits = False
        self._has_leading_zeros = False

    def inspect_values(self, column: Any) -> None:
        texts, has_float_type = self._extract_texts(column)
        if not len(texts):
            return
        self._has_float_type |= has_float_type
        texts = texts.filter(pc.match_substring_regex(texts, r"\d"))
        if self._parse_as is None and not self._fractions and self._is_time_column(texts):
            self._parse_as = "time"
        if self._parse_as == "time":
            self._inspect_dates(texts)
        elif isinstance(self._config, NumericConfig):
            self._parse_as, self.is_decided = "number", True
        else:
            self._inspect_numbers(texts)

    def build_config(self) -> FeatureConfig:
        parse_as = self._parse_as or self._classify_numbers()
        return replace(self._config, parse_as=parse_as, date_order=self._date_order)

    def _extract_texts(self, column: Any) -> tuple[pa.Array, bool]:
        """Return the distinct values or list items as the parser trims them, without missing ones."""
        config = self._config
        if isinstance(config, NumericConfig):
            column = column if isinstance(column, list) else column.drop_null()
            if len(texts := _trim_texts(to_text_items(column[:_NUMERIC_SAMPLE_ROWS])[0])):
                return texts, True
        texts, has_float_type = to_text_items(column)
        if isinstance(config, ListConfig):
            texts = pc.split_pattern(texts, config.separator or ",").flatten().unique()
            if config.weighted:
                texts = pc.replace_substring_regex(texts, r":[^:]*$", "")
        return _trim_texts(texts), has_float_type

    def _is_time_column(self, texts: pa.Array) -> bool:
        # pandas writes times to JSON as epoch milliseconds. Long ids rarely all end in 000.
        is_numeric = isinstance(self._config, NumericConfig)
        pattern = f"{_TIME}|{_EPOCH_MS if is_numeric else _WHOLE_SECOND_EPOCH_MS}"
        texts = texts.filter(pc.invert(_match_texts(texts, _TIME_PLACEHOLDER)))
        if not len(texts) or _match_texts(texts, pattern).false_count == 0:
            return len(texts) > 0
        return _match_texts(texts, rf"{_INTEGER}|{_FRACTION}").false_count == 0 and all(
            float(text.as_py()) % _DAY_MS == 0 for text in texts
        )

    def _inspect_dates(self, texts: pa.Array) -> None:
        """Take the date order from the first evidence. The parser reports a date that contradicts it."""
        for date_order, pattern in _ORDER_PATTERNS.items():
            if not self._date_order and _match_texts(texts, pattern).true_count:
                self._date_order = date_order
        is_ambiguous = _match_texts(texts, _AMBIGUOUS_DATE).true_count > 0
        self.is_decided = self._date_order is not None or not is_ambiguous

    def _inspect_numbers(self, texts: pa.Array) -> None:
        is_fraction = _match_texts(texts, _FRACTION)
        is_number = pc.or_(is_fraction, _match_texts(texts, _INTEGER))
        self._fractions.update(texts.filter(is_fraction).to_pylist())
        self._has_digits |= len(texts) > 0
        self._has_other_text |= is_number.false_count > 0
        integers = texts.filter(pc.ascii_is_decimal(texts))
        self._integers = pa.concat_arrays([self._integers, integers]).unique()
        self._has_leading_zeros |= _match_texts(integers, r"0\d+").true_count > 0
        self._chunk_count += 1
        is_searching = len(integers) > 0 and self._chunk_count < _MAX_UNPADDED_CHUNKS
        self.is_decided = (
            not (self._fractions or self._has_leading_zeros or is_searching)
            or max(len(self._fractions), len(self._integers)) >= _MAX_DISTINCT_NUMBERS
        )

    def _classify_numbers(self) -> ParseAs:
        if isinstance(self._config, NumericConfig):
            return "number"
        if self._has_leading_zeros and not self._fractions:
            unpadded_integers = pc.ascii_ltrim(self._integers, "0").unique()
            if len(unpadded_integers) == len(self._integers):  # unlike "007" and "7"
                return "padded-integer"
        is_scalar = not isinstance(self._config, ListConfig)
        may_be_versions = self._has_other_text or (
            self._has_version_name and not self._has_float_type
        )
        if self._has_digits and not (self._fractions or may_be_versions) and is_scalar:
            return "number"  # integers, which a text file may write with thousands separators
        if any(map(_VERSION_PATTERN.fullmatch, self._fractions)):
            # A decimal type, or a spreadsheet's number format, gives every value the same scale.
            scales = {len(text.partition(".")[2]) for text in self._fractions}
            if may_be_versions or (len(scales) > 1 and not self._has_float_type):
                return "version"
        elif self._has_types and not self._has_float_type:
            may_be_versions = True  # the file could have stored numbers, but stores strings
        numbers = np.array(list(map(float, self._fractions)))
        numbers = numbers[(numbers != np.floor(numbers)) & np.isfinite(numbers)]
        if may_be_versions or not len(numbers):
            return "text"
        return "float64" if _collide_in_float32(numbers) else "number"


def _match_texts(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _trim_texts(texts: pa.Array) -> pa.Array:
    if pc.string_is_ascii(texts).false_count:
        texts = pc.replace_substring_regex(texts, r"\p{Zs}", " ")
    texts = pc.utf8_trim(texts, " ")
    return texts.filter(pc.invert(pc.is_in(texts, pa.array(["", "nan", "NaN", "NaT"]))))


def _collide_in_float32(numbers: Any) -> bool:
    """Return True if float32 merges two of `numbers`, other than a number and its float32 copy."""
    narrowed = numbers.astype(np.float32)
    is_exact = narrowed == numbers
    inexact_numbers = np.unique(numbers[~is_exact])
    has_duplicates = len(np.unique(inexact_numbers.astype(np.float32))) < len(inexact_numbers)
    return has_duplicates or bool((narrowed == np.floor(narrowed)).any())
