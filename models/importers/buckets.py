"""Compose a number-to-bucket rule and a vocabulary into one list of boundaries."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ctrserve.features.schema import FLOAT32_MAX
from ctrserve.models.importers.categories import Categories

NO_AGE_GROUP = 0  # FuxiCTR uses "", which ctrserve parses as a missing value
_EXACT_INTEGER_LIMIT = 2.0**53
_MAX_LOG_SQUARE = math.log(FLOAT32_MAX) ** 2


class BucketRule(NamedTuple):
    """A bucketing function and its discontinuities.

    `find_edges` takes bucket ids and returns each value at or just above which one starts or ends.
    """

    bucketize: Callable[[float], Any]
    find_edges: Callable[[Sequence[float]], Iterable[float]]


def _compute_log_square(value: float) -> int:
    return math.floor(math.log(value) ** 2)


def _find_log_square_start(bucket: int) -> float:
    """Return the smallest float64 in `bucket`. `exp(sqrt(bucket))` alone has rounding error."""
    estimate = math.exp(math.sqrt(bucket))
    step = math.ulp(estimate) / 2
    offsets = range(-4096, 4096)
    index = bisect_left(
        offsets, bucket, key=lambda offset: _compute_log_square(estimate + step * offset)
    )
    return estimate + step * offsets[index]


def _find_log_square_edges(buckets: Sequence[float]) -> Iterable[float]:
    yield from (2, 3)
    for bucket in map(int, buckets):
        if bucket <= 2:
            yield from range(bucket - 1, bucket + 4)
        if 0 <= bucket < _MAX_LOG_SQUARE:
            for edge in map(_find_log_square_start, (max(bucket, 1), bucket + 1)):
                yield from (edge, math.ceil(edge))


def _compute_age_group(age: float) -> int:
    return min(math.ceil(age / 10), 7) if 1 <= age <= 95 else NO_AGE_GROUP


FUXICTR_LOG_SQUARE = BucketRule(
    lambda value: _compute_log_square(value) if value > 2 else int(value), _find_log_square_edges
)
RECHUB_LOG_SQUARE = BucketRule(
    lambda value: _compute_log_square(int(value)) if int(value) > 2 else int(value) - 2,
    _find_log_square_edges,
)
FUXICTR_AGE_GROUPS = BucketRule(_compute_age_group, lambda _: (1, 10, 20, 30, 40, 50, 60, 95))
IDENTITY_RULE = BucketRule(
    lambda value: value if abs(value) < _EXACT_INTEGER_LIMIT else None, lambda numbers: numbers
)


def make_digitize_rule(boundaries: Sequence[float], *, right: bool) -> BucketRule:
    """Return the rule equivalent to `numpy.digitize(value, boundaries, right)`."""
    search = bisect_left if right else bisect_right
    return BucketRule(lambda value: search(boundaries, value), lambda _: boundaries)


def tabulate_rule(
    rule: BucketRule, categories: Categories
) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return the `Buckets` boundaries and table rows equivalent to `rule` followed by `categories`."""
    edges = {float(edge) for edge in rule.find_edges(categories.get_numeric_values())} or {0.0}
    starts = sorted(edges | {math.nextafter(edge, math.inf) for edge in edges})
    probes = [math.nextafter(starts[0], -math.inf), *starts]
    bucket_ids = [rule.bucketize(probe) for probe in probes]
    rows = categories.get_rows(bucket_ids)
    change_indices = [i for i in range(len(starts)) if rows[i + 1] != rows[i]]
    boundaries = tuple(starts[i] for i in change_indices)
    return boundaries, (rows[0], *(rows[i + 1] for i in change_indices))
