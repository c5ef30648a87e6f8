import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from ctrserve.data.metrics import compute_auc
from ctrserve.export.compression import distillation
from ctrserve.export.compression.candidates import list_smaller_architectures
from ctrserve.export.compression.distillation import Distiller, compute_folded_logits
from ctrserve.export.compression.sampling import augment_rows
from ctrserve.export.compression.selection import AucLoss, compute_auc_loss, select_candidate
from ctrserve.export.compression.student_builder import StudentBuilder
from ctrserve.models.training import optimizer
from tests.support.ads import FEATURES, make_ad_encoder, make_ad_rows, make_ad_run

ENCODER = make_ad_encoder()
ROWS, HOLDOUT_ROWS = (
    ENCODER.encode_features(make_ad_rows(row_count, seed))
    for row_count, seed in ((2000, 1), (500, 2))
)


def make_builder(network):
    return StudentBuilder(network, *map(torch.from_numpy, ROWS))


def build_student(network, **changes):
    return make_builder(network).build_student(replace(network.architecture, **changes))


def compute_relative_error(teacher, student):
    """Return the RMS logit difference on held-out rows, relative to the teacher's deviation."""
    expected, actual = (
        compute_folded_logits(network, HOLDOUT_ROWS) for network in (teacher, student)
    )
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("structure", ["parallel", "stacked", "stacked-parallel", "cross-only"])
@pytest.mark.parametrize("cross_bias", ["inside", "outside"])
def test_factorization_is_lossless_for_low_rank_matrices(structure, cross_bias):
    network = make_ad_run(structure=structure, cross_bias=cross_bias).network
    for layer in network.cross:
        layer.W.data = layer.W.data[:, :4] @ layer.W.data[:4] * 3
    low_rank = {"kind": "dcn-lowrank", "cross_bias": "inside"}
    assert compute_relative_error(network, build_student(network, rank=4, **low_rank)) < 0.003
    assert compute_relative_error(network, build_student(network, rank=1, **low_rank)) > 0.03


def test_merging_is_lossless_for_layers_that_depend_only_on_x0():
    network = make_ad_run(structure="cross-only", kind="dcn-lowrank", rank=2).network
    # The first 8 columns, the only ones that Vt reads, remain multiples of x0.
    network.cross[0].U.data[:8] = network.cross[1].U.data[:8] = 0
    for layer in network.cross:
        layer.Vt.data[:, 8:] = 0
    assert compute_relative_error(network, build_student(network, cross_layers=1, rank=6)) < 0.003


@pytest.mark.parametrize("activation", ["relu", "prelu", "dice"])
def test_mlp_pruning_removes_duplicate_and_unused_neurons_first(activation):
    network = make_ad_run(kind="dnn", hidden=(16, 8), activation=activation).network
    for weights in network.mlp[0].state_dict().values():
        if weights.dim():
            weights[:8] = weights[8:]
    network.mlp_head.data[::2] = 0
    assert compute_relative_error(network, build_student(network, hidden=(8, 4))) < 0.01
    assert compute_relative_error(network, build_student(network, hidden=(4, 4))) > 0.03


@pytest.mark.parametrize("constant_count", [13, 16])
def test_mlp_pruning_is_lossless_for_constant_neurons(constant_count):
    network = make_ad_run(kind="deepfm", hidden=(16, 8), activation="tanh").network
    network.mlp[0].linear.weight.data[:constant_count] = 0
    student = build_student(network, hidden=(8, 4 if constant_count == 16 else 8))
    assert compute_relative_error(network, student) < 1e-3
    assert student.mlp[1].linear.weight.abs().max() < 10


@pytest.mark.parametrize("split_half", [False, True])
def test_cin_pruning_removes_zero_feature_maps_first(split_half):
    network = make_ad_run(
        kind="cin", cin=(8, 8), cin_activation="relu", cin_split_half=split_half
    ).network
    for layer in network.cin.layers:
        layer.weight.data[::2] = layer.bias.data[::2] = 0
    assert compute_relative_error(network, build_student(network, cin=(4, 4))) < 0.01


def test_fm_projection_removes_unused_dimensions():
    features = [replace(f, pooling="sum") if f.name == "interests" else f for f in FEATURES]
    network = make_ad_run(features=features, kind="fm", embedding_dim=8).network
    projection = torch.randn(4, 8)
    for vectors in (
        network.embedding.table,
        network.embedding.number_vectors,
        network.scalar_vectors,
    ):
        vectors.data = vectors.data[:, :4] @ projection
    assert compute_relative_error(network, build_student(network, embedding_dim=4)) < 1e-4


