"""The smaller architectures that the search evaluates."""

from typing import Any

from msgspec.structs import replace

from ctrserve.models.architecture import Architecture

# Each level: the size divisor of the interaction layers (cross, CIN or FM), the size divisor of the
# MLPs, and whether the interaction layers are merged into one. A divisor of 1 changes nothing.
_REDUCTION_LEVELS = (
    (1, 4, False),
    (4, 1, False),
    (2, 2, False),
    (4, 4, False),
    (8, 8, False),
    (4, 4, True),
    (8, 8, True),
    (16, 16, True),
    (32, 32, True),
)
_SMALL_SIZE_STEP = 4
_MATMUL_BLOCK_SIZE = 16  # matmul kernels process columns in blocks of this size


def list_smaller_architectures(original: Architecture, x0_width: int) -> list[Architecture]:
    """Return the distinct architectures that the reduction levels derive from `original`."""
    architectures = dict.fromkeys(
        replace(
            original,
            **_reduce_interactions(original, x0_width, interaction_divisor, merge_layers),
            **_reduce_mlps(original, mlp_divisor),
        )
        for interaction_divisor, mlp_divisor, merge_layers in _REDUCTION_LEVELS
    )
    return [architecture for architecture in architectures if architecture != original]


def _reduce_size(size: int, divisor: int) -> int:
    if divisor == 1:
        return size
    step = _MATMUL_BLOCK_SIZE if size / divisor >= _MATMUL_BLOCK_SIZE else _SMALL_SIZE_STEP
    return min(size, step * max(1, round(size / divisor / step)))


def _reduce_mlps(original: Architecture, divisor: int) -> dict[str, Any]:
    is_used = {
        "hidden": original.parallel_widths or (original.has_cross and original.stacked_widths),
        "stacked_hidden": original.has_cross and original.structure == "stacked-parallel",
    }
    return {
        name: tuple(_reduce_size(size, divisor) for size in getattr(original, name))
        for name in is_used
        if is_used[name]
    }


def _reduce_interactions(
    original: Architecture, x0_width: int, divisor: int, merge_layers: bool
) -> dict[str, Any]:
    if divisor == 1:
        return {}
    if original.kind == "fm":
        return {"embedding_dim": _reduce_size(original.embedding_dim, divisor)}
    if original.has_cin:
        return {"cin": _reduce_cin(original, divisor, merge_layers)}
    # The rank at which a low-rank layer has the original layer's FLOPs. Vector layers are cheaper
    # than any rank.
    break_even_ranks = {
        "dcn-v2": x0_width // 2,
        "dcn-lowrank": original.rank,
        "dcn-mix": original.rank * original.experts,
    }
    if original.kind not in break_even_ranks:
        return {}
    return {
        "kind": "dcn-lowrank",
        "rank": _reduce_size(max(1, min(break_even_ranks[original.kind], x0_width)), divisor),
        "cross_layers": 1 if merge_layers else original.cross_layers,
        "cross_bias": "inside",
    }


def _reduce_cin(original: Architecture, divisor: int, merge_layers: bool) -> tuple[int, ...]:
    sizes = original.cin[:1] if merge_layers else original.cin
    if original.cin_activation == "none" and len(sizes) <= 2:
        return sizes  # after folding, the cost of these layers does not depend on their sizes
    return tuple(_reduce_size(size, divisor) for size in sizes)


def describe_architecture(architecture: Architecture) -> str:
    """Describe the layer sizes that compression changes."""
    model_type, rank, components = architecture.kind, architecture.rank, []
    if model_type == "fm":
        components.append(f"embedding {architecture.embedding_dim}")
    if architecture.has_cross:
        layer_types = {"dcn": "vector", "dcn-v2": "full", "dcn-lowrank": f"rank {rank}"}
        layer_type = layer_types.get(model_type, f"{architecture.experts} experts of rank {rank}")
        components.append(f"cross {architecture.cross_layers} x {layer_type}")
    layer_sizes = {
        "CIN": architecture.cin if architecture.has_cin else None,
        "stacked MLP": architecture.stacked_widths if architecture.has_cross else None,
        "MLP": architecture.parallel_widths,
    }
    components += [
        f"{name} {'-'.join(map(str, sizes))}" for name, sizes in layer_sizes.items() if sizes
    ]
    return ", ".join(components) or model_type
