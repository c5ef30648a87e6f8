"""PyTorch CPU settings for training steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MAX_SINGLE_THREAD_COST = 2**25  # batch size times parameter count


@contextmanager
def limit_threads(network: torch.nn.Module, batch_size: int) -> Iterator[None]:
    """Use one thread if a step is so small that thread synchronization would dominate it."""
    thread_count = torch.get_num_threads()
    step_cost = batch_size * sum(parameter.numel() for parameter in network.parameters())
    if thread_count == 1 or step_cost > _MAX_SINGLE_THREAD_COST:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Flush denormals to zero. L2 decay produces them, and CPU arithmetic on them is very slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
