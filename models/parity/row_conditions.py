"""What the rows with a wrong score have in common, where most other rows are right."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import format_value
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import MISSING, PADDING, ParsedValues
from ctrserve.features.schema import NO_ROW, Buckets, CategoryList, Feature, Numeric
from ctrserve.models.parity.corrections import list_settings

_MIN_PRECISION = 0.6  # the fraction of a condition's rows that must differ
_MIN_EVIDENCE = 4.0  # a log-likelihood ratio that an unrelated condition rarely reaches
_BOUNDARY_TOLERANCE = 2.0**-22  # relative; covers the rounding to float32


class _Condition(NamedTuple):
    predicate: str
    settings: str  # the keys that decide how such a row is encoded
    mask: NDArray[np.bool_]


def describe_differing_rows(
    encoder: Encoder, parsed_values: ParsedValues, is_different: NDArray[np.bool_]
) -> list[str]:
    """Return conditions that together cover the differing rows, or [] if there are none."""
    ids = encoder.resolve_values(parsed_values).ids
    conditions = [
        condition
        for feature in encoder.schema.features
        for condition in _list_conditions(feature, encoder, parsed_values, ids)
        if _compute_evidence(condition.mask, is_different) >= _MIN_EVIDENCE
        and is_different[condition.mask].mean() >= max(_MIN_PRECISION, is_different.mean())
    ]
    findings, remaining, total = [], is_different.copy(), int(is_different.sum())
    while conditions and remaining.any():
        best = max(conditions, key=lambda c: ((c.mask & remaining).sum(), -c.mask.sum()))
        if not (best.mask & remaining).any():
            return []
        remaining &= ~best.mask
        row_count = int((best.mask & is_different).sum())
        subject = "All of these rows" if row_count == total else f"{row_count} of these rows"
        findings.append(f"{subject} {best.predicate}: check its {best.settings}.")
    return findings


def _compute_evidence(mask: NDArray[np.bool_], is_different: NDArray[np.bool_]) -> float:
    """Return the log-likelihood ratio of separate mismatch rates in and out of `mask` to one rate."""

    def compute_log_likelihood(outcomes: NDArray[np.bool_]) -> float:
        counts = np.unique_counts(outcomes).counts
        return float(counts @ np.log(counts / len(outcomes)))

    parts = is_different[mask], is_different[~mask]
    return sum(map(compute_log_likelihood, parts)) - compute_log_likelihood(is_different)


def _list_conditions(
    feature: Feature, encoder: Encoder, parsed_values: ParsedValues, ids: NDArray[np.int64]
) -> Iterator[_Condition]:
    name, slots = format_value(feature.name), encoder.parser.slots
    values = parsed_values[:, slots[feature.column]]
    is_missing = (parsed_values[:, [slots[c].start for c in feature.columns]] == MISSING).any(1)
    missing_settings = "fill" if isinstance(feature, Numeric) else "missing_row or fill"
    yield _Condition(f"have no value for {name}", missing_settings, is_missing)
    if isinstance(feature, Numeric):
        numbers = values[:, feature.element.index if feature.element else 0].view(np.float64)
        yield _Condition(f"have a negative {name}", "log and clip", numbers < 0)
    elif isinstance(feature, Buckets):
        numbers, boundaries = values[:, 0].view(np.float64), np.array(feature.boundaries)
        with np.errstate(invalid="ignore"):  # a missing value is a NaN
            margin = np.abs(numbers) * _BOUNDARY_TOLERANCE + 1e-44
            lower, upper = (boundaries.searchsorted(numbers + sign * margin) for sign in (-1, 1))
        yield _Condition(f"lie on a boundary of {name}", "right and dtype", lower != upper)
    else:
        layout = encoder.layout
        rows = np.maximum(
            ids[:, layout.id_slots[feature.name]] - layout.table_rows[feature.name].start, NO_ROW
        )
        is_unknown = (rows == feature.unknown_row) & (values[:, : rows.shape[1]] >= 0)
        settings = "unknown_row, vocabulary and lowercase"
        yield _Condition(f"have an unknown category of {name}", settings, is_unknown.any(1))
    if isinstance(feature, CategoryList):
        is_full = values[:, -1] != PADDING
        yield _Condition(f"fill the list {name}", "keep and max_length", is_full)
        yield _Condition(f"have padding in the list {name}", "padding_row", ~is_full)
    yield _Condition(f"have a value for {name}", list_settings(feature), ~is_missing)