@pytest.mark.parametrize(
    "architecture",
    [
        {"kind": "fm", "embedding_dim": 12},
        {"kind": "deepfm", "activation": ("layer-dice", "softmax")},
        {"kind": "dcn", "structure": "stacked", "linear": True},
        {"kind": "dcn-v2", "structure": "stacked-parallel", "batch_norm": False},
        {"kind": "dcn-lowrank", "rank": 12, "structure": "cross-only", "cross_bias": "outside"},
        {"kind": "dcn-mix", "gate": "sigmoid"},
        {"kind": "cin", "cin": (12, 8, 6), "cin_split_half": True},
        {"kind": "xdeepfm", "cin_activation": "relu", "cin_split_half": True},
    ],
    ids=lambda architecture: architecture["kind"],
)
def test_initial_students_approximate_teacher_with_fewer_parameters(architecture):
    network = make_ad_run(**architecture).network
    architectures = list_smaller_architectures(network.architecture, network.embedding.width)
    assert architectures
    for student in map(make_builder(network).build_student, architectures):
        assert compute_relative_error(network, student) < 0.95
        assert sum(tensor.numel() for tensor in student.parameters()) < sum(
            tensor.numel() for tensor in network.parameters()
        )


def make_distiller(network, keep_rate=1.0):
    rows = augment_rows(ROWS, ENCODER.layout, 16_000, np.random.default_rng(0))
    return Distiller(network, rows, keep_rate)


@pytest.mark.parametrize("max_dense_weight_count", [0, 10**9])
def test_distillation_reduces_error_without_modifying_teacher(max_dense_weight_count, monkeypatch):
    monkeypatch.setattr(optimizer, "MAX_DENSE_WEIGHT_COUNT", max_dense_weight_count)
    network = make_ad_run(kind="deepfm", hidden=(32, 16)).network
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    student = build_student(network, hidden=(4, 4))
    initial_error = compute_relative_error(network, student)
    make_distiller(network).train_student(student, "")
    assert compute_relative_error(network, student) < 0.9 * initial_error
    assert all(torch.equal(tensor, weights[name]) for name, tensor in network.state_dict().items())
    assert torch.equal(student.embedding.table, weights["embedding.table"])


@pytest.mark.parametrize("learning_rate", [3.0, 1e20])
def test_distillation_restores_weights_if_loss_increases(learning_rate, monkeypatch):
    monkeypatch.setattr(distillation, "_LEARNING_RATES", (learning_rate,))
    network = make_ad_run().network
    student = build_student(network, hidden=(12, 8))
    initial_error = compute_relative_error(network, student)
    make_distiller(network).train_student(student, "")
    assert compute_relative_error(network, student) == initial_error


def test_negative_keep_rate_only_shifts_student_logits():
    logits = []
    for keep_rate in (1.0, 0.001):
        network = make_ad_run(kind="dnn").network
        network.bias.data += math.log(keep_rate)
        student = build_student(network, hidden=(4, 4))
        make_distiller(network, keep_rate).train_student(student, "")
        logits.append(compute_folded_logits(student, HOLDOUT_ROWS) - math.log(keep_rate))
    np.testing.assert_allclose(*logits, atol=2e-3)


def test_augmentation_keeps_ids_within_feature_table_range():
    layout = ENCODER.layout
    ids, _ = augment_rows(ROWS, layout, 10_000, np.random.default_rng(0))
    for name, slots in layout.id_slots.items():
        assert set(ids[:, slots].flat) <= {0, *range(layout.table_size)[layout.table_rows[name]]}
    assert (ids[:, layout.id_slots["ad"]] == layout.table_rows["ad"].start).any()  # unknown
    assert len(np.unique(ids, axis=0)) > 2 * len(ROWS.ids)


def test_auc_drop_standard_error_matches_simulation():
    rng, losses = np.random.default_rng(0), []
    for _ in range(200):
        teacher = rng.normal(-1, 1, 1000).round(1)
        student = (teacher + rng.normal(0, 0.3, 1000)).round(1)
        labels = rng.random(1000) < 1 / (1 + np.exp(-teacher))
        losses.append(compute_auc_loss(labels, teacher, student))
    assert losses[-1].auc == pytest.approx(compute_auc(labels, student))
    assert losses[-1].auc_drop == pytest.approx(
        compute_auc(labels, teacher) - compute_auc(labels, student)
    )
    simulated_error = np.std([loss.auc_drop for loss in losses])
    assert np.mean([loss.error for loss in losses]) == pytest.approx(simulated_error, rel=0.15)


def test_selection_prefers_upper_bound_within_budget():
    over_budget, high_variance, borderline = (
        AucLoss(0.7, 0.002, 0),
        AucLoss(0.7, 0, 0.002),
        AucLoss(0.7, 0.0005, 0.0005),
    )
    within_budget, lossless = AucLoss(0.7, 0.0005, 0.0002), AucLoss(0.7, 0, 0)
    assert (
        select_candidate([over_budget, high_variance, borderline, within_budget, lossless], 0.001)
        == 3
    )
    assert select_candidate([over_budget, high_variance, borderline], 0.001) == 2
    assert select_candidate([over_budget], 0.001) is None
