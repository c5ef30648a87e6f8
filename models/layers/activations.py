"""Activation functions by name, each with PyTorch's default settings."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Dice(nn.Module):
    """`x (p + alpha (1 - p))`, where p is the sigmoid of x, batch-normalized."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=1e-9, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        p = torch.sigmoid(self.norm(x))
        return x * (p + self.alpha * (1 - p))


class LayerDice(nn.Module):
    """torch-rechub's Dice: x is centered within each row and divided by its L2 norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.epsilon = 1e-3 * width
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(1, keepdim=True)
        p = torch.sigmoid(centered / (centered.square().sum(1, keepdim=True) + self.epsilon).sqrt())
        return x * (p + self.alpha * (1 - p))


_PARAMETER_FREE: dict[str, Callable[[], nn.Module]] = {
    "none": nn.Identity,
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "relu6": nn.ReLU6,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "celu": nn.CELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "hardtanh": nn.Hardtanh,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "softmax": lambda: nn.Softmax(1),
}
_PARAMETRIC: dict[str, Callable[[int], nn.Module]] = {
    "prelu": nn.PReLU,
    "dice": Dice,
    "layer-dice": LayerDice,
}


def build_activation(name: str, width: int = 1) -> nn.Module:
    """Build the activation `name`. A parametric one has a parameter for each of `width` units."""
    return _PARAMETRIC[name](width) if name in _PARAMETRIC else _PARAMETER_FREE[name]()
