"""Fitting of an encoder to a log: vocabularies, bucket boundaries and scaling parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.data.fitting.feature_config import (
    CategoricalConfig,
    FeatureConfig,
    ListConfig,
    NumericConfig,
    VectorConfig,
)
from ctrserve.data.fitting.numeric_transforms import fit_bucket_boundaries, fit_scaling
from ctrserve.data.fitting.spill import Split
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import MISSING
from ctrserve.features.schema import (
    RESERVED_ROWS,
    Buckets,
    Categorical,
    CategoryList,
    Feature,
    Numeric,
    Schema,
    VectorElement,
)
from ctrserve.features.vocabulary import Vocabulary

_UNKNOWN_ROW, _MISSING_ROW = 0, 1
_MAX_NUMERIC_SAMPLE_ROWS = 200_000
_MAX_NUMERIC_SAMPLE_VALUES = 2**25

Int64Array = NDArray[np.int64]


class FittedEncoder(NamedTuple):
    encoder: Encoder
    id_counts: NDArray[np.float32]  # occurrences of each joint table row; 0 for the unknown rows


class KeyCounter:
    """Counts keys in sorted runs. Merging runs of similar length keeps the time O(n log n)."""

    def __init__(self) -> None:
        self._runs: list[tuple[Int64Array, Int64Array]] = []

    def add_keys(self, keys: Int64Array) -> None:
        self._runs.append(np.unique(keys, return_counts=True))
        while len(self._runs) > 1 and len(self._runs[-2][0]) <= 2 * len(self._runs[-1][0]):
            self._merge_last_runs()

    def compute_counts(self) -> tuple[Int64Array, Int64Array]:
        """Return the distinct keys in ascending order, and their counts."""
        while len(self._runs) > 1:
            self._merge_last_runs()
        return self._runs[0]

    def _merge_last_runs(self) -> None:
        keys, counts = map(np.concatenate, zip(self._runs.pop(), self._runs.pop(), strict=True))
        order = keys.argsort(kind="stable")
        keys, counts = keys[order], counts[order]
        group_offsets = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        self._runs.append((keys[group_offsets], np.add.reduceat(counts, group_offsets)))


def fit_encoder(
    split: Split, configs: Mapping[str, FeatureConfig], min_count: int, **schema_fields: Any
) -> FittedEncoder:
    """Fit the features in `configs` to `split`. `schema_fields` are passed on to `Schema`."""
    slots = split.log.parser.slots
    counters = {
        name: KeyCounter()
        for name, config in configs.items()
        if not isinstance(config, NumericConfig | VectorConfig)
    }
    missing_counts = np.zeros(split.log.parser.width, np.int64)
    for parsed_values, _ in split.read_chunks():
        missing_counts += (parsed_values == MISSING).sum(0)
        for name, counter in counters.items():
            keys = parsed_values[:, slots[name]].ravel()
            bucket_count = getattr(configs[name], "hash_buckets", None)
            counter.add_keys(keys[keys >= 0] % bucket_count if bucket_count else keys[keys >= 0])
    sample_split = split.sample_rows(
        min(_MAX_NUMERIC_SAMPLE_ROWS, _MAX_NUMERIC_SAMPLE_VALUES // split.log.parser.width)
    )
    sample = np.concatenate([parsed_values for parsed_values, _ in sample_split.read_chunks()])

    features: list[Feature] = []
    vocabularies, rows_and_counts = {}, {}
    for name, config in configs.items():
        slot = slots[name].start
        common_fields = _build_common_fields(name, config, bool(split.log.has_missing[slot]))
        # Id dropout trains the unknown row, so it replaces a missing row that has too little data.
        missing_row = _MISSING_ROW if missing_counts[slot] >= min_count else _UNKNOWN_ROW
        if isinstance(config, NumericConfig):
            values = sample[:, slot][sample[:, slot] != MISSING].view(np.float64)
            features.append(_fit_numeric_feature(config, values, missing_row, common_fields))
            continue
        if isinstance(config, VectorConfig):
            vectors = sample[sample[:, slot] != MISSING, slots[name]].view(np.float64)
            features += _fit_vector_elements(config, vectors, common_fields)
            continue
        keys, counts = counters.pop(name).compute_counts()
        if config.hash_buckets:
            size = RESERVED_ROWS + config.hash_buckets
            rows_and_counts[name] = RESERVED_ROWS + keys, counts
        else:
            key_indices = (-counts).argsort(kind="stable")[: np.count_nonzero(counts >= min_count)]
            size = RESERVED_ROWS + len(key_indices)
            rows = np.arange(RESERVED_ROWS, size)
            vocabularies[name] = keys[key_indices], rows
            rows_and_counts[name] = rows, counts[key_indices]
        common_fields |= {"size": size, "hashed": bool(config.hash_buckets)}
        features.append(_build_categorical_feature(config, missing_row, common_fields))

    schema = Schema(features=tuple(features), trimmed=True, **schema_fields)
    encoder = Encoder(schema, Vocabulary.build(schema, vocabularies))
    id_counts = np.zeros(encoder.layout.table_size, np.float32)
    for feature in (*encoder.layout.single_features, *encoder.layout.list_features):
        feature_counts = id_counts[encoder.layout.table_rows[feature.name]]
        missing_count = missing_counts[slots[feature.name].start]
        if isinstance(feature, Buckets):
            present_count = split.expected_row_count - missing_count
            feature_counts[RESERVED_ROWS:] = present_count / len(feature.rows)
        else:
            rows, counts = rows_and_counts[feature.name]
            feature_counts[rows] = counts
        feature_counts[_MISSING_ROW] = missing_count
    return FittedEncoder(encoder, id_counts)


def _build_common_fields(name: str, config: FeatureConfig, has_missing: bool) -> dict[str, Any]:
    return {
        "name": name,
        "context": config.context,
        "optional": has_missing if config.optional is None else config.optional,
        "required": config.optional is False and config.default is None,
        "default": config.default,
        "parse_as": config.parse_as,
        "date_order": config.date_order,
    }


def _build_categorical_feature(
    config: CategoricalConfig | ListConfig, missing_row: int, common_fields: dict[str, Any]
) -> Feature:
    if not isinstance(config, ListConfig):
        return Categorical(missing_row=missing_row, **common_fields)
    # A missing list is pooled like an empty list, because CSV cannot distinguish them.
    return CategoryList(
        max_length=config.max_length or 1,
        separator=config.separator,
        pooling=config.pooling,
        keep=config.keep,
        weighted=config.weighted,
        **common_fields,
    )


def _fit_vector_elements(
    config: VectorConfig, vectors: NDArray[np.float64], common_fields: dict[str, Any]
) -> list[Numeric]:
    """Return one standardized scalar feature for each element."""
    fields = dict(common_fields)
    column_name = fields.pop("name")
    return [
        Numeric(
            element=VectorElement(index=index, size=config.size, separator=config.separator),
            name=f"{column_name}[{index}]",
            source=column_name,
            **fit_scaling(values),
            **fields,
        )
        for index, values in enumerate(vectors.T)
    ]


def _fit_numeric_feature(
    config: NumericConfig,
    values: NDArray[np.float64],
    missing_row: int,
    common_fields: dict[str, Any],
) -> Feature:
    if config.encoding != "buckets":
        return Numeric(encoding=config.encoding, **fit_scaling(values), **common_fields)
    boundaries = fit_bucket_boundaries(values, config.buckets)
    rows = tuple(range(RESERVED_ROWS, RESERVED_ROWS + len(boundaries) + 1))
    return Buckets(
        boundaries=boundaries,
        rows=rows,
        size=rows[-1] + 1,
        missing_row=missing_row,
        **common_fields,
    )
