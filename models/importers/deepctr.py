"""Import DeepCTR-Torch's DCN, DCNMix and xDeepFM."""

from pathlib import Path

import torch

from ctrserve.common.errors import UserError, format_suggestion, format_value
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import DeepCtrConfig
from ctrserve.models.importers.field_reader import (
    FieldReader,
    ListedFeature,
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

TABLE_PREFIX, LINEAR_TABLE_PREFIX = "embedding_dict.", "linear_model.embedding_dict."


def read_model(directory: Path, config: DeepCtrConfig, checkpoint: Checkpoint) -> NetworkBuilder:
    builder = NetworkBuilder(_read_fields(directory, config, checkpoint), config)
    if checkpoint.has_prefix("crossnet."):
        _add_cross(builder, checkpoint)
    if checkpoint.has_prefix("dnn."):
        _add_mlp(builder, checkpoint, require_activation(config.activation, "activation"))
    if builder.head_width:
        builder.add_head(checkpoint.take_tensor("dnn_linear.weight", 1, builder.head_width))
    if checkpoint.has_prefix("cin."):
        _add_cin(builder, checkpoint, require_activation(config.cin_activation, "cin_activation"))
    builder.add_weight("bias", checkpoint.take_tensor("out.bias", 1)[0])
    return builder


def _read_fields(directory: Path, config: DeepCtrConfig, checkpoint: Checkpoint) -> list[Field]:
    features = list_features(config, directory)
    dnn_features, linear_features = (
        _select_features(features, config.dnn_features),
        _select_features(features, config.linear_features),
    )
    require_saved_order(checkpoint, TABLE_PREFIX, [feature.table_name for feature in dnn_features])
    numeric_names = [feature.name for feature in linear_features if feature.table_name is None]
    numeric_weights = (
        checkpoint.take_tensor("linear_model.weight", len(numeric_names), 1)
        if numeric_names
        else torch.empty(0)
    )

    reader, fields = FieldReader(directory), []
    for feature in dnn_features + [feature for feature in features if feature not in dnn_features]:
        table = linear_table = None
        if feature in dnn_features and feature.table_name is None:
            table = torch.ones(1, 1)
        elif feature in dnn_features:
            table = checkpoint.take_tensor(f"{TABLE_PREFIX}{feature.table_name}.weight", None, None)
        if feature.name in numeric_names:
            linear_table = numeric_weights[numeric_names.index(feature.name)][None]
        elif feature in linear_features:
            row_count = None if table is None else len(table)
            linear_table = checkpoint.take_tensor(
                f"{LINEAR_TABLE_PREFIX}{feature.table_name}.weight", row_count, 1
            )
        if table is None and linear_table is None:
            raise UserError(
                f"{format_value(feature.name)} is in neither linear_features nor dnn_features"
            )
        fields.append(reader.read_field(feature, table, linear_table))
    return fields


def _select_features(
    features: list[ListedFeature], names: tuple[str, ...] | None
) -> list[ListedFeature]:
    """Select the features in `names`, in the library's order: single-valued, lists, then numeric."""
    features_by_name = {feature.name: feature for feature in features}
    for name in set(names or ()) - set(features_by_name):
        raise UserError(
            f"import.toml lists no feature {format_value(name)}"
            f"{format_suggestion(name, features_by_name)}"
        )
    selected = features if names is None else [features_by_name[name] for name in names]
    return sorted(
        selected,
        key=lambda feature: (feature.table_name is None, feature.is_list),
    )


def _add_cross(builder: NetworkBuilder, checkpoint: Checkpoint) -> None:
    width = builder.width
    if checkpoint.has_prefix("crossnet.gating."):
        names = [f"crossnet.{name}" for name in ("U_list", "V_list", "C_list", "bias")]
        tensors = read_mix_tensors(checkpoint, names, None, None, width=width)
        layers = build_mix_layers(checkpoint, width, list(zip(*tensors, strict=True)))
    else:
        is_vector = checkpoint.get_shape("crossnet.kernels", None, width, None)[2] == 1
        kernels = checkpoint.take_tensor("crossnet.kernels", None, width, 1 if is_vector else width)
        biases = checkpoint.take_tensor("crossnet.bias", len(kernels), width, 1)
        layers = [
            {"w": kernel[:, 0], "b": b[:, 0]} if is_vector else {"W": kernel, "b": b[:, 0]}
            for kernel, b in zip(kernels, biases, strict=True)
        ]
    if layers:  # with cross_num=0 the head reads only the MLP output
        builder.add_cross(layers)


def _add_mlp(builder: NetworkBuilder, checkpoint: Checkpoint, activation: str) -> None:
    layers, input_width = [], builder.width
    for depth in range(checkpoint.count_modules("dnn.linears.{}.")):
        layers.append(
            read_dense_layer(
                checkpoint,
                (None, input_width),
                activation,
                linear_prefix=f"dnn.linears.{depth}",
                norm_prefix=f"dnn.bn.{depth}" if checkpoint.has_prefix("dnn.bn.") else None,
                activation_prefix=f"dnn.activation_layers.{depth}",
            )
        )
        input_width = len(layers[-1]["linear.bias"])
    builder.add_mlp("mlp", layers, [activation] * len(layers))


def _add_cin(builder: NetworkBuilder, checkpoint: Checkpoint, activation: str) -> None:
    names = [f"cin.conv1ds.{i}" for i in range(max(checkpoint.count_modules("cin.conv1ds.{}."), 1))]
    sizes = [checkpoint.get_shape(f"{name}.weight", None, None, 1)[0] for name in names]
    head = checkpoint.take_tensor("cin_linear.weight", 1, None)
    split_half = head.shape[1] < sum(sizes)
    forwarded_sizes = [size // 2 if split_half else size for size in sizes[:-1]]
    checkpoint.get_shape("cin_linear.weight", 1, sum(forwarded_sizes) + sizes[-1])
    field_count = builder.cin_field_count
    layers = [
        (
            checkpoint.take_tensor(f"{name}.weight", size, input_size * field_count, 1).reshape(
                size, input_size, field_count
            ),
            checkpoint.take_tensor(f"{name}.bias", size),
        )
        for name, size, input_size in zip(
            names, sizes, [field_count, *forwarded_sizes], strict=True
        )
    ]
    builder.add_cin(layers, head, cin_activation=activation, cin_split_half=split_half)
    if activation == "prelu":
        builder.add_weight("cin.g.weight", checkpoint.take_tensor("cin.activation.weight", 1))
