"""Read the layers that all three libraries save in the same layout, under ctrserve's weight names."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ctrserve.common.errors import UserError, format_value
from ctrserve.models.architecture import Activation
from ctrserve.models.importers.checkpoint import Checkpoint

_ACTIVATIONS = {name.replace("-", ""): name for name in get_args(Activation)}
_ACTIVATIONS |= {"linear": "none", "identity": "none"}
_NORM_STATISTICS = ("running_mean", "running_var")


def parse_activation(name: str | None, setting: str) -> str:
    """Convert a library's activation name, such as "ReLU" or "LeakyReLU", to ctrserve's."""
    normalized = (name or "none").lower().replace("-", "").replace("_", "")
    if normalized not in _ACTIVATIONS:
        supported = ", ".join(get_args(Activation))
        raise UserError(
            f"{setting}: {format_value(name)} cannot be imported; supported activations: {supported}"
        )
    return str(_ACTIVATIONS[normalized])


def read_dense_layer(
    checkpoint: Checkpoint,
    shape: tuple[int | None, int],
    activation: str,
    *,
    linear_prefix: str,
    norm_prefix: str | None,
    activation_prefix: str,
) -> dict[str, Tensor]:
    """Read the state dict of a `Dense` layer of `shape`, (outputs, inputs), from the given modules."""
    weight = checkpoint.take_tensor(f"{linear_prefix}.weight", *shape)
    width = len(weight)
    layer = {
        "linear.weight": weight,
        "linear.bias": checkpoint.take_tensor(f"{linear_prefix}.bias", width),
    }

    def add_norm(target_prefix: str, source_prefix: str, *suffixes: str) -> None:
        layer.update(
            {
                f"{target_prefix}.{suffix}": checkpoint.take_tensor(
                    f"{source_prefix}.{suffix}", width
                )
                for suffix in suffixes
            }
        )
        layer[f"{target_prefix}.num_batches_tracked"] = torch.tensor(0)

    def read_per_unit(name: str) -> Tensor:
        is_shared = checkpoint.get_shape(name, None) == (1,)
        return checkpoint.take_tensor(name, 1 if is_shared else width).expand(width)

    if norm_prefix:
        add_norm("norm", norm_prefix, "weight", "bias", *_NORM_STATISTICS)
    if activation == "prelu":
        layer["activation.weight"] = read_per_unit(f"{activation_prefix}.weight")
    if activation in ("dice", "layer-dice"):
        layer["activation.alpha"] = read_per_unit(f"{activation_prefix}.alpha")
    if activation == "dice":
        add_norm("activation.norm", f"{activation_prefix}.bn", *_NORM_STATISTICS)
    return layer


def build_mix_layers(
    checkpoint: Checkpoint, width: int, layers: Sequence[Sequence[Tensor]]
) -> list[dict[str, Tensor]]:
    """Build DCN-Mix weights from each layer's U, V, C and bias. All layers share one gate."""
    expert_count = len(layers[0][0]) if layers else checkpoint.count_modules("crossnet.gating.{}.")
    gates = [
        checkpoint.take_tensor(f"crossnet.gating.{k}.weight", 1, width) for k in range(expert_count)
    ]
    return [
        {"U": U, "Vt": V.transpose(1, 2), "C": C, "w": torch.cat(gates), "b": b[:, 0]}
        for U, V, C, b in layers
    ]


def read_mix_tensors(
    checkpoint: Checkpoint, names: Sequence[str], *shape: Any, width: int, rank: int | None = None
) -> list[Tensor]:
    """Read U, V, C and the bias by `names`. `shape` is the shape of U without its last two axes."""
    U = checkpoint.take_tensor(names[0], *shape, width, rank)
    *leading_shape, expert_count, _, rank = U.shape
    return [
        U,
        checkpoint.take_tensor(names[1], *U.shape),
        checkpoint.take_tensor(names[2], *leading_shape, expert_count, rank, rank),
        checkpoint.take_tensor(names[3], *leading_shape, width, 1),
    ]
