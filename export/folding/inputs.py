"""The input vector x0, and the layers that consume it directly.

Before: `x0 @ W`, for each row.
After: `(context @ W_context)[group] + per_row @ W_per_row`, where a group is consecutive rows with
equal context. An embedded number uses one row of W, `vector @ W`, instead of one per vector element.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctrserve.export.folding.affine import Affine, concat_columns, to_float64
from ctrserve.models.layers.embedding import Embedding, pool_embeddings


class GraphInputs(NamedTuple):
    """`first_rows` and `group` exist only in a graph that shares its context."""

    ids: Tensor
    numbers: Tensor
    first_rows: Tensor | None = None  # [groups]
    group: Tensor | None = None  # [rows]


class ColumnSelector(nn.Module):
    """Selects columns of a matrix with the cheapest operation: identity, slice or gather."""

    def __init__(self, indices: Sequence[int], width: int) -> None:
        super().__init__()
        self.start, self.count, self.width = min(indices, default=0), len(indices), width
        is_contiguous = list(indices) == list(range(self.start, self.start + self.count))
        self.indices = None if is_contiguous else nn.Buffer(torch.tensor(indices))

    def forward(self, matrix: Tensor) -> Tensor:
        if self.indices is not None:
            return matrix.index_select(1, self.indices)
        return matrix if self.count == self.width else matrix.narrow(1, self.start, self.count)


class FeatureLookup(nn.Module):
    """The columns of x0 for the features in `names`, in x0's order and in two representations.

    An embedded number is one column in `compact`, and is multiplied by its vector in `expanded`.
    """

    def __init__(self, embedding: Embedding, table: nn.Parameter, names: Collection[str]) -> None:
        super().__init__()
        layout, embedding_dim = embedding.layout, table.shape[1]
        self.table = table
        id_slots = [
            layout.id_slots[f.name].start for f in layout.single_features if f.name in names
        ]
        self.select_ids = ColumnSelector(id_slots, layout.id_width)
        list_features = [feature for feature in layout.list_features if feature.name in names]
        self.pooling_modes = [feature.pooling for feature in list_features]
        self.list_selectors = nn.ModuleList(
            ColumnSelector(range(layout.id_width)[layout.id_slots[feature.name]], layout.id_width)
            for feature in list_features
        )
        number_slots = [slot for name, slot in layout.number_slots.items() if name in names]
        self.select_numbers = ColumnSelector(number_slots, layout.number_width)
        vectors = to_float64(embedding.number_vectors)
        blocks = [
            vectors[[n]] if n < len(vectors) else vectors.new_ones(1, 1) for n in number_slots
        ]
        self._expansion_matrix = torch.block_diag(*blocks, vectors.new_ones(0, 0))
        has_embedded_numbers = any(slot < len(vectors) for slot in number_slots)
        self.expand_numbers = Affine(self._expansion_matrix) if has_embedded_numbers else None
        self._embedding_width = embedding_dim * (len(id_slots) + len(list_features))
        columns = range(embedding.width)
        self.column_order = [
            i for name, span in embedding.spans.items() if name in names for i in columns[span]
        ]

    def look_up_embeddings(self, ids: Tensor) -> list[Tensor]:
        embeddings = []
        if self.select_ids.count:
            vectors = nn.functional.embedding(self.select_ids(ids), self.table)
            embeddings.append(vectors.reshape(-1, self.select_ids.count * self.table.shape[1]))
        for select_list, pooling_mode in zip(self.list_selectors, self.pooling_modes, strict=True):
            list_ids = select_list(ids)
            vectors = nn.functional.embedding(list_ids.T, self.table)
            embeddings.append(pool_embeddings(vectors, list_ids, pooling_mode))
        return embeddings

    def forward(self, ids: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return `compact` and `expanded`."""
        embeddings = self.look_up_embeddings(ids)
        if not self.select_numbers.count:
            return (concat_columns(embeddings),) * 2
        numbers = self.select_numbers(numbers)
        compact = concat_columns([*embeddings, numbers])
        if self.expand_numbers is None:
            return compact, compact
        return compact, concat_columns([*embeddings, self.expand_numbers(numbers)])

    def compute_compact_weight(self, weight: Tensor) -> Tensor:
        """Convert a weight matrix for `expanded` to the equivalent one for `compact`."""
        width = self._embedding_width
        return torch.cat([weight[:width], self._expansion_matrix @ weight[width:]])


class X0(NamedTuple):
    expanded: Tensor
    per_row: Tensor  # compact
    per_group: Tensor | None = None  # compact
    group: Tensor | None = None


class InputLayer(nn.Module):
    """Builds x0 with `shared_features` first. `column_order` indexes the trained x0's columns."""

    def __init__(
        self, embedding: Embedding, table: nn.Parameter, shared_features: Collection[str]
    ) -> None:
        super().__init__()
        self.per_row = FeatureLookup(embedding, table, embedding.spans.keys() - shared_features)
        self.per_group = (
            FeatureLookup(embedding, table, shared_features) if shared_features else None
        )
        shared_columns = self.per_group.column_order if self.per_group else []
        self.column_order = shared_columns + self.per_row.column_order

    def forward(self, inputs: GraphInputs) -> X0:
        ids, numbers, first_rows, group = inputs
        per_row, expanded = self.per_row(ids, numbers)
        if self.per_group is None or first_rows is None or group is None:
            return X0(expanded, per_row)
        per_group, expanded_per_group = self.per_group(
            ids.index_select(0, first_rows), numbers.index_select(0, first_rows)
        )
        expanded = concat_columns([expanded_per_group.index_select(0, group), expanded])
        return X0(expanded, per_row, per_group, group)


class InputAffine(nn.Module):
    """`x0 @ weight + bias`, with the rows of `weight` in `input_layer.column_order`."""

    def __init__(self, input_layer: InputLayer, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        per_row, per_group = input_layer.per_row, input_layer.per_group
        shared_width = len(weight) - len(per_row.column_order)
        row_weight = per_row.compute_compact_weight(weight[shared_width:])
        self.per_row = Affine(row_weight, None if per_group else bias)
        self.per_group = None
        if per_group:
            self.per_group = Affine(per_group.compute_compact_weight(weight[:shared_width]), bias)

    def forward(self, x0: X0) -> Tensor:
        context_term = None
        if self.per_group is not None:
            group_axis = 1 if self.per_group.is_head else 0
            context_term = self.per_group(x0.per_group).index_select(group_axis, x0.group)
        result: Tensor = self.per_row(x0.per_row, context_term)
        return result


class FieldEmbeddings(nn.Module):
    """One vector per feature, [rows, features, dim]. A number's is its value times a vector."""

    def __init__(self, embedding: Embedding, table: nn.Parameter, scalar_vectors: Tensor) -> None:
        super().__init__()
        self.lookup = FeatureLookup(embedding, table, embedding.spans)
        vectors = torch.cat([to_float64(embedding.number_vectors), to_float64(scalar_vectors)])
        # One matmul expands all the numbers faster than a broadcast along the short last axis.
        self.expand_numbers = Affine(torch.block_diag(*vectors)) if len(vectors) else None
        self.shape = (len(embedding.spans), table.shape[1])

    def forward(self, inputs: GraphInputs) -> Tensor:
        embeddings = self.lookup.look_up_embeddings(inputs.ids)
        if self.expand_numbers is not None:
            embeddings.append(self.expand_numbers(inputs.numbers))
        return concat_columns(embeddings).reshape(-1, *self.shape)
