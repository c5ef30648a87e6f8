"""Imported fields: a ctrserve feature together with its vocabulary and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.schema import Buckets, Categorical, Feature, Numeric
from ctrserve.models.importers.buckets import IDENTITY_RULE, BucketRule, tabulate_rule
from ctrserve.models.importers.categories import Categories
from ctrserve.models.importers.safe_pickle import PickledObject


@dataclass
class Field:
    """`table` is [rows, width] and `linear` is [rows, 1]; a numeric feature has one row.

    A field without a table is excluded from x0, and a scalar's table is [[1]].
    """

    feature: Feature
    table: Tensor | None = None
    linear: Tensor | None = None
    categories: Categories | None = None


class Scaling(NamedTuple):
    shift: float = 0.0
    scale: float = 1.0
    clip: tuple[float, float] | None = None


def read_scaling(scaler: PickledObject, position: int) -> Scaling:
    """Return the transform that a fitted scikit-learn scaler applies to column `position`."""

    def get_parameter(attribute: str, enabled_flag: str = "", default: float = 0.0) -> float:
        return float(scaler[attribute][position]) if scaler.get(enabled_flag, True) else default

    match scaler.class_name:
        case "MinMaxScaler":
            low, high = scaler["feature_range"]
            clip = (float(low), float(high)) if scaler.get("clip") else None
            return Scaling(
                -get_parameter("min_") / get_parameter("scale_"), 1 / get_parameter("scale_"), clip
            )
        case "StandardScaler":
            return Scaling(
                get_parameter("mean_", "with_mean"), get_parameter("scale_", "with_std", 1.0)
            )
        case "RobustScaler":
            return Scaling(
                get_parameter("center_", "with_centering"),
                get_parameter("scale_", "with_scaling", 1.0),
            )
        case "MaxAbsScaler":
            return Scaling(
                0.0, get_parameter("scale_"), (-1.0, 1.0) if scaler.get("clip") else None
            )
    raise UserError(f"{scaler.class_name} is not a supported scaler")


def parse_numeric_fill(name: str, fill: Any) -> float:
    if not isinstance(fill, int | float) or not math.isfinite(fill):
        raise UserError(
            f"feature {format_value(name)}: fill must be a number, got {format_value(fill)}"
        )
    return float(fill)


def make_numeric_feature(name: str, fill: Any, scaling: Scaling, **settings: Any) -> Numeric:
    if not math.isfinite(scaling.shift + scaling.scale):
        raise UserError(
            f"feature {format_value(name)}: the scaler must be finite, got shift {scaling.shift} and"
            f" scale {scaling.scale}"
        )
    return Numeric(name=name, fill=parse_numeric_fill(name, fill), **scaling._asdict(), **settings)


def make_single_valued_feature(
    name: str, source: str | None, size: int, categories: Categories, rule: BucketRule | None
) -> Categorical | Buckets:
    """Make a single-valued feature: `Categorical`, or `Buckets` if `rule` is given."""
    options: dict[str, Any] = {"name": name, "source": source, "size": size}
    options |= {"unknown_row": categories.unknown_row, "missing_row": categories.missing_row}
    if rule is None:
        return Categorical(**options)
    boundaries, rows = tabulate_rule(rule, categories)
    return Buckets(boundaries=boundaries, rows=rows, **options)


def unify_column_types(fields: Sequence[Field]) -> list[Field]:
    """Convert categorical features to exact buckets if their column is also read as a number.

    A column is parsed only once, so it must have a single type.
    """
    numeric_columns = {
        field.feature.column for field in fields if isinstance(field.feature, Numeric | Buckets)
    }

    def convert_field(field: Field) -> Field:
        feature = field.feature
        if (
            isinstance(feature, Categorical)
            and feature.column in numeric_columns
            and field.categories
        ):
            exact_buckets = make_single_valued_feature(
                feature.name, feature.source, feature.size, field.categories, IDENTITY_RULE
            )
            return replace(field, feature=exact_buckets)
        return field

    return [convert_field(field) for field in fields]
