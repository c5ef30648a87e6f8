"""Inference of which columns are features, and of their types, from a sample of rows.

Values are inspected as strings, so that a log yields the same features in every file format.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.data.files.labels import LabelParser
from ctrserve.data.files.source import make_natural_sort_key
from ctrserve.data.files.spreadsheet_ids import reject_rounded_ids
from ctrserve.data.files.table import Table, normalize_name
from ctrserve.data.files.value_validation import (
    LIST_LITERAL_PATTERN,
    has_duration_type,
    reject_formatted_numbers,
    reject_list_literals,
)
from ctrserve.data.fitting.column_samples import (
    FLOAT_PATTERN,
    INTEGER_PATTERN,
    MISSING_TEXTS,
    format_trimmed_scalar,
    sample_columns,
)
from ctrserve.data.fitting.feature_config import (
    CategoricalConfig,
    FeatureConfig,
    InferredFeature,
    ListConfig,
    NumericConfig,
)
from ctrserve.data.fitting.integer_heuristics import classify_integer_column, is_epoch_time_column
from ctrserve.data.fitting.list_inference import fit_max_length, infer_native_list, infer_text_list

_MIN_UNIQUE_COLUMN_ROWS = 1000
_MAX_CATEGORICAL_TIMES_OF_DAY = 32  # timestamps truncated to the day or hour stay categorical

_UNNAMED_INDEX_PATTERN = re.compile(r"|unnamed:_\d+(\.\d+)?|__index_level_\d+__")
_RESET_INDEX_PATTERN = re.compile(r"index|level_0")
_ID_NAME_PATTERN = re.compile(
    r"(^|[^a-z])(id|uid|code|type|zip)$|(user|item|movie|video|product)id$"
)
_TIMESTAMP_PATTERN = re.compile(r"[\d/.-]{6,10}[T ](\d\d?:\d\d[\d:.]*)[\w +:-]*")
_DURATION_PATTERN = re.compile(r"-?\d+ days \+?\d\d:\d\d:[\d.]+|NaT")  # as pandas writes it
_DURATION_FEATURE = InferredFeature(None, "durations; convert them to seconds to use them")


def infer_features(
    table: Table, label: str, excluded_names: Collection[str] = ()
) -> dict[str, InferredFeature]:
    """Infer the type of each column except `label`. The result is independent of column order."""
    index_names = [
        name for name in table.names if _UNNAMED_INDEX_PATTERN.fullmatch(normalize_name(name))
    ]
    names = sorted(
        (name for name in table.names if name not in (label, *index_names, *excluded_names)),
        key=lambda name: make_natural_sort_key(normalize_name(name)),
    )
    number_names = table.detect_number_columns([name for name in names if not _has_id_name(name)])
    samples = sample_columns(table, names, label, number_names)
    first_chunk = next(table.read_chunks([*names, label]))
    rounded_id_fix = ", or if it is a number, declare the column under [features] in a config"
    features, labels_by_range = {}, {}
    for name, (row_offset, values, raw_labels) in samples.items():
        if has_duration_type(first_chunk[name]):
            features[name] = _DURATION_FEATURE
            continue
        is_float32 = getattr(first_chunk[name], "type", None) == pa.float32()
        row_range = row_offset, len(values)
        try:
            if row_range not in labels_by_range:
                labels_by_range[row_range] = LabelParser(label).parse_column(raw_labels)
            if row_offset == 0:
                reject_rounded_ids(name, first_chunk[name], rounded_id_fix)
            features[name] = _infer_feature(name, values, labels_by_range[row_range], is_float32)
        except FeatureError as error:
            raise table.locate_error(error, row_offset) from None
    features |= dict.fromkeys(sorted(index_names), InferredFeature(None, "an unnamed index"))
    return features | dict.fromkeys(excluded_names, InferredFeature(None, "in exclude_columns"))


def infer_list_lengths(
    table: Table, configs: Mapping[str, FeatureConfig], label: str
) -> dict[str, FeatureConfig]:
    """Return `configs` with each unset `max_length` inferred from a sample of its column."""
    list_configs = {
        name: config
        for name, config in configs.items()
        if isinstance(config, ListConfig) and not config.max_length
    }
    samples = sample_columns(table, list(list_configs), label) if list_configs else {}
    return dict(configs) | {
        name: fit_max_length(list_configs[name], sample.values) for name, sample in samples.items()
    }


def _convert_to_snake_case(name: str) -> str:
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def _has_id_name(name: str) -> bool:
    return bool(_ID_NAME_PATTERN.search(_convert_to_snake_case(name)))


def _infer_feature(
    name: str, values: list[Any], labels: NDArray[np.bool_], is_float32: bool
) -> InferredFeature:
    value_types = set(map(type, values))
    item_types = set()
    if list in value_types:
        item_types = {type(item) for value in values if type(value) is list for item in value}
    if dict in value_types or item_types & {dict, list, tuple}:  # a tuple is a Parquet map entry
        return InferredFeature(None, "nested objects")
    if bytes in value_types | item_types:
        return InferredFeature(None, "binary values; save them as strings to use them")
    if item_types:
        return infer_native_list(values)
    texts = ["" if value == [] else format_trimmed_scalar(value) for value in values]
    counts = Counter(text for text in texts if text not in MISSING_TEXTS)
    if not counts:
        return InferredFeature(None, "all values are missing")
    if all(map(LIST_LITERAL_PATTERN.fullmatch, counts)):
        reject_list_literals(name, texts)
    snake_case_name, has_id_name = _convert_to_snake_case(name), _has_id_name(name)
    integers = {
        text: int(match[1])
        for text in counts
        if len(text) < 40 and (match := INTEGER_PATTERN.fullmatch(text))
    }
    non_integers = [text for text in counts if text not in integers]
    float_count = sum(1 for text in non_integers if FLOAT_PATTERN.fullmatch(text))

    if len(integers) == len(texts) > 2 and _is_row_index(name, list(integers.values())):
        return InferredFeature(None, "a row index")
    if not has_id_name:
        if len(integers) + float_count == len(counts) and is_epoch_time_column(
            snake_case_name, np.array(list(map(float, counts))), counts.total()
        ):
            return InferredFeature(None, "epoch times, which later rows will not repeat")
        if is_float32 and max(map(abs, integers.values()), default=0) >= 2**24:
            return InferredFeature(NumericConfig(), "too large for exact float32 ids")
        # A few words among integers are data errors, which parsing the column as numeric reports.
        is_integer_column = len(non_integers) < min(len(integers), 4) and not re.search(
            r"\d", "".join(non_integers)
        )
        if is_integer_column and max(map(abs, integers.values())) < 2**53:
            integer_mask = [text in integers for text in texts]
            numbers = np.array([integers[text] for text in texts if text in integers])
            is_numeric, reason = classify_integer_column(
                snake_case_name, numbers, labels[integer_mask]
            )
            return InferredFeature(NumericConfig() if is_numeric else CategoricalConfig(), reason)
        if float_count and len(integers) + float_count >= 0.9 * len(counts):
            return InferredFeature(NumericConfig(), "floating-point numbers")
        reject_formatted_numbers(name, texts, counts)
    if all(map(_DURATION_PATTERN.fullmatch, counts)):
        return _DURATION_FEATURE
    if _is_timestamp_column(counts):
        return InferredFeature(None, "timestamps, which later rows will not repeat")
    if list_feature := infer_text_list(counts, values):
        return list_feature
    if len(counts) == len(texts) >= _MIN_UNIQUE_COLUMN_ROWS:
        return InferredFeature(None, "all values are unique")
    if has_id_name:
        return InferredFeature(CategoricalConfig(), "the name suggests an id")
    example = next((text for text in non_integers if not FLOAT_PATTERN.fullmatch(text)), None)
    reason = f"strings such as {format_value(example)}" if example else "long ids"
    return InferredFeature(CategoricalConfig(), reason)


def _is_row_index(name: str, unique_values: list[int]) -> bool:
    """Return True for consecutive integers from 0 or 1, or for a column of pandas' `reset_index`.

    The latter is matched by name, because its values are not consecutive after a filter or a sort.
    """
    if _RESET_INDEX_PATTERN.fullmatch(normalize_name(name)):
        return True
    start = unique_values[0]
    return start in (0, 1) and unique_values == list(range(start, start + len(unique_values)))


def _is_timestamp_column(distinct_texts: Collection[str]) -> bool:
    times_of_day = [
        match[1] for match in map(_TIMESTAMP_PATTERN.fullmatch, distinct_texts) if match
    ]
    return (
        len(times_of_day) > 0.9 * len(distinct_texts)
        and len(set(times_of_day)) > _MAX_CATEGORICAL_TIMES_OF_DAY
    )
