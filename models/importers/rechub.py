"""Import torch-rechub's DCN and DCNv2."""

from pathlib import Path

import torch
from torch import Tensor

from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import ImportConfig
from ctrserve.models.importers.field_reader import (
    FieldReader,
    list_features,
    require_activation,
    require_saved_order,
)
from ctrserve.models.importers.fields import Field
from ctrserve.models.importers.layer_weights import (
    build_mix_layers,
    read_dense_layer,
    read_mix_tensors,
)
from ctrserve.models.importers.network_builder import NetworkBuilder

TABLE_PREFIX = "embedding.embed_dict."
MLP_NAMES = ("mlp", "parallel_dnn", "stacked_dnn")
_MODULES_PER_LAYER = 4  # Linear, BatchNorm1d, the activation, Dropout


def read_model(directory: Path, config: ImportConfig, checkpoint: Checkpoint) -> NetworkBuilder:
    builder = NetworkBuilder(_read_fields(directory, config, checkpoint), config)
    builder.add_cross(_read_cross_layers(checkpoint, builder.width), bias="outside")
    if name := next((name for name in MLP_NAMES if checkpoint.has_prefix(f"{name}.")), None):
        activation = require_activation(config.activation, "activation")
        activation = "layer-dice" if activation == "dice" else activation
        layers = _read_mlp_layers(checkpoint, name, builder.width, activation)
        builder.add_mlp("stacked" if name == "stacked_dnn" else "mlp", layers, [activation])
    builder.add_head(checkpoint.take_tensor("linear.fc.weight", 1, builder.head_width))
    builder.add_weight("bias", checkpoint.take_tensor("linear.fc.bias", 1)[0])
    return builder


def _read_fields(directory: Path, config: ImportConfig, checkpoint: Checkpoint) -> list[Field]:
    features = sorted(
        list_features(config, directory), key=lambda feature: feature.table_name is None
    )
    require_saved_order(
        checkpoint,
        TABLE_PREFIX,
        [feature.table_name for feature in features if feature.table_name == feature.name],
    )
    reader = FieldReader(directory)
    return [
        reader.read_field(
            feature,
            checkpoint.take_tensor(f"{TABLE_PREFIX}{feature.table_name}.weight", None, None),
        )
        if feature.table_name
        else reader.read_field(feature, torch.ones(1, 1))
        for feature in features
    ]


def _read_cross_layers(checkpoint: Checkpoint, width: int) -> list[dict[str, Tensor]]:
    if checkpoint.has_prefix("crossnet.gating."):
        layers: list[list[Tensor]] = []
        expert_count, rank = checkpoint.count_modules("crossnet.gating.{}."), None
        for depth in range(checkpoint.count_modules("crossnet.u_list.{}")):
            names = [f"crossnet.{name}.{depth}" for name in ("u_list", "v_list", "c_list", "bias")]
            layers.append(read_mix_tensors(checkpoint, names, expert_count, width=width, rank=rank))
            rank = layers[0][0].shape[2]
        return build_mix_layers(checkpoint, width, layers)
    if checkpoint.has_prefix("cn."):
        return [
            {
                "w": checkpoint.take_tensor(f"cn.w.{depth}.weight", 1, width)[0],
                "b": checkpoint.take_tensor(f"cn.b.{depth}", width),
            }
            for depth in range(checkpoint.count_modules("cn.w.{}."))
        ]
    return [
        {
            "W": checkpoint.take_tensor(f"crossnet.w.{depth}.weight", width, width),
            "b": checkpoint.take_tensor(f"crossnet.b.{depth}", width),
        }
        for depth in range(checkpoint.count_modules("crossnet.w.{}."))
    ]


def _read_mlp_layers(
    checkpoint: Checkpoint, name: str, input_width: int, activation: str
) -> list[dict[str, Tensor]]:
    layers, module_index = [], 0
    while module_index == 0 or checkpoint.has_prefix(f"{name}.mlp.{module_index}."):
        linear_prefix, norm_prefix, activation_prefix = (
            f"{name}.mlp.{module_index + i}" for i in range(3)
        )
        layers.append(
            read_dense_layer(
                checkpoint,
                (None, input_width),
                activation,
                linear_prefix=linear_prefix,
                norm_prefix=norm_prefix,
                activation_prefix=activation_prefix,
            )
        )
        input_width, module_index = (
            len(layers[-1]["linear.bias"]),
            module_index + _MODULES_PER_LAYER,
        )
    return layers
