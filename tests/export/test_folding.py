"""Each rewrite preserves the trained network's logits. Tracing is tested in test_export."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from ctrserve.export.flops import count_flops_per_row
from ctrserve.export.folding.network import FoldedNetwork, fold_network
from ctrserve.features.schema import Categorical, Numeric
from ctrserve.models.architecture import ModelType
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.context_groups import ContextGroups
from tests.support.ads import CONTEXT, FEATURES, make_ad_rows, make_ad_run


def expand_grid(**choices):
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


STRUCTURES = ["parallel", "stacked", "stacked-parallel", "cross-only"]
ARCHITECTURES = [
    *expand_grid(kind=get_args(ModelType), batch_norm=[True, False], linear=[True, False]),
    *expand_grid(
        kind=["dcn", "dcn-v2", "dcn-lowrank", "dcn-mix"],
        structure=STRUCTURES,
        cross_layers=[1, 2, 4],
        cross_bias=["inside", "outside"],
    ),
    *expand_grid(
        kind=["dcn-mix"],
        gate=["softmax", "sigmoid", "constant"],
        mix_activation=["tanh", "relu", "none"],
        mix_inner=[True, False],
        experts=[1, 3],
    ),
    *expand_grid(
        kind=["cin"],
        cin=[(4,), (6, 3), (4, 6, 2), (2, 4, 6, 5)],
        cin_activation=["none", "relu"],
        cin_split_half=[True, False],
    ),
    *expand_grid(kind=["dnn", "dcn-v2"], hidden=[(), (5,)], activation=["tanh", "prelu", "dice"]),
]


def make_grouped_rows(features=FEATURES):
    """Return groups of one to four rows with equal context. Some contexts recur later."""
    rows = make_ad_rows(24, features=features)
    context_indices = [0, 0, 0, 0, 1, 2, 2, 0, 3, 3, 3, 4] * 2
    context_columns = [f.column for f in features if f.context]
    return [
        row | {name: rows[index][name] for name in context_columns}
        for row, index in zip(rows, context_indices, strict=True)
    ]


def assert_same_logits(run, shared_features):
    tensors = run.encoder.encode_features(make_grouped_rows(run.encoder.schema.features))
    inputs = [
        *tensors,
        *(
            ContextGroups(run.encoder.layout).find_groups(tensors).values()
            if shared_features
            else ()
        ),
    ]
    with torch.no_grad():
        actual = FoldedNetwork(run.network, shared_features).eval()(*map(torch.from_numpy, inputs))
    expected = compute_torch_logits(run.network, tensors)
    assert expected.std() > 0.005
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    "architecture", ARCHITECTURES, ids=lambda a: "-".join(map(str, a.values()))
)
def test_folding_preserves_logits(architecture):
    run = make_ad_run(sample_rows=1, **architecture)
    assert_same_logits(run, shared_features=())
    assert_same_logits(run, shared_features=CONTEXT)


@pytest.mark.parametrize("model_type", ["lr", "dcn", "dcn-v2", "xdeepfm", "deepfm"])
@pytest.mark.parametrize("names", [["user"], ["price"], ["age"], ["tags"], ["price", "age", "ad"]])
def test_folding_supports_feature_subsets(model_type, names):
    features = [f for f in FEATURES if f.name in names]
    assert_same_logits(make_ad_run(features=features, kind=model_type), shared_features=())


def test_find_groups_merges_consecutive_equal_contexts():
    run = make_ad_run()
    groups = ContextGroups(run.encoder.layout).find_groups(
        run.encoder.encode_features(make_grouped_rows()[:12])
    )
    assert groups["first_rows"].tolist() == [0, 4, 5, 7, 8, 11]
    assert groups["group"].tolist() == [0, 0, 0, 0, 1, 2, 2, 3, 4, 4, 4, 5]


def test_context_sharing_requires_minimum_flops_saving():
    wide_architecture = {"embedding_dim": 32, "hidden": (256,)}
    assert fold_network(make_ad_run(**wide_architecture).network).shares_context
    assert not fold_network(make_ad_run().network).shares_context
    for is_context in (True, False):
        features = [replace(feature, context=is_context) for feature in FEATURES]
        assert not fold_network(
            make_ad_run(features=features, **wide_architecture).network
        ).shares_context


def test_cin_folding_removes_most_flops_only_without_activation():
    features = [Categorical(name=f"c{i}", size=5) for i in range(19)] + [Numeric(name="price")]

    def compute_flops_ratio(activation):
        run = make_ad_run(features=features, kind="cin", cin=(64, 64), cin_activation=activation)
        layout = run.encoder.layout
        folded_flops = count_flops_per_row(fold_network(run.network), layout)
        return folded_flops / count_flops_per_row(run.network, layout)

    assert compute_flops_ratio("none") < 0.04
    assert 0.8 < compute_flops_ratio("relu") < 0.95
