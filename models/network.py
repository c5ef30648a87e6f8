"""The network of every model type: a sum of the terms that its architecture enables."""

import torch
from torch import Tensor, nn

from ctrserve.features.layout import Layout
from ctrserve.models.architecture import Architecture
from ctrserve.models.layers.cross import build_cross_layer
from ctrserve.models.layers.embedding import Embedding, LinearTerm
from ctrserve.models.layers.interactions import Cin, sum_pairwise_dots
from ctrserve.models.layers.mlp import Mlp


class Network(nn.Module):
    """`logit = bias + linear + fm + cin + cross + mlp`. An unused term's module is None."""

    def __init__(self, layout: Layout, architecture: Architecture) -> None:
        super().__init__()
        self.layout = layout
        self.architecture = architecture
        dim, scalar_count = architecture.embedding_dim, len(layout.scalars)
        self.bias = nn.Parameter(torch.zeros(()))
        self.linear = LinearTerm(layout) if architecture.has_linear else None
        self.embedding = None if architecture.kind == "lr" else Embedding(layout, dim)
        width = self.embedding.width if self.embedding else 0

        # For FM and CIN, each scalar is multiplied by a learned vector and appended to the fields.
        has_field_interactions = architecture.has_fm or architecture.has_cin
        self.scalar_vectors = (
            nn.Parameter(torch.randn(scalar_count, dim) / dim) if has_field_interactions else None
        )
        self.cin = Cin(len(layout.schema.features), architecture) if architecture.has_cin else None
        self.cin_head = _create_head(self.cin)

        depth = architecture.cross_layers if architecture.has_cross else 0
        self.cross = nn.ModuleList(build_cross_layer(width, architecture) for _ in range(depth))
        self.stacked = Mlp(width, architecture.stacked_widths, architecture) if depth else None
        self.cross_head = _create_head(self.stacked)

        widths = architecture.parallel_widths
        self.mlp = None if widths is None else Mlp(width, widths, architecture)
        self.mlp_head = _create_head(self.mlp)

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        """Return the logits, [rows], of encoded rows."""
        logit: Tensor = self.bias.expand(ids.shape[0])
        if self.linear is not None:
            logit = logit + self.linear(ids, numbers)
        if self.embedding is None:
            return logit
        x0, fields = self.embed_inputs(ids, numbers)
        if self.architecture.has_fm:
            logit = logit + sum_pairwise_dots(fields)
        if self.cin is not None:
            logit = logit + self.cin(fields) @ self.cin_head
        if self.stacked is not None:
            logit = logit + self.compute_cross_term(self.compute_cross_states(x0)[-1])
        if self.mlp is not None:
            logit = logit + self.mlp(x0) @ self.mlp_head
        return logit

    def embed_inputs(self, ids: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return x0, [rows, width], and the input of FM and CIN, [rows, fields, dim]."""
        assert self.embedding is not None
        fields, scalars = self.embedding(ids, numbers)
        x0 = torch.cat([fields.flatten(1), scalars], 1)
        if self.scalar_vectors is not None:
            fields = torch.cat([fields, scalars[:, :, None] * self.scalar_vectors], 1)
        return x0, fields

    def compute_cross_states(self, x0: Tensor) -> list[Tensor]:
        """Return `x0`, followed by the output of each cross layer."""
        states = [x0]
        for layer in self.cross:
            states.append(layer(x0, states[-1]))
        return states

    def compute_cross_term(self, cross_output: Tensor) -> Tensor:
        """Return the logit's cross term, [rows], from the output of the last cross layer."""
        assert self.stacked is not None
        term: Tensor = self.stacked(cross_output) @ self.cross_head
        return term


def _create_head(module: Cin | Mlp | None) -> nn.Parameter | None:
    if module is None:
        return None
    bound = module.width**-0.5
    return nn.Parameter(torch.empty(module.width).uniform_(-bound, bound))
