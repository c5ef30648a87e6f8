"""Model diagnostics, readable without torch. Bundles store them, so the field names are fixed."""

from typing import Any

import msgspec

COLLAPSE_THRESHOLD = 0.9


class Spectrum(msgspec.Struct, kw_only=True):
    """A cross matrix: W, U Vᵀ, or an expert's U C Vᵀ. A very wide W has only its leading values."""

    layer: int
    expert: int | None = None
    width: int
    singular_values: list[float]
    rank_90: int | None  # the minimum rank with 90% of the squared norm, if the values reach that
    rank_90_on_rows: int | None = None  # the same for the variance of W x; None for an expert
    # In a user's own model, every weight matrix is listed, and `layer` is its number in the graph.
    name: str | None = None
    height: int | None = None  # its output count; `width` is its input count


class Pair(msgspec.Struct):
    first: str
    second: str
    strength: float


class Pairs(msgspec.Struct, kw_only=True):
    """`strengths[i][j]` is the standard deviation of the logit's i-j interaction term."""

    features: list[str]  # the most influential, where the model has many
    strengths: list[list[float]]
    strongest: list[Pair]
    rows: int


class Gate(msgspec.Struct, kw_only=True):
    """A mixture layer's gate weights, averaged over the sample rows."""

    layer: int
    shares: list[float]  # each expert's fraction of the total gate weight
    collapsed: bool  # one of several experts has at least `COLLAPSE_THRESHOLD`


class Diagnostics(msgspec.Struct, kw_only=True):
    architecture: dict[str, Any]
    trained_flops_per_row: int
    parameters_by_part: dict[str, int]
    cross_matrices: list[Spectrum]
    pairs: Pairs | None
    gates: list[Gate]
