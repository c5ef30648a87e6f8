"""The embedding layer, and the linear term, which is an embedding of dimension 1."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctrserve.features.layout import PADDING_ID, Layout, make_consecutive_slices

# With a much smaller value, regularization zeroes the embeddings before a pure interaction is learned.
_INITIAL_STD = 0.02


def pool_embeddings(vectors: Tensor, ids: Tensor, pooling: str) -> Tensor:
    """Reduce [items, rows, dim] to [rows, dim], ignoring padding. An empty list yields zeros.

    `ids` is [rows, items]. ONNX Runtime reduces a first or last axis faster than a middle one.
    """
    if pooling == "sum":
        return vectors.sum(0)
    item_count = (ids > PADDING_ID).to(vectors.dtype).sum(1, keepdim=True)
    if pooling == "mean":
        return vectors.sum(0) / item_count.clamp(min=1)
    mask = (ids.T > PADDING_ID).unsqueeze(2)
    maximum = torch.where(mask, vectors, torch.finfo(torch.float32).min).amax(0)
    return maximum * item_count.clamp(max=1)


class Embedding(nn.Module):
    """One vector for each *field*: single-valued features, list features, then embedded numbers.

    `spans` maps each feature to its slice of x0, the concatenation of the fields and the scalars.
    """

    def __init__(self, layout: Layout, dim: int) -> None:
        super().__init__()
        self.layout = layout
        self.table = nn.Parameter(torch.empty(layout.table_size, dim).normal_(std=_INITIAL_STD))
        self.table.data[PADDING_ID] = 0
        self.number_vectors = nn.Parameter(torch.randn(len(layout.embedded_numbers), dim) / dim)
        fields = [*layout.single_features, *layout.list_features, *layout.embedded_numbers]
        self.field_count = len(fields)
        self.spans = make_consecutive_slices(
            {field.name: dim for field in fields} | {scalar.name: 1 for scalar in layout.scalars}
        )
        self.width = dim * len(fields) + len(layout.scalars)

    def forward(self, ids: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fields, [rows, fields, dim], and the scalars, [rows, scalars]."""
        layout = self.layout
        vectors = functional.embedding(ids, self.table, padding_idx=PADDING_ID)
        field_groups = [vectors[:, : len(layout.single_features)]]
        for feature in layout.list_features:
            columns = layout.id_slots[feature.name]
            items = vectors[:, columns].transpose(0, 1)
            field_groups.append(
                pool_embeddings(items, ids[:, columns], feature.pooling).unsqueeze(1)
            )
        embedded_count = len(layout.embedded_numbers)
        field_groups.append(numbers[:, :embedded_count, None] * self.number_vectors)
        return torch.cat(field_groups, 1), numbers[:, embedded_count:]


class LinearTerm(nn.Module):
    """One weight per category, pooled like the embeddings, and w·value per numeric feature."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.embedding = Embedding(layout, 1)
        self.scalar_weights = nn.Parameter(torch.zeros(len(layout.scalars)))
        nn.init.zeros_(self.embedding.number_vectors)

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        fields, scalars = self.embedding(ids, numbers)
        logit: Tensor = fields.sum((1, 2)) + scalars @ self.scalar_weights
        return logit
