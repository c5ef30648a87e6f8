"""Build a ctrserve network from another library's tensors.

The library's x0 has its own feature order and widths. ctrserve groups features by type and zero-pads
each embedding to the maximum width, so every weight axis along x0 is scattered to ctrserve's indices.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from ctrserve.common.errors import UserError, format_suggestion, format_value
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import Layout
from ctrserve.features.schema import Numeric, Schema
from ctrserve.features.vocabulary import Vocabulary
from ctrserve.models.architecture import Architecture
from ctrserve.models.importers.config import Settings
from ctrserve.models.importers.fields import Field, unify_column_types
from ctrserve.models.layers.embedding import Embedding
from ctrserve.models.network import Network

Weights = Mapping[str, Tensor]

# The axes of each cross layer's weights that index x0.
_CROSS_AXES = {"W": (0, 1), "U": (1,), "Vt": (2,), "C": (), "w": (-1,), "b": (0,)}


class NetworkBuilder:
    """Collects weights and options. `fields` are in the library's x0 order; `width` is x0's width."""

    def __init__(self, fields: Sequence[Field], settings: Settings) -> None:
        self.fields = unify_column_types(fields)
        self.layout = Layout(_build_schema(self.fields, settings))
        widths = {
            field.feature.name: field.table.shape[1] for field in fields if field.table is not None
        }
        self.width = sum(widths.values())
        self._dim = max(widths.values(), default=1)
        with torch.device("meta"):
            embedding = Embedding(self.layout, self._dim)
        spans, self._target_width = embedding.spans, embedding.width
        self._x0_indices = [spans[name].start + i for name in widths for i in range(widths[name])]
        target_order = sorted(spans, key=lambda name: spans[name].start)
        scalars = {feature.name for feature in self.layout.scalars}
        self._cin_indices = [target_order.index(name) for name in widths if name not in scalars]
        self.cin_field_count = len(self._cin_indices)
        self._options: dict[str, Any] = {"dropout": 0.0, "batch_norm": False, "hidden": ()}
        self._weights: dict[str, Tensor] = {}
        self._mlp_widths: dict[str, list[int]] = {}

    def add_cross(self, layers: Sequence[Weights], bias: str = "inside") -> None:
        """Add cross layers. Their weights use ctrserve's names, which determine the model type."""
        # An all-zero layer is the identity, which is equivalent to having no cross layers.
        layers = layers or [{"w": torch.zeros(self.width), "b": torch.zeros(self.width)}]
        model_type = "dcn-mix" if "U" in layers[0] else "dcn-v2" if "W" in layers[0] else "dcn"
        self._options |= {"kind": model_type, "cross_layers": len(layers), "cross_bias": bias}
        if model_type == "dcn-mix":
            self._options["experts"], _, self._options["rank"] = layers[0]["U"].shape
        for depth, layer in enumerate(layers):
            for name, weight in layer.items():
                self._weights[f"cross.{depth}.{name}"] = self._scatter_x0(
                    weight, *_CROSS_AXES[name]
                )

    def add_mlp(
        self,
        component: Literal["stacked", "mlp"],
        layers: Sequence[Weights],
        activations: Sequence[str],
    ) -> None:
        """Add an MLP on the last cross layer ("stacked") or x0 ("mlp"), from `Dense` state dicts."""
        if not layers:
            return
        self._mlp_widths[component] = [len(layer["linear.bias"]) for layer in layers]
        self._options["batch_norm"] = "norm.bias" in layers[0]
        self._options["activation"] = activations[0] if len(set(activations)) == 1 else activations
        for depth, layer in enumerate(layers):
            self._weights |= {
                f"{component}.{depth}.{name}": weight for name, weight in layer.items()
            }
        self._weights[f"{component}.0.linear.weight"] = self._scatter_x0(
            layers[0]["linear.weight"], 1
        )

    @property
    def head_width(self) -> int:
        """The width of the cross or stacked output concatenated with the MLP output."""
        cross_width = (
            self._mlp_widths.get("stacked", [self.width])[-1] if "kind" in self._options else 0
        )
        return cross_width + self._mlp_widths.get("mlp", [0])[-1]

    def add_head(self, weight: Tensor) -> None:
        """Add the output weight, [1, head_width]. Call this after adding the cross layers and MLPs."""
        cross_width = self.head_width - self._mlp_widths.get("mlp", [0])[-1]
        if cross_width:
            head = weight[0, :cross_width]
            self._weights["cross_head"] = (
                head if "stacked" in self._mlp_widths else self._scatter_x0(head, 0)
            )
        if "mlp" in self._mlp_widths:
            self._weights["mlp_head"] = weight[0, cross_width:]

    def add_cin(
        self, layers: Sequence[tuple[Tensor, Tensor]], head: Tensor, **options: Any
    ) -> None:
        """Add CIN layers, each a weight of shape [outputs, inputs, fields] and a bias."""
        self._options |= {"cin": [len(bias) for _, bias in layers], **options}
        for depth, (weight, bias) in enumerate(layers):
            axes = (2,) if depth else (1, 2)
            scattered = _scatter_axes(weight, axes, self._cin_indices, len(self.fields))
            self._weights[f"cin.layers.{depth}.weight"] = scattered.flatten(1)
            self._weights[f"cin.layers.{depth}.bias"] = bias
        self._weights["cin_head"] = head[0]
        self._weights["scalar_vectors"] = torch.zeros(len(self.layout.scalars), self._dim)

    def add_weight(self, name: str, weight: Tensor) -> None:
        """Add any other weight by its name in `Network`."""
        self._weights[name] = weight

    def build_network(self) -> tuple[Encoder, Network]:
        architecture = self._build_architecture()
        network = Network(self.layout, architecture)
        weights = dict(self._weights)
        if network.embedding is not None:
            table, vectors, _ = self._merge_tables(
                [field.table for field in self.fields], self._dim
            )
            weights |= {"embedding.table": table, "embedding.number_vectors": vectors}
        if network.linear is not None:
            table, vectors, scalars = self._merge_tables([field.linear for field in self.fields], 1)
            weights |= {"linear.embedding.table": table, "linear.scalar_weights": scalars[:, 0]}
            weights["linear.embedding.number_vectors"] = vectors
        network.load_state_dict(weights)
        entries = {
            field.feature.name: (field.categories.keys, field.categories.rows)
            for field in self.fields
            if field.categories
        }
        return Encoder(self.layout.schema, Vocabulary.build(self.layout.schema, entries)), network

    def _build_architecture(self) -> Architecture:
        stacked_widths, parallel_widths = (
            self._mlp_widths.get("stacked", []),
            self._mlp_widths.get("mlp", []),
        )
        options = self._options | {
            "embedding_dim": self._dim,
            "hidden": parallel_widths or stacked_widths,
        }
        options["linear"] = any(field.linear is not None for field in self.fields)
        if "cin" in options:
            options["kind"] = "xdeepfm" if parallel_widths else "cin"
        elif "kind" not in options:
            options["kind"] = "dnn" if parallel_widths else "lr"
        elif stacked_widths and parallel_widths:
            options |= {"structure": "stacked-parallel", "stacked_hidden": stacked_widths}
        else:
            options["structure"] = (
                "stacked" if stacked_widths else "parallel" if parallel_widths else "cross-only"
            )
        try:
            return msgspec.convert(options, Architecture)
        except msgspec.ValidationError as error:
            raise UserError(f"this model cannot be imported: {error}") from None

    def _merge_tables(
        self, tables: Sequence[Tensor | None], dim: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Merge the fields' tables into the joint table, embedded numeric rows and scalar rows."""
        layout = self.layout
        joint_table, numeric_rows = (
            torch.zeros(layout.table_size, dim),
            torch.zeros(layout.number_width, dim),
        )
        for field, table in zip(self.fields, tables, strict=True):
            if table is None:
                continue
            name, width = field.feature.name, table.shape[1]
            if isinstance(field.feature, Numeric):
                numeric_rows[layout.number_slots[name], :width] = table[0]
            else:
                joint_table[layout.table_rows[name], :width] = table
        embedded_count = len(layout.embedded_numbers)
        return joint_table, numeric_rows[:embedded_count], numeric_rows[embedded_count:]

    def _scatter_x0(self, weight: Tensor, *axes: int) -> Tensor:
        return _scatter_axes(weight, axes, self._x0_indices, self._target_width)


def _scatter_axes(weight: Tensor, axes: Sequence[int], indices: Sequence[int], size: int) -> Tensor:
    """Along each of `axes`, copy entry i to index `indices[i]` of a zero tensor of length `size`."""
    for axis in axes:
        shape = list(weight.shape)
        shape[axis] = size
        weight = weight.new_zeros(shape).index_copy(axis, torch.tensor(indices).long(), weight)
    return weight


def _build_schema(fields: Sequence[Field], settings: Settings) -> Schema:
    columns = {name for field in fields for name in field.feature.columns}
    for name in {*settings.context, *settings.optional} - columns:
        raise UserError(
            f"no feature reads the column {format_value(name)}{format_suggestion(name, columns)}"
        )
    features = tuple(
        msgspec.structs.replace(
            field.feature,
            context=field.feature.context or set(field.feature.columns) <= set(settings.context),
            optional=field.feature.optional or set(field.feature.columns) <= set(settings.optional),
        )
        for field in fields
    )
    ignored = tuple(name for name in settings.ignored if name not in columns)
    return Schema(features=features, label=settings.label, ignored=ignored)
