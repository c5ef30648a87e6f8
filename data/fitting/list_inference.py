"""Inference of a column's list structure: separator, length, weighted items and float vectors."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from ctrserve.common.errors import format_value
from ctrserve.data.files.json_values import format_scalar
from ctrserve.data.fitting.column_samples import FLOAT_PATTERN, INTEGER_PATTERN
from ctrserve.data.fitting.feature_config import (
    MAX_VECTOR_SIZE,
    InferredFeature,
    ListConfig,
    VectorConfig,
)

_MAX_INFERRED_LIST_LENGTH = 64
_SEPARATORS = ("::", *"|,;^ ")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f]")
# As in a Hive map, whose keys and values are separated by a control character.
_OTHER_WEIGHTED_ITEM_PATTERN = re.compile(r"[\w.-]+[\x01-\x1f=#]-?\d+\.\d+([eE][-+]\d+)?")
_MAX_SAMPLE_LISTS = 2000
_MIN_WEIGHTS_PER_ID = 8  # with fewer, integers are probably categories, as in "gender:1"


def infer_native_list(values: Sequence[Any]) -> InferredFeature:
    """Infer the feature of a column whose values are lists."""
    lists = [value for value in values if isinstance(value, list) and value][:_MAX_SAMPLE_LISTS]
    texts = [list(map(format_scalar, items)) for items in lists]
    return _infer_from_items(texts, values, ",") or InferredFeature(
        fit_max_length(ListConfig(), values), "lists"
    )


def infer_text_list(
    distinct_texts: Collection[str], values: Sequence[Any]
) -> InferredFeature | None:
    """Infer the feature of a text column, or return None if its values are not lists."""
    all_text = "".join(distinct_texts)
    control_characters = sorted(set(_CONTROL_CHARACTER_PATTERN.findall(all_text)))
    separators = [s for s in (*control_characters, *_SEPARATORS) if s in all_text]
    for separator in separators:
        lists = [[item.strip(" ") for item in text.split(separator)] for text in distinct_texts]
        if feature := _infer_from_items(lists[:_MAX_SAMPLE_LISTS], values, separator):
            return feature
        # The items of a list recur across values, unlike those of "Paris, France".
        if len(set(map(len, lists))) > 1 or separator in ("|", *control_characters):
            item_counts = Counter(item for items in lists for item in items)
            if item_counts.total() >= (4 if separator == " " else 2) * len(item_counts):
                config = fit_max_length(ListConfig(separator=separator), values)
                return InferredFeature(config, f"items separated by {format_value(separator)}")
    if not separators and ":" in all_text and "." in all_text:
        return _infer_from_items([[text] for text in distinct_texts], values, ",")
    return None


def fit_max_length(config: ListConfig, values: Sequence[Any]) -> ListConfig:
    separator = config.separator or ","
    lists = (
        value if isinstance(value, list) else format_scalar(value).split(separator)
        for value in values
    )
    max_length = max(1, *map(len, lists))
    return msgspec.structs.replace(config, max_length=min(max_length, _MAX_INFERRED_LIST_LENGTH))


def _infer_from_items(
    lists: Sequence[Sequence[str]], values: Sequence[Any], separator: str
) -> InferredFeature | None:
    """Return the feature for lists of floats or of "id:weight" items, and None for other lists."""
    items = [item for row_items in lists for item in row_items if item]
    if _are_numbers(items) and _has_fractions(items):
        # Parsing reports the few vectors that have another length.
        lengths = Counter(sum(map(bool, row_items)) for row_items in lists)
        ((size, list_count),) = lengths.most_common(1)
        if list_count >= 0.99 * len(lists) and 1 < size <= MAX_VECTOR_SIZE:
            config = VectorConfig(size=size, separator=separator)
            return InferredFeature(config, f"lists of {size} floats")
        if len(set(items)) > len(items) / 2:
            return InferredFeature(None, "lists of floats that are not vectors of one size")
    elif _are_weighted_items(items):
        list_config = fit_max_length(ListConfig(separator=separator, weighted=True), values)
        return InferredFeature(list_config, "id:weight items")
    elif len(set(items)) > len(items) / 4 and all(
        map(_OTHER_WEIGHTED_ITEM_PATTERN.fullmatch, items)
    ):
        return InferredFeature(None, "weighted items that are not id:weight")
    return None


def _are_weighted_items(items: Sequence[str]) -> bool:
    if not items or not all(item.count(":") == 1 for item in items):
        return False
    ids, weights = zip(*(item.split(":") for item in items), strict=True)
    if not (all(ids) and _are_numbers(weights)):
        return False
    return _has_fractions(weights) or len(set(items)) > _MIN_WEIGHTS_PER_ID * len(set(ids))


def _are_numbers(texts: Sequence[str]) -> bool:
    return all(FLOAT_PATTERN.fullmatch(text) or INTEGER_PATTERN.fullmatch(text) for text in texts)


def _has_fractions(number_texts: Sequence[str]) -> bool:
    return not all(float(text).is_integer() for text in number_texts)
