"""Count the floating-point operations that a module performs per row."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ctrserve.features.layout import Layout

_aten = torch.ops.aten


def build_example_inputs(layout: Layout, row_count: int, *, grouped: bool) -> dict[str, Tensor]:
    """Return valid inputs by name, in graph order. Each id is its feature's first table row."""
    ids = torch.zeros((row_count, layout.id_width), dtype=torch.int64)
    for name, slot in layout.id_slots.items():
        ids[:, slot] = layout.table_rows[name].start
    inputs = {"ids": ids, "numbers": torch.zeros(row_count, layout.number_width)}
    if grouped:
        group = torch.arange(row_count) // 2
        inputs |= {"first_rows": 2 * group.unique(), "group": group}
    return inputs


def _count_elementwise_flops(*_shapes: Any, out_shape: torch.Size, **_options: Any) -> int:
    return math.prod(out_shape)


def _count_reduction_flops(input_shape: torch.Size, *_shapes: Any, **_options: Any) -> int:
    return math.prod(input_shape)


def _count_multiply_add_flops(input_shape: torch.Size, *_shapes: Any, **_options: Any) -> int:
    return 2 * math.prod(input_shape)


def count_flops_per_row(module: nn.Module, layout: Layout, *, grouped: bool = False) -> int:
    """Count multiplications and additions, excluding activations, for a batch of one row."""
    formulas = {
        _aten.add: _count_elementwise_flops,
        _aten.mul: _count_elementwise_flops,
        _aten.sum: _count_reduction_flops,
        _aten.addcmul: _count_multiply_add_flops,
        _aten.mv: _count_multiply_add_flops,
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        module(*build_example_inputs(layout, 1, grouped=grouped).values())
    return int(counter.get_total_flops())
