"""Generation of a bundle's sample from the schema and the vocabulary, without any training row.

Synthetic raw rows cover parsing and hashing. Their categories are unknown to the vocabulary, which
holds no text, so further rows are built from its keys: those cover lookups and the table's rows.
"""

import string

import numpy as np

from ctrserve.export.checks import CheckError, LogitFunction, Rows, build_edge_case_rows
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.schema import Buckets, Categorical, CategoryList, Feature, Numeric
from ctrserve.runtime.store.sample import Sample

_RAW_ROW_COUNT, _LOOKUP_ROW_COUNT = 16, 48
_MAX_LIST_LENGTH = 8
_EPOCH_MS_RANGE = -3e13, 2e14  # years of four digits


def build_sample(encoder: Encoder, run_graph: LogitFunction) -> Sample:
    rng = np.random.default_rng(0)
    rows = generate_rows(encoder, _RAW_ROW_COUNT, rng)
    rows += build_edge_case_rows(encoder.schema, rows[0]).values()
    row_values = encoder.parser.parse_features(rows)
    lookup_values = _generate_lookup_values(encoder, rng)
    logits = run_graph(encoder.resolve_values(np.concatenate([row_values, lookup_values])))
    # A custom module may be undefined for some numbers.
    is_finite = np.isfinite(logits)
    row_indices = np.flatnonzero(is_finite[: len(rows)])
    if not len(row_indices):
        raise CheckError(
            "the graph gives no finite logit for synthetic rows; nothing was published"
        )
    return Sample(
        rows=[rows[index] for index in row_indices],
        row_values=row_values[row_indices].tolist(),
        lookup_values=lookup_values[is_finite[len(rows) :]].tolist(),
        logits=logits[is_finite].tolist(),
    )


def _generate_lookup_values(encoder: Encoder, rng: np.random.Generator) -> ParsedValues:
    """Return parsed values whose categories are drawn from the vocabulary, independently."""
    parsed_values = encoder.parser.parse_features(generate_rows(encoder, _LOOKUP_ROW_COUNT, rng))
    for feature_index, feature in enumerate(encoder.schema.features):
        if isinstance(feature, Categorical | CategoryList) and not feature.hashed:
            keys = parsed_values[:, encoder.parser.slots[feature.column]]
            known_keys = encoder.vocabulary.list_resolvable_keys(feature_index, feature.size)
            if len(known_keys):
                np.copyto(keys, rng.choice(known_keys, keys.shape), where=keys >= 0)
    return parsed_values


def generate_rows(encoder: Encoder, row_count: int, rng: np.random.Generator) -> Rows:
    rows: Rows = [{} for _ in range(row_count)]
    for row in rows:
        for feature in encoder.schema.features:
            value = _generate_value(feature, rng)
            if isinstance(feature, Numeric) and (element := feature.element):
                row.setdefault(feature.column, [0.0] * element.size)[element.index] = value
            else:
                row |= dict.fromkeys(feature.columns, value)
    return rows


def _generate_value(feature: Feature, rng: np.random.Generator) -> object:
    if isinstance(feature, Numeric | Buckets):
        number = _generate_number(feature, rng)
        if feature.parse_as != "time":
            return number
        return str(np.datetime64(int(np.clip(number, *_EPOCH_MS_RANGE)), "ms"))
    if isinstance(feature, Categorical):
        return _generate_category(rng)
    length = rng.integers(min(feature.max_length, _MAX_LIST_LENGTH)) + 1
    items = [_generate_category(rng) for _ in range(length)]
    return items if rng.random() < 0.5 else feature.separator.join(map(str, items))


def _generate_number(feature: Numeric | Buckets, rng: np.random.Generator) -> float:
    if isinstance(feature, Numeric):
        number = feature.shift + feature.scale * rng.uniform(0, 1)
        return float(np.sign(number) * np.expm1(min(abs(number), 80)) if feature.log else number)
    boundaries = [boundary for boundary in feature.boundaries if np.isfinite(boundary)]
    return float(rng.choice(boundaries or [0.0]))


def _generate_category(rng: np.random.Generator) -> int | str:
    """Return an integer, a short text, or a non-ASCII text longer than the hash's 32-byte block."""
    # A column of times also accepts these: epoch milliseconds, and text without digits.
    suffix = "".join(rng.choice(list(string.ascii_lowercase), 8))
    number = int(rng.integers(10**12, 2 * 10**12))
    categories: list[int | str] = [number, f"synthetic{suffix}", f"synth\u00e9tique{suffix}" * 2]
    return categories[rng.integers(len(categories))]
