"""A reference run as its user would write it in PyTorch, and its baseline export, which peers run."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ctrserve.features.layout import Layout, Tensors
from ctrserve.features.schema import CategoryList
from ctrserve.models.layers.cross import LowRankCross, MatrixCross, MixCross, VectorCross
from ctrserve.models.layers.embedding import Embedding, pool_embeddings
from ctrserve.models.network import Network


def _make_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


class _Tables(nn.ModuleList):
    def __init__(self, joint: Embedding) -> None:
        super().__init__()
        self.layout = joint.layout
        for feature in self.layout.single_features + self.layout.list_features:
            part = joint.table[self.layout.table_rows[feature.name]].detach().clone()
            if isinstance(feature, CategoryList):  # row 0 pads the list
                part = nn.functional.pad(part, (0, 0, 1, 0))
            self.append(nn.Embedding.from_pretrained(part))

    def forward(self, ids: Tensor) -> Tensor:
        vectors = []
        features = self.layout.single_features + self.layout.list_features
        for feature, table in zip(features, self, strict=True):
            slots = self.layout.id_slots[feature.name]
            if isinstance(feature, CategoryList):
                items = ids[:, slots]
                vectors.append(pool_embeddings(table(items.T), items, feature.pooling))
            else:
                vectors.append(table(ids[:, slots.start]))
        return torch.cat(vectors, 1)


class _Cross(nn.Module):
    def __init__(self, project: nn.Module, outer_bias: Tensor | None = None) -> None:
        super().__init__()
        self.project, self.outer_bias = project, outer_bias

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        crossed: Tensor = x0 * self.project(x) + x
        return crossed if self.outer_bias is None else crossed + self.outer_bias


class _Mix(nn.Module):
    def __init__(self, layer: MixCross) -> None:
        super().__init__()
        assert layer.C is not None
        assert layer.w is not None
        self.gate = _make_linear(layer.w)
        self.experts = nn.ModuleList(
            nn.Sequential(
                _make_linear(vt), nn.Tanh(), _make_linear(c), nn.Tanh(), _make_linear(u, layer.b)
            )
            for vt, c, u in zip(layer.Vt, layer.C, layer.U, strict=True)
        )

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        outputs = torch.stack([x0 * expert(x) for expert in self.experts], 2)
        mixed: Tensor = outputs @ self.gate(x).softmax(1).unsqueeze(2)
        return mixed.squeeze(2) + x


def _convert_cross_layer(layer: nn.Module) -> nn.Module:
    match layer:
        case VectorCross():
            return _Cross(_make_linear(layer.w[None]), layer.b)
        case MatrixCross():
            return _Cross(_make_linear(layer.W, layer.b))
        case LowRankCross():
            return _Cross(nn.Sequential(_make_linear(layer.Vt), _make_linear(layer.U, layer.b)))
        case MixCross():
            return _Mix(layer)
    raise TypeError(f"not a cross layer: {layer}")


class BaselineDcn(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        assert network.embedding is not None
        assert network.cross_head is not None
        assert network.mlp is not None
        assert network.mlp_head is not None
        self.tables = _Tables(network.embedding)
        self.cross = nn.ModuleList(_convert_cross_layer(layer) for layer in network.cross)
        self.mlp = network.mlp
        head = torch.cat([network.cross_head, network.mlp_head])
        self.head = _make_linear(head[None], network.bias[None])

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        x = x0 = torch.cat([self.tables(ids), numbers], 1)
        for layer in self.cross:
            x = layer(x0, x)
        return torch.sigmoid(self.head(torch.cat([x, self.mlp(x0)], 1))).squeeze(1)


class BaselineXDeepFm(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        assert network.embedding is not None
        assert network.scalar_vectors is not None
        assert network.linear is not None
        assert network.cin is not None
        assert network.cin_head is not None
        assert network.mlp is not None
        assert network.mlp_head is not None
        self.tables = _Tables(network.embedding)
        self.number_vectors = network.scalar_vectors
        self.id_weights = _Tables(network.linear.embedding)
        self.number_weights = _make_linear(network.linear.scalar_weights[None])
        self.cin = nn.ModuleList()
        for layer in network.cin.layers:
            weights = layer.state_dict()
            convolution = nn.Conv1d(weights["weight"].shape[1], len(weights["bias"]), 1)
            convolution.load_state_dict(weights | {"weight": weights["weight"][:, :, None]})
            self.cin.append(convolution)
        self.mlp = network.mlp
        head = torch.cat([network.cin_head, network.mlp_head])
        self.head = _make_linear(head[None], network.bias[None])

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        embedded = self.tables(ids)
        id_fields = embedded.unflatten(1, (len(self.tables), -1))
        x = fields = torch.cat([id_fields, numbers[:, :, None] * self.number_vectors], 1)
        parts = []
        for convolution in self.cin:
            x = convolution((x[:, :, None] * fields[:, None]).flatten(1, 2))
            parts.append(x.sum(2))
        parts.append(self.mlp(torch.cat([embedded, numbers], 1)))
        linear = self.id_weights(ids).sum(1, keepdim=True) + self.number_weights(numbers)
        return torch.sigmoid(self.head(torch.cat(parts, 1)) + linear).squeeze(1)


def build_baseline_inputs(
    layout: Layout, tensors: Tensors
) -> dict[str, NDArray[np.int64 | np.float32]]:
    """Encoded rows as the baseline export takes them: each id counts within its own table."""
    table_offsets = np.empty(layout.id_width, np.int64)
    for feature in layout.single_features + layout.list_features:
        first_row = layout.table_rows[feature.name].start - isinstance(feature, CategoryList)
        table_offsets[layout.id_slots[feature.name]] = first_row
    return {"ids": np.maximum(tensors.ids - table_offsets, 0), "numbers": tensors.numbers}


def export_baseline(network: Network, path: Path) -> None:
    """Write one ONNX file that maps `ids` and `numbers` to `score`."""
    model = BaselineXDeepFm(network) if network.architecture.has_cin else BaselineDcn(network)
    layout = network.layout
    example = (
        torch.zeros(4, layout.id_width, dtype=torch.int64),
        torch.zeros(4, layout.number_width),
    )
    rows = {0: torch.export.Dim("rows")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            example,
            path,
            input_names=["ids", "numbers"],
            output_names=["score"],
            dynamic_shapes=(rows, rows),
            external_data=False,
            verbose=False,
        )
