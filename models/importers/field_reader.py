"""Combine the features of an `import.toml` with their embedding tables from the checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from ctrserve.common.errors import UserError, format_value, truncate_text
from ctrserve.features.schema import NO_ROW, CategoryList, Numeric
from ctrserve.models.importers import buckets
from ctrserve.models.importers.categories import Categories
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import (
    BucketsGroup,
    EmbeddedGroup,
    ImportConfig,
    ListGroup,
    NumericGroup,
)
from ctrserve.models.importers.description import DescribedFeature, describe_features
from ctrserve.models.importers.fields import (
    Field,
    make_numeric_feature,
    make_single_valued_feature,
    parse_numeric_fill,
)
from ctrserve.models.importers.layer_weights import parse_activation
from ctrserve.models.importers.preprocessors import PreprocessorLoader, get_feature_setting

_BUCKET_RULES = {
    "rechub-log-square": buckets.RECHUB_LOG_SQUARE,
    "fuxictr-log-square": buckets.FUXICTR_LOG_SQUARE,
}


class GroupMember(NamedTuple):
    """The feature at index `position` of a `[[features]]` group."""

    group: EmbeddedGroup | NumericGroup
    position: int

    @property
    def name(self) -> str:
        return self.group.names[self.position]

    @property
    def source(self) -> str | None:
        source: str | None = get_feature_setting(
            self.group.columns, self.group.names, self.position
        )
        return source

    @property
    def is_list(self) -> bool:
        return isinstance(self.group, ListGroup)

    @property
    def table_name(self) -> str | None:
        if isinstance(self.group, NumericGroup):
            return None
        return self.group.table.replace("{name}", self.name)


class TableEntry(NamedTuple):
    """A feature of a `[features]` table."""

    name: str
    table_name: str | None
    is_list: bool
    description: DescribedFeature


ListedFeature = GroupMember | TableEntry


def list_features(config: ImportConfig, directory: Path) -> list[ListedFeature]:
    if not isinstance(config.features, dict):
        return [GroupMember(group, i) for group in config.features for i in range(len(group.names))]
    specs = {name: dict(spec) for name, spec in config.features.items()}
    table_names = [str(spec.pop("table", name)) for name, spec in specs.items()]
    described = describe_features(specs, PreprocessorLoader(directory))
    return [
        TableEntry(
            item.feature.name,
            None if isinstance(item.feature, Numeric) else table_name,
            isinstance(item.feature, CategoryList),
            item,
        )
        for item, table_name in zip(described, table_names, strict=True)
    ]


def require_activation(name: str | None, setting: str) -> str:
    if not name:
        raise UserError(f"import.toml must set `{setting}`; the checkpoint does not record it")
    return parse_activation(name, setting)


def require_saved_order(
    checkpoint: Checkpoint, prefix: str, table_names: Sequence[str | None]
) -> None:
    """Check the feature order against the state dict's, unless its keys have been sorted."""
    saved_names = [name for name in checkpoint.get_table_shapes(prefix) if name in table_names]
    listed_names = [name for name in dict.fromkeys(table_names) if name in saved_names]
    if saved_names != sorted(saved_names):
        for listed_name, saved_name in zip(listed_names, saved_names, strict=True):
            if listed_name != saved_name:
                raise UserError(
                    f"import.toml has the features in a different order than the model: it lists"
                    f" {format_value(listed_name)} where {checkpoint.name} has"
                    f" {format_value(saved_name)}"
                )


