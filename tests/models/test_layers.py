"""Each layer against a float64 reference implementation, and its mathematical properties."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ctrserve.features.layout import PADDING_ID, Layout
from ctrserve.features.schema import Categorical, CategoryList, Numeric, Schema
from ctrserve.models.architecture import Architecture, ModelType
from ctrserve.models.layers.cross import build_cross_layer
from ctrserve.models.layers.embedding import pool_embeddings
from ctrserve.models.layers.interactions import Cin, sum_pairwise_dots
from ctrserve.models.network import Network

D, RANK, EXPERTS = 5, 2, 3
ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0), "none": lambda x: x}
LAYOUT = Layout(
    Schema(
        features=(
            Numeric(name="scalar"),
            Categorical(name="a", size=4),
            CategoryList(name="list", size=5, max_length=2),
            Numeric(name="embedded", encoding="embedding"),
            Categorical(name="b", size=3),
        )
    )
)
IDS = torch.tensor([[1, 5, 8, 9], [3, 7, 12, PADDING_ID], [4, 6, PADDING_ID, PADDING_ID]])


@pytest.fixture(autouse=True)
def _seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def randomize_weights(module):
    for name, weights in module.double().eval().state_dict().items():
        if weights.is_floating_point():
            weights.uniform_(0.5 if "running_var" in name else -1, 1)
        if name.endswith("table"):
            weights[PADDING_ID] = 0
    return module


def make_layer(model_type, **options):
    options = {"rank": RANK, "experts": EXPERTS} | options
    return randomize_weights(build_cross_layer(D, Architecture(kind=model_type, **options)))


def make_random_tensor(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def get_weight_arrays(module):
    return {name: weights.numpy() for name, weights in module.state_dict().items()}


def assert_equal(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def compute_reference_cross(layer, architecture, x0, x):
    params = get_weight_arrays(layer)
    if architecture.kind == "dcn":
        return x0 * np.dot(x, params["w"]) + params["b"] + x
    if architecture.kind == "dcn-v2":
        return x0 * (params["W"] @ x + params["b"]) + x
    if architecture.kind == "dcn-lowrank":
        return x0 * (params["U"] @ (params["Vt"] @ x) + params["b"]) + x
    g, expert_count = ACTIVATIONS[architecture.mix_activation], architecture.experts
    gates = np.full(expert_count, 1 / expert_count)
    if architecture.gate != "constant":
        odds = np.exp(params["w"] @ x)
        gates = odds / (odds.sum() if architecture.gate == "softmax" else 1 + odds)
    output = x
    for k in range(expert_count):
        hidden = g(params["Vt"][k] @ x)
        if architecture.mix_inner:
            hidden = g(params["C"][k] @ hidden)
        output = output + gates[k] * x0 * (params["U"][k] @ hidden + params["b"])
    return output


def compute_reference_cin(cin, architecture, x0):
    maps, sums = x0, []
    for depth, layer in enumerate(cin.layers, 1):
        weights = layer.weight.numpy().reshape(-1, len(maps), len(x0))
        pairs = list(itertools.product(range(len(maps)), range(len(x0))))
        pre_activations = np.array(
            [sum(w[i, j] * maps[i] * x0[j] for i, j in pairs) for w in weights]
        )
        outputs = maps = ACTIVATIONS[architecture.cin_activation](
            pre_activations + layer.bias.numpy()[:, None]
        )
        if architecture.cin_split_half and depth < len(cin.layers):
            maps, outputs = maps[: len(maps) // 2], maps[len(maps) // 2 :]
        sums += list(outputs.sum(1))
    return np.array(sums)


def compute_reference_mlp(mlp, x):
    for params in map(get_weight_arrays, mlp):
        x = params["linear.weight"] @ x + params["linear.bias"]
        x = (x - params["norm.running_mean"]) / np.sqrt(params["norm.running_var"] + 1e-5)
        x = np.maximum(x * params["norm.weight"] + params["norm.bias"], 0)
    return x


def compute_reference_fields(embedding, ids, number):
    table = embedding.table.numpy()
    items = [table[id_] for id_ in ids[2:] if id_ != PADDING_ID]
    pooled = np.mean(items, 0) if items else np.zeros(table.shape[1])
    return np.array(
        [table[ids[0]], table[ids[1]], pooled, number * embedding.number_vectors[0].numpy()]
    )


def compute_reference_logit(network, ids, number, scalar):
    architecture, params = network.architecture, get_weight_arrays(network)
    model_type, structure, logit = architecture.kind, architecture.structure, params["bias"]
    if model_type in ("lr", "fm", "deepfm", "xdeepfm"):
        weights = compute_reference_fields(network.linear.embedding, ids, number)
        logit = logit + weights.sum() + scalar * params["linear.scalar_weights"][0]
    if model_type == "lr":
        return logit
    fields = compute_reference_fields(network.embedding, ids, number)
    x = x0 = np.append(fields, scalar)
    if model_type in ("fm", "deepfm", "cin", "xdeepfm"):
        fields = np.vstack([fields, scalar * params["scalar_vectors"]])
    if model_type in ("fm", "deepfm"):
        logit = logit + sum(a @ b for a, b in itertools.combinations(fields, 2))
    if model_type in ("cin", "xdeepfm"):
        logit = (
            logit + compute_reference_cin(network.cin, architecture, fields) @ params["cin_head"]
        )
    if model_type.startswith("dcn"):
        for layer in network.cross:
            x = compute_reference_cross(layer, architecture, x0, x)
        head_input = compute_reference_mlp(network.stacked, x) if "stacked" in structure else x
        logit = logit + head_input @ params["cross_head"]
    if model_type in ("dnn", "deepfm", "xdeepfm") or (
        model_type.startswith("dcn") and "parallel" in structure
    ):
        logit = logit + compute_reference_mlp(network.mlp, x0) @ params["mlp_head"]
    return logit


MIXTURES = [
    {"kind": "dcn-mix", "gate": gate, "mix_activation": activation, "mix_inner": inner}
    for gate in ("softmax", "sigmoid", "constant")
    for activation in ACTIVATIONS
    for inner in (True, False)
]


@pytest.mark.parametrize(
    "options", [{"kind": "dcn"}, {"kind": "dcn-v2"}, {"kind": "dcn-lowrank"}, *MIXTURES], ids=str
)
def test_cross_layer_matches_reference(options):
    architecture = Architecture(rank=RANK, experts=EXPERTS, **options)
    layer, x0, x = (
        randomize_weights(build_cross_layer(D, architecture)),
        make_random_tensor(4, D),
        make_random_tensor(4, D),
    )
    rows = zip(x0.numpy(), x.numpy(), strict=True)
    assert_equal(layer(x0, x), [compute_reference_cross(layer, architecture, *row) for row in rows])


@pytest.mark.parametrize("split_half", [False, True])
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_cin_matches_reference(activation, split_half):
    architecture = Architecture(cin=(4, 6, 3), cin_activation=activation, cin_split_half=split_half)
    cin, fields = randomize_weights(Cin(3, architecture)), make_random_tensor(2, 3, D)
    assert_equal(
        cin(fields), [compute_reference_cin(cin, architecture, row) for row in fields.numpy()]
    )


@pytest.mark.parametrize(
    ("pooling", "reduce"), [("mean", np.mean), ("sum", np.sum), ("max", np.max)]
)
def test_pooling_ignores_padding(pooling, reduce):
    ids = IDS[:, 2:]
    vectors = -make_random_tensor(3, 2, D).abs() * (ids != PADDING_ID)[:, :, None]
    expected = [reduce(vectors[0].numpy(), 0), vectors[1, 0].numpy(), np.zeros(D)]
    assert_equal(pool_embeddings(vectors.transpose(0, 1), ids, pooling), expected)


@pytest.mark.parametrize(
    ("model_type", "structure"),
    [(model_type, "parallel") for model_type in get_args(ModelType)]
    + [("dcn-v2", structure) for structure in ("stacked", "stacked-parallel", "cross-only")],
)
def test_network_matches_reference_and_uses_every_feature(model_type, structure):
    sizes = {"embedding_dim": 3, "rank": 2, "hidden": (9, 8), "stacked_hidden": (7,), "cin": (4, 2)}
    architecture = Architecture(kind=model_type, structure=structure, batch_norm=True, **sizes)
    network, numbers = randomize_weights(Network(LAYOUT, architecture)), make_random_tensor(3, 2)
    logits = network(IDS, numbers)
    rows = zip(IDS.numpy(), numbers.numpy(), strict=True)
    assert_equal(logits, [compute_reference_logit(network, ids, *row) for ids, row in rows])
    assert_equal(network(IDS[:1], numbers[:1]), logits[:1])
    for input_index, tensor in enumerate((IDS, numbers)):
        for column in range(tensor.shape[1]):
            inputs = [IDS.clone(), numbers.clone()]
            inputs[input_index][:, column] = tensor[:, column].roll(1)
            assert not torch.allclose(network(*inputs), logits)


def test_cross_states_match_reference_at_every_depth():
    architecture = Architecture(embedding_dim=3, cross_layers=3)
    network, numbers = randomize_weights(Network(LAYOUT, architecture)), make_random_tensor(1, 2)
    ((number, scalar),) = numbers.numpy()
    expected = [np.append(compute_reference_fields(network.embedding, IDS[0], number), scalar)]
    for layer in network.cross:
        expected.append(compute_reference_cross(layer, architecture, expected[0], expected[-1]))
    x0, _ = network.embed_inputs(IDS[:1], numbers)
    assert_equal(torch.cat(network.compute_cross_states(x0)), expected)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("model_type", ["dcn", "dcn-v2", "dcn-lowrank"])
def test_cross_network_is_polynomial_of_degree_depth_plus_one(model_type, depth):
    x = x0 = torch.arange(-3.0, 4.0)[:, None] * make_random_tensor(D)
    for _ in range(depth):
        x = make_layer(model_type)(x0, x)
    assert np.abs(np.diff(x, depth + 1, axis=0)).max() > 1e-3
    assert np.abs(np.diff(x, depth + 2, axis=0)).max() < 1e-8


def test_vector_layers_without_bias_output_multiple_of_x0():
    x = x0 = make_random_tensor(4, D)
    for _ in range(3):
        layer = make_layer("dcn")
        layer.b.zero_()
        x = layer(x0, x)
    assert_equal(x, x0 * (x / x0)[:, :1])


def test_low_rank_layer_equals_matrix_layer_with_same_weight():
    low_rank, full_rank, x0, x = (
        make_layer("dcn-lowrank"),
        make_layer("dcn-v2"),
        make_random_tensor(4, D),
        make_random_tensor(4, D),
    )
    full_rank.load_state_dict({"W": low_rank.U @ low_rank.Vt, "b": low_rank.b})
    assert_equal(low_rank(x0, x), full_rank(x0, x))


@pytest.mark.parametrize("gate", ["softmax", "constant", "sigmoid"])
def test_single_linear_expert_equals_low_rank_layer_unless_gate_is_sigmoid(gate):
    mix = make_layer("dcn-mix", experts=1, gate=gate, mix_activation="none", mix_inner=False)
    low_rank, x0, x = make_layer("dcn-lowrank"), make_random_tensor(4, D), make_random_tensor(4, D)
    low_rank.load_state_dict({"U": mix.U[0], "Vt": mix.Vt[0], "b": mix.b})
    assert torch.allclose(mix(x0, x), low_rank(x0, x)) == (gate != "sigmoid")


@pytest.mark.parametrize("gate", ["softmax", "constant", "sigmoid"])
def test_mixture_scales_bias_by_gate_sum(gate):
    mix, x0, x = (
        make_layer("dcn-mix", gate=gate),
        make_random_tensor(4, D),
        make_random_tensor(4, D),
    )
    mix.U.zero_()
    bias = (mix(x0, x) - x) / x0
    assert_equal(bias, mix.compute_gates(x).sum(1, keepdim=True) * mix.b)
    assert torch.allclose(bias, mix.b) == (gate != "sigmoid")


@pytest.mark.parametrize(
    ("model_type", "expected_count"),
    [("dcn", 2 * D), ("dcn-v2", D * D + D), ("dcn-lowrank", 2 * D * RANK + D)],
)
def test_cross_layer_has_expected_parameter_count(model_type, expected_count):
    assert sum(weights.numel() for weights in make_layer(model_type).parameters()) == expected_count


def test_matrix_layer_flops_are_quadratic_in_width():
    with FlopCounterMode(display=False) as counter:
        make_layer("dcn-v2")(make_random_tensor(1, D), make_random_tensor(1, D))
    assert counter.get_total_flops() == 2 * D * D


def test_fm_and_cin_are_vector_wise_and_cross_layer_is_element_wise():
    """Only a layer with one weight per field pair is invariant to permuting the embedding axis."""
    fields = make_random_tensor(4, 3, 2)
    cin = randomize_weights(Cin(3, Architecture(cin=(4, 2))))
    assert_equal(sum_pairwise_dots(fields.flip(2)), sum_pairwise_dots(fields))
    assert_equal(cin(fields.flip(2)), cin(fields))
    cross = randomize_weights(build_cross_layer(6, Architecture(kind="dcn-v2")))
    sums = [cross(x, x).sum(1) for x in (fields.flatten(1), fields.flip(2).flatten(1))]
    assert not torch.allclose(*sums)


def test_fm_is_numerically_stable_with_one_large_field():
    fields = torch.randn(50, 6, 8, generator=torch.Generator().manual_seed(0)).abs()
    fields[:, 3] *= 1e6
    np.testing.assert_allclose(
        sum_pairwise_dots(fields), sum_pairwise_dots(fields.double()), rtol=1e-5
    )
