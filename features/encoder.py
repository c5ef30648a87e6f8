"""Conversion of parsed values to a model's input tensors, according to the fitted features."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.crosses import CrossEncoder
from ctrserve.features.kernels.intrinsics import float_from_bits, jit_inline, jit_kernel
from ctrserve.features.layout import PADDING_ID, Layout, Tensors
from ctrserve.features.parsed_values import MISSING, PADDING, ParsedValues
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import (
    NO_ROW,
    RESERVED_ROWS,
    Buckets,
    Categorical,
    CategoryList,
    Feature,
    Numeric,
    Schema,
)
from ctrserve.features.vocabulary import NOT_FOUND, Vocabulary, find_row, prefetch_row

UNKNOWN_COUNTS, MISSING_COUNTS = 0, 1

_LOOKUP, _HASH, _BUCKETIZE, _SCALE, _OFFSET = range(5)
_INTEGER_FIELDS = (
    "operation input_offset width output_offset first_id size unknown_row missing_row padding_row"
    " bucket_offset bucket_count log"
)
_TRANSFORM_DTYPE = np.dtype(
    [(name, "i8") for name in _INTEGER_FIELDS.split()]
    + [(name, "f8") for name in ("fill", "shift", "scale", "clip_min", "clip_max")]
)
_BLOCK_ROWS = 64  # rows are encoded in blocks, so that their parsed values stay in the CPU cache


class Encoder:
    """Converts raw values to tensors: `parser` validates them, then `resolve_values` looks them up.

    Only parsing can fail, so a server parses each request separately and resolves whole batches.
    """

    def __init__(self, schema: Schema, vocabulary: Vocabulary, ignore: Iterable[str] = ()) -> None:
        self.schema = schema
        self.vocabulary = vocabulary
        self.layout = Layout(schema)
        self.parser = Parser(schema.get_columns(), [*schema.ignored, *ignore])
        self._transforms = np.zeros(len(schema.features), _TRANSFORM_DTYPE)
        boundaries: list[float] = []
        bucket_rows: list[int] = []
        for transform, feature in zip(self._transforms, schema.features, strict=True):
            for name, value in self._get_transform_fields(feature).items():
                transform[name] = value
            if isinstance(feature, Buckets):
                transform["bucket_offset"] = len(bucket_rows)
                transform["bucket_count"] = len(feature.rows)
                boundaries += [*feature.boundaries, math.inf]
                bucket_rows += feature.rows
        self._crosses = [
            CrossEncoder(feature, self.parser.slots, self.layout)
            for feature in schema.features
            if isinstance(feature, Categorical) and feature.cross
        ]
        self._boundaries = np.array(boundaries, np.float64)
        self._bucket_rows = np.array(bucket_rows, np.int64)

    def encode_features(self, data: Any, context: Mapping[str, Any] | None = None) -> Tensors:
        return self.resolve_values(self.parser.parse_features(data, context))

    def make_counters(self) -> NDArray[np.float64]:
        """Return zeroed counters, indexed by `[UNKNOWN_COUNTS or MISSING_COUNTS, feature_index]`."""
        return np.zeros((2, len(self._transforms)))

    def resolve_values(
        self, parsed_values: ParsedValues, counters: NDArray[np.float64] | None = None
    ) -> Tensors:
        """Look up categories and scale numbers. Count unknown and missing values in `counters`."""
        if parsed_values.shape[1] != self.parser.width:
            raise ValueError(
                f"parsed_values must have {self.parser.width} columns, got {parsed_values.shape[1]}"
            )
        ids = np.empty((len(parsed_values), self.layout.id_width), np.int64)
        numbers = np.empty((len(parsed_values), self.layout.number_width), np.float32)
        _apply_transforms(
            parsed_values,
            self._transforms,
            self.vocabulary.entries,
            self._boundaries,
            self._bucket_rows,
            ids,
            numbers,
            self.make_counters() if counters is None else counters,
        )
        for cross in self._crosses:
            cross.fill_ids(parsed_values, ids)
        return Tensors(ids, numbers)

    def _get_transform_fields(self, feature: Feature) -> dict[str, float]:
        slot = self.parser.slots[feature.column]
        fields: dict[str, float] = {"input_offset": slot.start, "width": slot.stop - slot.start}
        if isinstance(feature, Numeric):
            clip_min, clip_max = feature.clip or (-math.inf, math.inf)
            return fields | {
                "operation": _SCALE,
                "input_offset": slot.start + (feature.element.index if feature.element else 0),
                "output_offset": self.layout.number_slots[feature.name],
                "fill": feature.fill,
                "log": feature.log,
                "shift": feature.shift,
                "scale": feature.scale,
                "clip_min": clip_min,
                "clip_max": clip_max,
            }
        operation = (
            _BUCKETIZE if isinstance(feature, Buckets) else _HASH if feature.hashed else _LOOKUP
        )
        if not isinstance(feature, Buckets) and feature.hash:
            operation = _OFFSET
            fields["bucket_offset"] = feature.hash.first_row
            fields["bucket_count"] = feature.hash.bucket_count
        if isinstance(feature, Categorical):
            fields["width"] = 0 if feature.cross else 1
        return fields | {
            "operation": operation,
            "output_offset": self.layout.id_slots[feature.name].start,
            "first_id": self.layout.table_rows[feature.name].start,
            "size": feature.size,
            "unknown_row": feature.unknown_row,
            "missing_row": feature.missing_row,
            "padding_row": feature.padding_row if isinstance(feature, CategoryList) else NO_ROW,
        }


@jit_inline
def _scale_number(transform: Any, parsed_value: int) -> float:
    value = transform.fill if PADDING <= parsed_value <= MISSING else float_from_bits(parsed_value)
    if transform.log:
        value = math.copysign(math.log1p(abs(value)), value)
    scaled: float = (value - transform.shift) / transform.scale
    clipped: float = min(max(scaled, transform.clip_min), transform.clip_max)
    return clipped


@jit_inline
def _find_bucket(transform: Any, boundaries: Any, value: float) -> int:
    """Binary search for `value`, branchless because the CPU would mispredict the comparisons."""
    bucket_index: int = transform.bucket_offset
    remaining = transform.bucket_count
    while remaining > 1:
        half = remaining >> 1
        bucket_index += half * (boundaries[bucket_index + half - 1] <= value)
        remaining -= half
    return bucket_index


@jit_inline
def _get_table_row(
    transform: Any,
    feature_index: int,
    entries: Any,
    boundaries: Any,
    bucket_rows: Any,
    parsed_value: int,
) -> Any:
    if PADDING <= parsed_value <= MISSING:
        return transform.missing_row if parsed_value == MISSING else transform.padding_row
    if transform.operation == _LOOKUP:
        return find_row(entries, feature_index, parsed_value)
    if transform.operation == _HASH:
        return RESERVED_ROWS + parsed_value % (transform.size - RESERVED_ROWS)
    if transform.operation == _OFFSET:
        has_bucket = 0 <= parsed_value < transform.bucket_count
        return transform.bucket_offset + parsed_value if has_bucket else NOT_FOUND
    return bucket_rows[_find_bucket(transform, boundaries, float_from_bits(parsed_value))]


@jit_kernel
def _apply_transforms(
    parsed_values: Any,
    transforms: Any,
    entries: Any,
    boundaries: Any,
    bucket_rows: Any,
    ids: Any,
    numbers: Any,
    counters: Any,
) -> None:
    for start in range(0, len(parsed_values), _BLOCK_ROWS):
        end = min(start + _BLOCK_ROWS, len(parsed_values))
        # Lookups are bound by memory latency. Prefetching a whole block overlaps the cache misses.
        for feature_index in range(len(transforms)):
            transform = transforms[feature_index]
            lookup_width = transform.width * (transform.operation == _LOOKUP)
            for offset in range(transform.input_offset, transform.input_offset + lookup_width):
                for i in range(start, end):
                    prefetch_row(entries, feature_index, parsed_values[i, offset])
        for feature_index in range(len(transforms)):
            transform = transforms[feature_index]
            inputs = parsed_values[start:end, transform.input_offset]
            missing_count = unknown_count = 0
            for i in range(len(inputs)):
                missing_count += inputs[i] == MISSING
            if transform.operation == _SCALE:
                output_numbers = numbers[start:end, transform.output_offset]
                for i in range(len(inputs)):
                    output_numbers[i] = _scale_number(transform, inputs[i])
            else:
                for item_index in range(transform.width):
                    inputs = parsed_values[start:end, transform.input_offset + item_index]
                    output_ids = ids[start:end, transform.output_offset + item_index]
                    for i in range(len(inputs)):
                        row = _get_table_row(
                            transform, feature_index, entries, boundaries, bucket_rows, inputs[i]
                        )
                        unknown_count += row == NOT_FOUND
                        row = transform.unknown_row if row == NOT_FOUND else row
                        output_ids[i] = PADDING_ID if row == NO_ROW else transform.first_id + row
            counters[UNKNOWN_COUNTS, feature_index] += unknown_count
            counters[MISSING_COUNTS, feature_index] += missing_count