class FieldReader:
    def __init__(self, directory: Path) -> None:
        self._preprocessors = PreprocessorLoader(directory)

    def read_field(
        self, feature: ListedFeature, table: Tensor | None, linear: Tensor | None = None
    ) -> Field:
        if isinstance(feature, TableEntry):
            return _attach_tables(feature.description, table, linear)
        group, name = feature.group, feature.name
        if isinstance(group, NumericGroup):
            fill = get_feature_setting(group.fill, group.names, feature.position)
            scaling = self._preprocessors.load_scaling(group, feature.position)
            return Field(
                make_numeric_feature(name, fill, scaling, source=feature.source, log=group.log),
                table,
                linear,
            )

        row_count = len(table if table is not None else linear)  # type: ignore[arg-type]
        values, rows = self._read_vocabulary(group, feature.position, row_count)
        unknown_row = group.unknown if isinstance(group.unknown, int) else NO_ROW
        if unknown_row >= row_count:
            raise UserError(
                f"feature {format_value(name)}: unknown = {unknown_row}, but its maximum id is"
                f" {row_count - 1}"
            )
        if group.unknown == "mean":
            table, linear = _append_mean_row(table, rows), _append_mean_row(linear, rows)
            unknown_row, row_count = row_count, row_count + 1

        rule = _make_bucket_rule(group) if isinstance(group, BucketsGroup) else None
        fill = group.fill
        if rule and fill is not None:
            fill = rule.bucketize(parse_numeric_fill(name, fill))
        categories = Categories(name, values, rows, unknown_row, fill)
        if group.unknown == "missing":
            if categories.missing_row == NO_ROW:
                raise UserError(
                    f'feature {format_value(name)}: unknown = "missing", but its vocabulary has no'
                    f" entry for the fill value {format_value(fill)}"
                )
            categories.unknown_row = categories.missing_row
        if isinstance(group, ListGroup):
            return Field(
                _make_list_feature(feature, group, row_count, categories), table, linear, categories
            )
        return Field(
            make_single_valued_feature(name, feature.source, row_count, categories, rule),
            table,
            linear,
            categories,
        )

    def _read_vocabulary(
        self, group: EmbeddedGroup, position: int, row_count: int
    ) -> tuple[list[Any], list[int]]:
        name, vocabulary = format_value(group.names[position]), group.vocabulary
        if vocabulary == "ids":
            vocabulary = list(range(row_count - (group.first_id or 0)))
        elif isinstance(vocabulary, str):
            vocabulary = self._preprocessors.load_vocabulary(vocabulary, group.names, position)
        if isinstance(vocabulary, list) and len(vocabulary) < row_count and group.first_id is None:
            raise UserError(
                f"feature {name} has {len(vocabulary)} categories but a table of {row_count} rows;"
                " set `first_id`, the id of its first category"
            )
        ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else range(len(vocabulary))
        if not ids or not all(isinstance(category_id, int) for category_id in ids):
            raise UserError(
                f"feature {name}: its vocabulary must map each category to an integer id"
            )
        rows = [category_id + (group.first_id or 0) for category_id in ids]
        if not 0 <= min(rows) <= max(rows) < row_count:
            raise UserError(
                f"feature {name} has ids from {min(rows)} to {max(rows)}, but a table of"
                f" {row_count} rows"
            )
        return list(vocabulary), rows


def _attach_tables(
    description: DescribedFeature, table: Tensor | None, linear: Tensor | None
) -> Field:
    feature = description.feature
    if not isinstance(feature, Numeric):
        row_count = len(table if table is not None else linear)  # type: ignore[arg-type]
        if feature.size > row_count:
            raise UserError(
                f"feature {format_value(feature.name)} has ids up to {feature.size - 1}, but a table"
                f" of {row_count} rows"
            )
        feature = msgspec.structs.replace(feature, size=row_count)
    return Field(feature, table, linear, description.categories)


def _append_mean_row(table: Tensor | None, rows: Sequence[int]) -> Tensor | None:
    return None if table is None else torch.cat([table, table[rows].mean(0, keepdim=True)])


def _make_bucket_rule(group: BucketsGroup) -> buckets.BucketRule:
    if isinstance(group.rule, str):
        return _BUCKET_RULES[group.rule]
    if group.rule != sorted(group.rule) or not torch.tensor(group.rule).isfinite().all():
        raise UserError(
            f"feature {format_value(group.names[0])}: rule must list finite boundaries in"
            f" ascending order, got {truncate_text(str(group.rule))}"
        )
    return buckets.make_digitize_rule(group.rule, right=group.right)


def _make_list_feature(
    feature: GroupMember, group: ListGroup, row_count: int, categories: Categories
) -> CategoryList:
    def mask_padding(row: int) -> int:
        return NO_ROW if group.mask == "padding-id" and row == group.padding_id else row

    if group.mask == "padding-id":
        categories.rows[categories.rows == group.padding_id] = NO_ROW
    padding_row = group.padding_id if group.mask == "none" else NO_ROW
    return CategoryList(
        name=feature.name,
        source=feature.source,
        size=row_count,
        separator=group.separator,
        max_length=group.max_length,
        keep=group.keep,
        pooling=group.pooling,
        unknown_row=mask_padding(categories.unknown_row),
        missing_row=padding_row if group.fill is None else mask_padding(categories.missing_row),
        padding_row=padding_row,
    )
