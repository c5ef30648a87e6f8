"""The `[model]` table of a config: which layers a network has, and their sizes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

ModelType = Literal[
    "lr", "fm", "dnn", "deepfm", "dcn", "dcn-v2", "dcn-lowrank", "dcn-mix", "cin", "xdeepfm"
]
ElementwiseActivation = Literal[
    "none", "relu", "leaky-relu", "prelu", "relu6", "elu", "selu", "celu", "gelu", "silu", "mish",
    "softplus", "softsign", "tanh", "sigmoid", "hardtanh", "hardswish", "hardsigmoid",
]  # fmt: skip
Activation = Literal[
    ElementwiseActivation, "softmax", "dice", "layer-dice"
]  # the last 3: MLPs only
PositiveInt = Annotated[int, Meta(ge=1)]


class Architecture(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: ModelType = "dcn-v2"
    structure: Literal["parallel", "stacked", "stacked-parallel", "cross-only"] = "parallel"
    embedding_dim: PositiveInt = 8
    cross_layers: PositiveInt = 2
    rank: PositiveInt = 32
    experts: PositiveInt = 4
    gate: Literal["softmax", "sigmoid", "constant"] = "softmax"
    mix_activation: Literal["tanh", "relu", "none"] = "tanh"
    mix_inner: bool = True
    cin: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] = (16, 16)
    cin_activation: ElementwiseActivation = "none"
    cin_split_half: bool = False
    hidden: tuple[PositiveInt, ...] = (64, 32)
    stacked_hidden: tuple[PositiveInt, ...] = (64, 32)
    batch_norm: bool = False
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    linear: bool = False  # add the `lr` term to a model type without one

    # Options required by imported models.
    cross_bias: Literal["inside", "outside"] = "inside"  # the product with x0; unused by `dcn`
    activation: Activation | tuple[Activation, ...] = "relu"  # for all MLP layers, or one per layer

    def __post_init__(self) -> None:
        depths = {len(self.parallel_widths or ()), len(self.stacked_widths)} - {0}
        if not isinstance(self.activation, str) and depths - {len(self.activation)}:
            raise ValueError(
                f"activation must have one entry for each hidden layer, got {len(self.activation)}"
                f" entries for MLP depths {sorted(depths)}"
            )

    @property
    def has_linear(self) -> bool:
        return self.linear or self.kind in ("lr", "fm", "deepfm", "xdeepfm")

    @property
    def has_fm(self) -> bool:
        return self.kind in ("fm", "deepfm")

    @property
    def has_cin(self) -> bool:
        return self.kind in ("cin", "xdeepfm")

    @property
    def has_cross(self) -> bool:
        return self.kind.startswith("dcn")

    @property
    def parallel_widths(self) -> tuple[int, ...] | None:
        """The layer widths of the MLP whose input is x0, or None if there is no such MLP."""
        if self.has_cross:
            return self.hidden if self.structure in ("parallel", "stacked-parallel") else None
        return self.hidden if self.kind in ("dnn", "deepfm", "xdeepfm") else None

    @property
    def stacked_widths(self) -> tuple[int, ...]:
        """The layer widths of the MLP whose input is the output of the last cross layer."""
        return {"stacked": self.hidden, "stacked-parallel": self.stacked_hidden}.get(
            self.structure, ()
        )
