"""Import the DCN, DCNv2 and xDeepFM of FuxiCTR's model zoo."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Literal

import msgspec
from torch import Tensor

from ctrserve.common.errors import UserError
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import FuxiCtrSettings
from ctrserve.models.importers.fuxictr.experiment import ModelConfig, read_experiment
from ctrserve.models.importers.fuxictr.fields import FeatureReader
from ctrserve.models.importers.layer_weights import (
    build_mix_layers,
    parse_activation,
    read_dense_layer,
    read_mix_tensors,
)
from ctrserve.models.importers.network_builder import NetworkBuilder


def read_model(
    directory: Path, settings: FuxiCtrSettings, checkpoint: Checkpoint
) -> NetworkBuilder:
    experiment = read_experiment(directory, Path(checkpoint.name).stem)
    fields = [
        field
        for name, spec in experiment.specs.items()
        if spec.type != "meta"
        for field in FeatureReader(
            name, experiment, checkpoint, precomputed=name in settings.precomputed
        ).read_fields()
    ]
    settings = msgspec.structs.replace(
        settings,
        label=settings.label or next(iter(experiment.labels), None),
        ignored=(*settings.ignored, *experiment.labels, *experiment.columns),
    )
    builder = NetworkBuilder(fields, settings)
    add_layers = _add_xdeepfm if experiment.config.model == "xDeepFM" else _add_dcn
    add_layers(builder, experiment.config, checkpoint)
    return builder


def _add_dcn(builder: NetworkBuilder, config: ModelConfig, checkpoint: Checkpoint) -> None:
    builder.add_cross(_read_cross_layers(config, checkpoint, builder.width))
    if config.model == "DCN":
        _add_mlp(builder, "mlp", config, checkpoint, "dnn", config.dnn_hidden_units or ())
    if config.model == "DCNv2" and "stacked" in config.model_structure:
        widths = config.stacked_dnn_hidden_units or ()
        _add_mlp(builder, "stacked", config, checkpoint, "stacked_dnn", widths)
    if config.model == "DCNv2" and "parallel" in config.model_structure:
        widths = config.parallel_dnn_hidden_units or ()
        _add_mlp(builder, "mlp", config, checkpoint, "parallel_dnn", widths)
    builder.add_head(checkpoint.take_tensor("fc.weight", 1, builder.head_width))
    builder.add_weight("bias", checkpoint.take_tensor("fc.bias", 1)[0])


def _add_xdeepfm(builder: NetworkBuilder, config: ModelConfig, checkpoint: Checkpoint) -> None:
    bias = checkpoint.take_tensor("cin.fc.bias", 1)[0]
    widths = [64, 64, 64] if config.dnn_hidden_units is msgspec.UNSET else config.dnn_hidden_units
    if widths:
        head_prefix = _add_mlp(builder, "mlp", config, checkpoint, "dnn", widths)
        builder.add_head(checkpoint.take_tensor(f"{head_prefix}.weight", 1, builder.head_width))
        bias = bias + checkpoint.take_tensor(f"{head_prefix}.bias", 1)[0]
    builder.add_weight("bias", bias)

    layers = []
    field_count = input_size = builder.cin_field_count
    for depth, size in enumerate(config.cin_hidden_units, 1):
        prefix = f"cin.cin_layer.layer_{depth}"
        weight = checkpoint.take_tensor(
            f"{prefix}.weight", size, field_count * input_size, 1
        ).reshape(size, field_count, input_size)
        layers.append((weight.transpose(1, 2), checkpoint.take_tensor(f"{prefix}.bias", size)))
        input_size = size
    builder.add_cin(
        layers, checkpoint.take_tensor("cin.fc.weight", 1, sum(config.cin_hidden_units))
    )


def _read_cross_layers(
    config: ModelConfig, checkpoint: Checkpoint, width: int
) -> list[dict[str, Tensor]]:
    depths, take_tensor = range(config.num_cross_layers), checkpoint.take_tensor
    if config.model == "DCN":
        prefixes = (f"crossnet.cross_net.{depth}" for depth in depths)
        return [
            {
                "w": take_tensor(f"{prefix}.weight.weight", 1, width)[0],
                "b": take_tensor(f"{prefix}.bias", width),
            }
            for prefix in prefixes
        ]
    if not config.use_low_rank_mixture:
        prefixes = (f"crossnet.cross_layers.{depth}" for depth in depths)
        return [
            {
                "W": take_tensor(f"{prefix}.weight", width, width),
                "b": take_tensor(f"{prefix}.bias", width),
            }
            for prefix in prefixes
        ]
    layers = []
    for depth in depths:
        names = [
            f"crossnet.{tensor_name}.{depth}"
            for tensor_name in ("U_list", "V_list", "C_list", "bias")
        ]
        layers.append(
            read_mix_tensors(
                checkpoint, names, config.num_experts, width=width, rank=config.low_rank
            )
        )
    return build_mix_layers(checkpoint, width, layers)


def _add_mlp(
    builder: NetworkBuilder,
    component: Literal["stacked", "mlp"],
    config: ModelConfig,
    checkpoint: Checkpoint,
    name: str,
    widths: Sequence[int],
) -> str:
    """Add MLP `name` and return the next module's name. Disabled modules take no index."""
    activation_names, dropout_rates = config.dnn_activations, config.net_dropout
    activation_names = (
        activation_names if isinstance(activation_names, list) else [activation_names] * len(widths)
    )
    dropout_rates = (
        dropout_rates if isinstance(dropout_rates, list) else [dropout_rates] * len(widths)
    )
    if min(len(activation_names), len(dropout_rates)) < len(widths):
        raise UserError(f"dnn_activations and net_dropout need a value for each layer of {name}")
    module_names = (f"{name}.mlp.{i}" for i in count())
    layers, activations = [], []
    for width, input_width, activation, dropout_rate in zip(
        widths, [builder.width, *widths], activation_names, dropout_rates, strict=False
    ):
        activations.append(parse_activation(activation, "dnn_activations"))
        layers.append(
            read_dense_layer(
                checkpoint,
                (width, input_width),
                activations[-1],
                linear_prefix=next(module_names),
                norm_prefix=next(module_names) if config.batch_norm else None,
                activation_prefix=next(module_names) if activation else "",
            )
        )
        if dropout_rate > 0:
            next(module_names)
    builder.add_mlp(component, layers, activations)
    return next(module_names)
