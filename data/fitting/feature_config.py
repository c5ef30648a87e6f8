"""The `[features]` table of a training config: each column's type and options, before fitting."""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from ctrserve.features.schema import Column, DateOrder, DefaultValue, ParseAs

MAX_VECTOR_SIZE = 4096
_HashBucketCount = Annotated[int, Meta(ge=1, le=2**31)] | None


class _BaseConfig(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"
):
    context: bool = False
    optional: bool | None = None  # default: whether training sees a missing value
    default: DefaultValue | None = None
    parse_as: ParseAs | None = None  # default: inferred from the column's type and values
    date_order: DateOrder | None = None


class CategoricalConfig(_BaseConfig, frozen=True, kw_only=True, tag="categorical"):
    hash_buckets: _HashBucketCount = None


class NumericConfig(_BaseConfig, frozen=True, kw_only=True, tag="numeric"):
    encoding: Literal["scalar", "embedding", "buckets"] = "buckets"
    # An upper bound. The default depends on the row count.
    buckets: Annotated[int, Meta(ge=2, le=10_000)] | None = None


class ListConfig(_BaseConfig, frozen=True, kw_only=True, tag="list"):
    separator: str = ","
    max_length: Annotated[int, Meta(ge=1, le=4096)] | None = None  # default: inferred from a sample
    pooling: Literal["mean", "sum", "max"] = "mean"
    keep: Literal["first", "last"] = "first"
    weighted: bool = False  # items are "id:weight"
    hash_buckets: _HashBucketCount = None


class VectorConfig(_BaseConfig, frozen=True, kw_only=True, tag="vector"):
    size: Annotated[int, Meta(ge=2, le=MAX_VECTOR_SIZE)]
    separator: str = ","


FeatureConfig = CategoricalConfig | NumericConfig | ListConfig | VectorConfig


class InferredFeature(NamedTuple):
    config: FeatureConfig | None  # None if the column is ignored
    reason: str


def build_training_column(name: str, config: FeatureConfig) -> Column:
    """Return the parser column for training. Unless it is required, a JSON line may omit it."""
    column = Column(
        name,
        "categorical",
        optional=config.optional is not False or config.default is not None,
        trimmed=True,
        default=config.default,
        parse_as=config.parse_as,
        date_order=config.date_order,
    )
    if isinstance(config, ListConfig):
        return column._replace(
            value_type="list",
            max_length=config.max_length or 1,
            separator=config.separator,
            keep=config.keep,
            weighted=config.weighted,
        )
    if isinstance(config, VectorConfig):
        return column._replace(
            value_type="list", is_vector=True, max_length=config.size, separator=config.separator
        )
    return column._replace(value_type="numeric") if isinstance(config, NumericConfig) else column
