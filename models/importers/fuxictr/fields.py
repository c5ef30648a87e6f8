"""Read FuxiCTR features: preprocessing, vocabularies, scalers, embeddings and feature encoders."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.schema import NO_ROW, CategoryList
from ctrserve.models.importers import buckets
from ctrserve.models.importers.categories import Categories
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.fields import (
    Field,
    Scaling,
    make_numeric_feature,
    make_single_valued_feature,
    parse_numeric_fill,
    read_scaling,
)
from ctrserve.models.importers.fuxictr.experiment import Experiment, get_vocabulary
from ctrserve.models.importers.safe_pickle import PickledObject

_EMBEDDING_PREFIX = "embedding_layer.embedding_layer"
_PAD, _UNKNOWN = "__PAD__", "__OOV__"
_POOLINGS: dict[str, Literal["mean", "sum"]] = {
    "layers.MaskedAveragePooling()": "mean",
    "layers.MaskedSumPooling()": "sum",
}
# A config names only the function, which a user's subclass may redefine, so match the module too.
_BUCKET_RULES = {
    ("fuxictr.datasets.criteo", "convert_to_bucket"): buckets.FUXICTR_LOG_SQUARE,
    ("fuxictr.datasets.kkbox", "bucketize_age"): buckets.FUXICTR_AGE_GROUPS,
}


class FeatureReader:
    """Converts one FuxiCTR feature to fields."""

    def __init__(
        self, name: str, experiment: Experiment, checkpoint: Checkpoint, *, precomputed: bool
    ) -> None:
        self.name, self.experiment, self.checkpoint = name, experiment, checkpoint
        self.spec, self.column = experiment.specs[name], experiment.columns[name]
        # Without a rebuilt dataset, the model received ids and numbers without preprocessing.
        self.has_raw_input = experiment.processor.get("rebuild_dataset", True)
        self.source: str | None = None
        self.rule: buckets.BucketRule | None = None
        self.fill = self.column.fill
        if self.spec.category_processor:
            raise self._make_unsupported_error(
                f"category_processor {format_value(self.spec.category_processor)}"
            )
        if self.column.preprocess and self.has_raw_input and not precomputed:
            self._apply_preprocess(self.column.preprocess)

    def read_fields(self) -> Iterator[Field]:
        table, pooling, pooling_input = self._fold_encoders(self._read_table())
        linear = None
        if self.experiment.config.model == "xDeepFM":
            name = f"lr_layer.{_EMBEDDING_PREFIX}.embedding_layers.{self.name}.weight"
            linear = self.checkpoint.take_tensor(name, len(table), 1)
        if self.spec.type == "numeric":
            fill, scaling = self.fill or 0.0, self._read_scaling()
            feature = make_numeric_feature(
                self.name, fill, scaling, source=self.source, encoding="embedding"
            )
            yield Field(feature, table, linear)
        elif pooling is None:
            categories = self._read_categories(self.fill)
            categorical = make_single_valued_feature(
                self.name, self.source, len(table), categories, self.rule
            )
            yield Field(categorical, table, linear, categories)
        elif pooling == "sum":
            yield self._make_list_field(
                self.name, "sum", table, linear, _find_zero_rows(table, linear)
            )
        else:
            # The mean counts the items whose vectors do not sum to zero; the linear term is a sum.
            yield self._make_list_field(self.name, "mean", table, None, pooling_input.sum(1) == 0)
            if linear is not None:
                yield self._make_list_field(
                    f"{self.name}:linear", "sum", None, linear, _find_zero_rows(linear)
                )

    def _apply_preprocess(self, expression: str) -> None:
        function, _, argument = expression.removesuffix(")").partition("(")
        module = self.experiment.processor.qualified_name.rpartition(".")[0]
        self.rule = _BUCKET_RULES.get((module, function))
        columns, source = self.experiment.columns, argument or self.name
        # Columns are processed from the last to the first, each filled before its function runs.
        names = list(columns)
        source_runs_first = source in columns and names.index(source) > names.index(self.name)
        if (
            (self.rule is None and function != "copy_from")
            or (self.rule and self.spec.type != "categorical")
            or (source_runs_first and columns[source].preprocess)
        ):
            hint = (
                f"; if clients send its result, set precomputed = [{format_value(self.name)}]"
                " in import.toml"
            )
            raise self._make_unsupported_error(f"preprocess {format_value(expression)}", hint)
        self.source = None if source == self.name else source
        if source_runs_first:
            self.fill = columns[source].fill
        if self.rule and (source_runs_first or self.source is None) and self.fill not in ("", None):
            self.fill = self.rule.bucketize(parse_numeric_fill(self.name, self.fill))

    def _read_table(self) -> Tensor:
        """Read the embedding table, [rows, width], folding in a pretrained embedding's components."""
        specs, take_tensor = self.experiment.specs, self.checkpoint.take_tensor
        preceding_names = list(specs)[: list(specs).index(self.name)]
        shared_name = self.spec.share_embedding
        owner = specs[shared_name] if shared_name and shared_name in preceding_names else self.spec
        prefix = f"{_EMBEDDING_PREFIX}.embedding_layers.{self.name}"
        row_count = owner.vocab_size
        width = owner.embedding_dim or self.experiment.config.embedding_dim
        if owner.type == "numeric":
            return take_tensor(f"{prefix}.weight", width, 1).T
        if not owner.pretrained_emb:
            return take_tensor(f"{prefix}.weight", row_count, width)
        table = take_tensor(f"{prefix}.pretrain_embedding.weight", row_count, None)
        trained_mask = (torch.arange(len(table)) <= owner.oov_idx)[:, None]
        table = table if owner.freeze_emb else table * trained_mask
        if owner.pretrain_usage != "init":
            id_table = (
                take_tensor(f"{prefix}.id_embedding.weight", len(table), width) * trained_mask
            )
            table = torch.cat([table, id_table], 1) if owner.pretrain_usage == "concat" else table
        if table.shape[1] != width:
            table = table @ take_tensor(f"{prefix}.proj.weight", width, table.shape[1]).T
        return table + id_table if owner.pretrain_usage == "sum" else table

    def _fold_encoders(self, table: Tensor) -> tuple[Tensor, Literal["mean", "sum"] | None, Tensor]:
        """Return `table` with linear encoders folded in, the pooling, and the pooling's input table."""
        encoder = self.spec.feature_encoder
        prefix = f"{_EMBEDDING_PREFIX}.feature_encoders.{self.name}"
        steps = {prefix: encoder} if isinstance(encoder, str) else {}
        if isinstance(encoder, list):
            steps = {f"{prefix}.{i}": step for i, step in enumerate(encoder)}
        pooling, pooling_input = None, table
        for prefix, step in steps.items():
            if step.replace(" ", "") in _POOLINGS and self.spec.type == "sequence" and not pooling:
                pooling, pooling_input = _POOLINGS[step.replace(" ", "")], table
            elif re.match(r"(torch\.)?nn\.Linear\(", step):
                table = (
                    table @ self.checkpoint.take_tensor(f"{prefix}.weight", None, table.shape[1]).T
                )
                if self.spec.type == "categorical" and f"{prefix}.bias" in self.checkpoint:
                    table = table + self.checkpoint.take_tensor(f"{prefix}.bias", table.shape[1])
            else:
                raise self._make_unsupported_error(f"feature_encoder {format_value(step)}")
        if self.spec.type == "sequence" and not pooling:
            raise self._make_unsupported_error("a sequence with no pooling as its feature_encoder")
        return table, pooling, pooling_input

    def _read_scaling(self) -> Scaling:
        if not (self.column.normalizer and self.has_raw_input):
            return Scaling()
        normalizer = self.experiment.processor["processor_dict"].get(f"{self.name}::normalizer")
        scaler = normalizer["normalizer"] if isinstance(normalizer, PickledObject) else None
        # The bound method `transform` is pickled as getattr(scaler, "transform").
        if isinstance(scaler, PickledObject) and scaler.class_name == "getattr":
            scaler = scaler.arguments[0]
        if not isinstance(scaler, PickledObject):
            raise UserError(
                f"feature {format_value(self.name)}: feature_processor.pkl lacks its scaler"
            )
        return read_scaling(scaler, 0)

    def _read_categories(self, fill: Any, padding: tuple[Any, ...] = ()) -> Categories:
        vocabulary = get_vocabulary(self.experiment.processor, self.name)
        if _UNKNOWN not in vocabulary:
            raise UserError(f"feature {format_value(self.name)}: its vocabulary lacks {_UNKNOWN}")
        entries = {value: row for value, row in vocabulary.items() if value not in (_PAD, _UNKNOWN)}
        # A shared vocabulary may contain both 5 and "5"; a feature looks up only its own type.
        if (
            self.has_raw_input
            and not self.rule
            and len({isinstance(value, str) for value in entries}) > 1
        ):
            dtype = self.experiment.columns.get(self.source or self.name, self.column).dtype
            expects_strings = self.spec.type == "sequence" or dtype == "str"
            entries = {
                value: row
                for value, row in entries.items()
                if isinstance(value, str) == expects_strings
            }
        if self.rule is buckets.FUXICTR_AGE_GROUPS and "" in entries:
            entries[buckets.NO_AGE_GROUP] = entries.pop("")
        entries |= dict.fromkeys(padding, 0)
        unknown_row = vocabulary[_UNKNOWN]
        return Categories(self.name, list(entries), list(entries.values()), unknown_row, fill)

    def _make_list_field(
        self,
        name: str,
        pooling: Literal["mean", "sum"],
        table: Tensor | None,
        linear: Tensor | None,
        skip_mask: Tensor,
    ) -> Field:
        categories = self._read_categories(self.fill, padding=(self.column.fill,))
        rows = torch.where(skip_mask, NO_ROW, torch.arange(len(skip_mask))).numpy()
        if max(categories.unknown_row, categories.rows.max(initial=0)) >= len(rows):
            raise UserError(
                f"feature {format_value(self.name)}: its vocabulary is larger than its table"
            )
        categories.rows = rows[categories.rows]
        feature = CategoryList(
            name=name,
            source=self.source or (None if name == self.name else self.name),
            size=len(rows),
            separator=self.column.splitter,
            max_length=self.spec.max_len,
            keep="first" if self.column.padding == "post" else "last",
            pooling=pooling,
            unknown_row=int(rows[categories.unknown_row]),
            missing_row=int(rows[categories.missing_row]),
            padding_row=int(rows[0]),
        )
        return Field(feature, table, linear, categories)

    def _make_unsupported_error(self, option: str, hint: str = "") -> UserError:
        return UserError(f"feature {format_value(self.name)}: {option} cannot be imported{hint}")


def _find_zero_rows(*tables: Tensor | None) -> Tensor:
    return ~torch.cat([table for table in tables if table is not None], 1).any(1)
