from itertools import combinations

import numpy as np
import pytest
import torch

from ctrserve import train
from ctrserve.data.synthetic_log import INTERACTION_PAIRS, build_demo_config, write_demo_log
from ctrserve.export.inspection.formatting import describe_gates
from ctrserve.features.schema import Categorical, Numeric
from ctrserve.models import diagnostics
from ctrserve.models.interaction_strength import MAX_FEATURES
from ctrserve.models.training.loop import TrainingBatch, TrainingLoop
from tests.support.ads import make_ad_run


def compute_run_diagnostics(run):
    return diagnostics.compute_diagnostics(
        run.network, run.encoder.encode_features(run.sample), flops_per_row=1000
    )


def estimate_reference_strength(run, first, second):
    """Estimate the pair's strength from second differences of the logits of raw rows."""
    rows, source_rows = run.sample, run.sample[1:] + run.sample[:1]

    def compute_logits(*names):
        perturbed_rows = [
            row | {name: source_row[name] for name in names}
            for row, source_row in zip(rows, source_rows, strict=True)
        ]
        return run.compute_logits(run.encoder.encode_features(perturbed_rows))

    return np.sqrt(
        np.mean(
            (
                compute_logits(first, second)
                - compute_logits(first)
                - compute_logits(second)
                + compute_logits()
            )
            ** 2
        )
        / 4
    )


def get_strength(pairs, first, second):
    return pairs.strengths[pairs.features.index(first)][pairs.features.index(second)]


@pytest.mark.parametrize("model_type", ["fm", "cin", "dcn", "dcn-v2", "dcn-lowrank", "dcn-mix"])
def test_pair_strengths_match_second_differences(model_type):
    run = make_ad_run(kind=model_type, structure="cross-only", cross_layers=2, sample_rows=512)
    pairs = compute_run_diagnostics(run).pairs
    for pair in combinations(["user", "ad", "interests", "age", "slot", "tags"], 2):
        assert get_strength(pairs, *pair) == pytest.approx(
            estimate_reference_strength(run, *pair), rel=0.3
        )


def test_mlp_has_interactions_only_with_nonlinear_activation():
    nonlinear, linear = (
        compute_run_diagnostics(make_ad_run(kind="dnn", activation=name)).pairs
        for name in ("relu", "none")
    )
    assert linear.strongest[0].strength < 1e-6 < 1e-3 < nonlinear.strongest[0].strength
    assert compute_run_diagnostics(make_ad_run(kind="lr")).pairs is None


def test_pair_strengths_are_invariant_to_embedding_scale():
    run = make_ad_run(kind="dnn")
    expected, embedding = compute_run_diagnostics(run).pairs, run.network.embedding
    embedding.table.data[run.encoder.layout.table_rows["user"]] *= 64
    run.network.mlp[0].linear.weight.data[:, embedding.spans["user"]] /= 64
    np.testing.assert_allclose(
        compute_run_diagnostics(run).pairs.strengths, expected.strengths, rtol=1e-3
    )


def test_strongest_pairs_match_synthetic_log_interactions(tmp_path):
    write_demo_log(tmp_path / "log.csv")
    config = build_demo_config() | {"training": {"refit": False, "epochs": 6}}
    strongest = compute_run_diagnostics(
        train(tmp_path / "log.csv", tmp_path / "run", config=config)
    ).pairs.strongest
    assert {(pair.first, pair.second) for pair in strongest[:3]} == set(INTERACTION_PAIRS)
    assert strongest[2].strength > 2 * strongest[3].strength


