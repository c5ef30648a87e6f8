"""Synthetic sample rows for a run that is imported without real ones."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrserve.features.schema import Buckets, CategoryList, Numeric
from ctrserve.models.importers.fields import Field

_SAMPLE_ROW_COUNT = 512


def generate_synthetic_sample(fields: Sequence[Field]) -> list[dict[str, Any]]:
    """Generate rows with known categories and with numbers that scale to the range 0 to 1."""
    rng = random.Random(0)
    # In a shared column the numeric feature takes precedence: an out-of-range value can overflow.
    ordered_fields = sorted(fields, key=lambda field: isinstance(field.feature, Numeric))
    return [
        {
            name: _generate_value(field, rng)
            for field in ordered_fields
            for name in field.feature.columns
        }
        for _ in range(_SAMPLE_ROW_COUNT)
    ]


def _generate_value(field: Field, rng: random.Random) -> Any:
    feature = field.feature
    if isinstance(feature, Numeric):
        return feature.shift + feature.scale * rng.random()
    if isinstance(feature, Buckets):
        return rng.choice(feature.boundaries or [None])
    known_values: Sequence[Any] = (
        field.categories.values
        if field.categories and field.categories.values
        else range(feature.size)
        if feature.hash
        else [None]
    )
    item_count = rng.randint(0, feature.max_length) if isinstance(feature, CategoryList) else 1
    values = [
        float(str(value)) if isinstance(value, np.floating) else value
        for value in rng.choices(known_values, k=item_count)
    ]
    return values if isinstance(feature, CategoryList) else values[0]
