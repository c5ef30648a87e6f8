"""The reference model: 26 categorical features of 20,000 values, and 13 numeric ones.

Its weights are random, at the scales of a trained model. Time does not depend on their values.
`python -m benchmarks.reference VARIANT DIRECTORY` saves one as a run.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from msgspec.structs import replace
from torch import nn

from benchmarks.traffic import NUMBER_MEAN, NUMBER_STD, Row, Traffic
from ctrserve.features.encoder import UNKNOWN_COUNTS, Encoder
from ctrserve.features.layout import PADDING_ID, Tensors
from ctrserve.features.schema import RESERVED_ROWS, Categorical, Feature, Numeric, Schema
from ctrserve.features.vocabulary import Vocabulary, compute_category_keys
from ctrserve.models.architecture import Architecture
from ctrserve.models.network import Network
from ctrserve.models.run import Run, compute_torch_logits

# Spelled out, so that a change to training's defaults does not change what is measured.
_REFERENCE = Architecture(
    kind="dcn-v2",
    structure="parallel",
    embedding_dim=16,
    cross_layers=3,
    hidden=(400, 400, 400),
    batch_norm=True,
)
VARIANTS = {
    "dcn-v2": _REFERENCE,
    "dcn-v2-context": _REFERENCE,  # with `Traffic.context_names` declared as context
    "dcn": replace(_REFERENCE, kind="dcn"),
    "dcn-lowrank": replace(_REFERENCE, kind="dcn-lowrank", rank=64),
    "dcn-mix": replace(_REFERENCE, kind="dcn-mix", experts=4, rank=32, gate="softmax"),
    "xdeepfm": replace(_REFERENCE, kind="xdeepfm", cin=(128, 128), cin_activation="none"),
}
IGNORED = ("request_id", "position", "page", "experiment")
TRAFFIC = Traffic()

_SAMPLE_ROWS, _STATISTICS_ROWS = 2048, 256
_EMBEDDING_STD, _BIAS_STD = 0.2, 0.05
_MEAN_LOGIT = -1.0


def build_reference_run(variant: str = "dcn-v2", traffic: Traffic = TRAFFIC, seed: int = 0) -> Run:
    context = traffic.context_names if variant.endswith("-context") else []
    return build_random_run(
        VARIANTS[variant], traffic, build_reference_features(traffic, context), seed
    )


def build_reference_features(traffic: Traffic, context: Sequence[str] = ()) -> list[Feature]:
    size = RESERVED_ROWS + traffic.values
    return [
        Categorical(name=name, size=size, context=name in context)
        for name in traffic.categorical_names
    ] + [
        Numeric(
            name=name,
            fill=NUMBER_MEAN,
            shift=NUMBER_MEAN,
            scale=NUMBER_STD,
            context=name in context,
        )
        for name in traffic.numeric_names
    ]


def build_random_run(
    architecture: Architecture, traffic: Traffic, features: Sequence[Feature], seed: int = 0
) -> Run:
    schema = Schema(features=tuple(features), ignored=IGNORED)
    rows = RESERVED_ROWS + np.arange(traffic.values)
    known = {
        name: (compute_category_keys(pa.array(traffic.get_vocabulary(name))), rows)
        for name in traffic.categorical_names
    }
    encoder = Encoder(schema, Vocabulary.build(schema, known))
    sample = traffic.generate_rows(_SAMPLE_ROWS, seed)
    _check_ids_are_known(encoder, traffic, sample)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        network = Network(encoder.layout, architecture).eval()
        _randomize_weights(network)
        _fit_statistics(network, encoder.encode_features(sample[:_STATISTICS_ROWS]))
    return Run(encoder, network, sample)


def _check_ids_are_known(encoder: Encoder, traffic: Traffic, rows: list[Row]) -> None:
    """Look-ups that all miss would read one row of each table, and be too fast."""
    counts = encoder.make_counters()
    encoder.resolve_values(encoder.parser.parse_features(rows), counts)
    if counts[UNKNOWN_COUNTS].max() > (traffic.unknown_fraction + 0.1) * len(rows):
        raise RuntimeError("the encoder does not find the ids of the traffic")


def _randomize_weights(network: Network) -> None:
    """Replace weights that start near zero, which would hide bugs and understate the int8 error."""
    for name, weights in network.named_parameters():
        if name.endswith("table"):
            weights.normal_(std=_EMBEDDING_STD)[PADDING_ID] = 0
        elif name.endswith("norm.weight"):
            weights.uniform_(0.5, 1.5)
        elif name.endswith("_head"):
            weights.normal_(std=len(weights) ** -0.5)
        elif not weights.any():
            weights.normal_(std=_BIAS_STD)


def _fit_statistics(network: Network, tensors: Tensors) -> None:
    """Give batch-norm the statistics of these rows, and center their logits."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 1.0
            module.train()
    logits = compute_torch_logits(network, tensors)
    network.eval()
    network.bias.add_(_MEAN_LOGIT - float(logits.mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a reference model as a run.")
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    build_reference_run(options.variant).save(options.directory)


if __name__ == "__main__":
    main()