def test_wide_model_reports_top_features_and_leading_singular_values(monkeypatch):
    monkeypatch.setattr(diagnostics, "_MAX_FULL_SVD_WIDTH", 160)
    unused_features = [Categorical(name=f"unused{index}", size=6) for index in range(100)]
    features = [*unused_features, Categorical(name="user", size=52), Numeric(name="price", scale=5)]
    run = make_ad_run(features=features, cross_layers=1)
    result = compute_run_diagnostics(run)
    assert len(result.pairs.features) == len(result.pairs.strengths) == MAX_FEATURES
    assert {result.pairs.strongest[0].first, result.pairs.strongest[0].second} == {"user", "price"}
    actual = result.cross_matrices[0].singular_values
    expected = np.linalg.svd(run.network.cross[0].W.detach(), compute_uv=False)
    np.testing.assert_allclose(actual, expected[:64], rtol=0.05)


@pytest.mark.parametrize("model_type", ["dcn-v2", "dcn-lowrank", "dcn-mix"])
def test_singular_values_match_numpy_svd(model_type):
    run = make_ad_run(kind=model_type)
    layer = run.network.cross[-1]
    if model_type == "dcn-mix":
        matrix = layer.U[-1] @ layer.C[-1] @ layer.Vt[-1]
    else:
        matrix = layer.W if model_type == "dcn-v2" else layer.U @ layer.Vt
    expected = np.linalg.svd(matrix.detach().double(), compute_uv=False)
    spectrum = compute_run_diagnostics(run).cross_matrices[-1]
    assert len(spectrum.singular_values) == (len(expected) if model_type == "dcn-v2" else 3)
    np.testing.assert_allclose(spectrum.singular_values, expected[expected > 1e-6], atol=1e-4)
    cumulative_fractions = np.cumsum([0, *expected**2]) / np.sum(expected**2)
    assert (
        cumulative_fractions[spectrum.rank_90 - 1] < 0.9 <= cumulative_fractions[spectrum.rank_90]
    )


def make_collapsed_run(gate="softmax"):
    run = make_ad_run(kind="dcn-mix", experts=4, cross_layers=1, gate=gate, sample_rows=256)
    network = run.network
    network.embedding.table.data[run.encoder.layout.table_rows["user"], 0] = 2
    column = network.embedding.spans["user"].start
    network.cross[0].w.data[:, column] = torch.tensor([-2.0, -2.0, 2.0, -2.0])
    return run


@pytest.mark.parametrize("gate", ["softmax", "sigmoid"])
def test_diagnostics_detect_gate_collapse(gate):
    gates = compute_run_diagnostics(make_collapsed_run(gate)).gates
    assert gates[0].collapsed
    assert sum(gates[0].shares) == pytest.approx(1, abs=1e-4)
    assert "collapsed onto one expert: in layer 1, expert 3" in describe_gates(gates)


@pytest.mark.parametrize(("balance_loss", "collapsed"), [(0.0, True), (0.1, False)])
def test_balance_loss_reverses_gate_collapse(balance_loss, collapsed):
    run = make_collapsed_run()
    tensors = run.encoder.encode_features(run.sample)
    scores = torch.from_numpy(run.compute_logits(tensors)).sigmoid()
    batches = [TrainingBatch(*map(torch.from_numpy, tensors), scores)] * 100
    loop = TrainingLoop(
        run.network, lambda: batches, 25_600, balance_loss=balance_loss, eval_mode=True
    )
    loop.run_schedule([0.01])
    gates = compute_run_diagnostics(run).gates
    assert gates[0].collapsed == collapsed
    assert ("collapsed" in describe_gates(gates)) == collapsed


@pytest.mark.parametrize("architecture", [{"experts": 1}, {"gate": "constant"}])
def test_single_expert_or_constant_gate_is_not_collapsed(architecture):
    gates = compute_run_diagnostics(make_ad_run(kind="dcn-mix", **architecture)).gates
    assert [gate.collapsed for gate in gates] == [False] * 3


def test_parameters_by_part_counts_each_parameter_once():
    run = make_ad_run(kind="xdeepfm")
    parameter_counts = compute_run_diagnostics(run).parameters_by_part
    assert set(parameter_counts) == {"embeddings", "linear term", "CIN", "MLP", "heads and bias"}
    assert sum(parameter_counts.values()) == sum(
        weights.numel() for weights in run.network.parameters()
    )
