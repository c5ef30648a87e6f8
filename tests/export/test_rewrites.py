"""Each graph rewrite: a case in which it fires, and one in which it must not. All keep the logits."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from benchmarks.user_models import export_plain_onnx
from ctrserve.export.feature_description import build_encoder
from ctrserve.export.graph_evaluation import GraphEvaluator
from ctrserve.export.onnx_files.inputs import bind_inputs
from ctrserve.export.onnx_files.loader import load_onnx_file
from ctrserve.export.onnx_files.output import bind_output
from ctrserve.export.rewrites.optimizer import normalize_graph, optimize_graph
from ctrserve.export.tracing import fold_constants, simplify_graph
from ctrserve.export.user_model import build_logit_function
from ctrserve.runtime.context_groups import ContextGroups
from tests.support.onnx_graphs import FEATURES, TABLE_SIZE, make_rows, make_weights, parse_model

SIGNATURE = (
    "(int64[N] user, int64[N] ad, int64[N,3] tags, float[N,1] price, float[N,1] age) => (float y)"
)
INTEGERS = {"zero": [0], "one": [1], "two": [2], "last": [-1]}


def rewrite_model(model, features=FEATURES):
    """Check the rewritten model on other rows than it saw, and return its operator counts."""
    encoder = build_encoder(features, None)
    sample = encoder.encode_features(make_rows(12))
    bind_inputs(model.graph, encoder.layout, {})
    bind_output(model, None, "logit", sample)
    compute_expected = build_logit_function(model)
    fold_constants(model)
    simplify_graph(model)
    normalize_graph(model, encoder.layout, sample)
    optimize_graph(model, encoder.layout)
    rows = make_rows(40, seed=1)
    rows = [row | {n: rows[i // 4][n] for n in ("user", "age")} for i, row in enumerate(rows)]
    logit = model.graph.outputs[0]
    evaluator = GraphEvaluator(model, [logit])
    for tensors in map(encoder.encode_features, (rows, rows[:1])):
        feed = tensors._asdict() | ContextGroups(encoder.layout).find_groups(tensors)
        actual = evaluator.evaluate_feed(feed)[logit]
        np.testing.assert_allclose(actual, compute_expected(tensors), rtol=1e-5, atol=2e-6)
    return Counter(node.op_type for node in model.graph) + Counter(
        x.name for x in model.graph.inputs
    )


def rewrite_text(body, dim=4, features=FEATURES, constants=None, **shapes):
    """`body` computes the matrix `z` from `x`, which has two embeddings and two numbers."""
    text = f"""
        u = Gather(U, user)  a = Gather(A, ad)  x = Concat<axis=1>(u, price, a, age)
        {body}
        t = Sin(z)  y = ReduceMean<keepdims=0>(t, last)
    """
    weights = make_weights(U=(TABLE_SIZE, dim), A=(TABLE_SIZE, dim), **shapes)
    proto = parse_model(SIGNATURE, text, weights | INTEGERS | (constants or {}))
    return rewrite_model(ir.from_proto(proto), features)


def count_products(counts):
    return counts["Gemm"], counts["MatMul"] + counts["Einsum"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Unsqueeze(x, two)  p = MatMul(W, c)  q = Mul(p, c)  z = Squeeze(q, two)", (1, 0)),
        ("c = Unsqueeze(x, one)  p = MatMul(c, W)  z = Flatten(p)", (1, 0)),
        ("c = Transpose(x)  p = MatMul(W, c)  z = Transpose(p)", (1, 0)),
        ('z = Einsum<equation="ij,bj->bi">(W, x)', (1, 0)),
        # Neither an outer product nor a product with many columns of one row is a single Gemm.
        (
            "c = Unsqueeze(x, two)  r = Unsqueeze(x, one)  o = MatMul(c, r)"
            " p = MatMul(W, o)  z = Flatten(p)",
            (0, 2),
        ),
    ],
    ids=["column", "row", "transposed", "einsum", "matrix per row"],
)
def test_matrix_vector_products_become_one_gemm(body, expected):
    assert count_products(rewrite_text(body, W=(10, 10))) == expected


def test_data_dependent_shape_is_not_flattened():
    body = """
        large = Constant<value_float=100.0>()  is_small = Less(price, large)
        mask = Squeeze(is_small, one)
        kept = Compress<axis=0>(x, mask)  z = MatMul(kept, W)
    """
    assert count_products(rewrite_text(body, W=(10, 10))) == (0, 1)


@pytest.mark.parametrize(
    ("body", "is_folded"),
    [
        ("h = MatMul(x, W)  z = BatchNormalization(h, s, b, m, v)", True),
        ("r = Relu(x)  h = BatchNormalization(r, s, b, m, v)  z = MatMul(h, W)", True),
        ("h = MatMul(x, W)  n = BatchNormalization(h, s, b, m, v)  z = Max(n, h)", False),
        ("h = MatMul(x, W)  r = Relu(h)  z = BatchNormalization(r, s, b, m, v)", False),
    ],
    ids=["after", "before", "second reader", "after activation"],
)
def test_batch_norm_folds_into_adjacent_gemm(body, is_folded):
    variance = {"v": np.linspace(0.5, 2, 10, dtype=np.float32)}
    counts = rewrite_text(body, constants=variance, W=(10, 10), s=(10,), b=(10,), m=(10,))
    assert (counts["Mul"] + counts["Add"] + counts["BatchNormalization"] == 0) == is_folded


def test_shift_that_centers_a_large_input_is_not_folded():
    body = "raised = Add(x, c)  r = Abs(raised)  h = Sub(r, c)  z = MatMul(h, W)"
    assert rewrite_text(body, constants={"c": np.float32(1e5)}, W=(10, 10))["Sub"] == 1


def build_mixture(gate, expert_output):
    experts = "".join(
        f"""
        v{k} = MatMul(x, V{k})  h{k} = Tanh(v{k})  p{k} = MatMul(h{k}, U{k})  q{k} = Add(p{k}, b)
        r{k} = {expert_output}(q{k})  e{k} = Mul(x, r{k})  c{k} = Unsqueeze(e{k}, two)
        """
        for k in range(3)
    )
    return f"""{experts}
        stack = Concat<axis=2>(c0, c1, c2)  l = MatMul(x, G)  g = {gate}(l)
        column = Unsqueeze(g, two)  m = MatMul(stack, column)  z = Squeeze(m, two)
    """


@pytest.mark.parametrize(
    ("gate", "expert_output", "gemm_count"),
    [("Softmax", "Identity", 3), ("Sigmoid", "Identity", 3), ("Softmax", "Relu", 7)],
)
def test_experts_fuse_unless_they_end_in_an_activation(gate, expert_output, gemm_count):
    shapes = {f"V{k}": (10, 4) for k in range(3)} | {f"U{k}": (4, 10) for k in range(3)}
    counts = rewrite_text(build_mixture(gate, expert_output), **shapes, G=(10, 3), b=(10,))
    assert count_products(counts) == (gemm_count, 0)


def test_experts_written_with_einsum_fuse():
    body = """
        v = Einsum<equation="bd,edr->ber">(x, V)  h = Tanh(v)
        c = Einsum<equation="ber,ers->bes">(h, C)  i = Tanh(c)
        p = Einsum<equation="ber,erd->bed">(i, P)  q = Add(p, b)  r = Unsqueeze(x, one)  e = Mul(r, q)
        l = MatMul(x, G)  g = Softmax(l)  w = Unsqueeze(g, two)  m = Mul(e, w)
        z = ReduceSum<keepdims=0>(m, one)
    """
    counts = rewrite_text(body, V=(3, 10, 4), C=(3, 4, 4), P=(3, 4, 10), G=(10, 3), b=(10,))
    assert count_products(counts) == (4, 0)


@pytest.mark.parametrize(("second", "gemm_count"), [("Relu", 1), ("Tanh", 2)])
def test_parallel_branches_fuse_only_with_equal_activations(second, gemm_count):
    body = f"p = MatMul(x, P)  q = MatMul(x, Q)  r = Relu(p)  s = {second}(q)  z = Concat<axis=1>(r, s)"
    assert rewrite_text(body, P=(10, 3), Q=(10, 5))["Gemm"] == gemm_count


@pytest.mark.parametrize(("missing_row", "gather_count"), [(0, 1), (-1, 2)])
def test_tables_merge_unless_an_index_can_leave_its_table(missing_row, gather_count):
    features = FEATURES | {"ad": FEATURES["ad"] | {"missing_row": missing_row}}
    assert rewrite_text("z = Identity(x)", features=features)["Gather"] == gather_count


@pytest.mark.parametrize(
    ("body", "is_shared"),
    [
        ("z = MatMul(x, W)", True),
        ("h = MatMul(u, T)  r = Relu(h)  p = MatMul(r, T)  z = Mul(p, a)", True),
        ("h = Mul(x, price)  z = MatMul(h, W)", False),
        ("h = Softmax(x)  z = MatMul(h, W)", False),
    ],
    ids=["columns", "tower", "scaled by an item's feature", "normalized across columns"],
)
def test_context_is_shared_only_where_no_item_feature_reaches(body, is_shared):
    assert rewrite_text(body, dim=128, W=(258, 256), T=(128, 128))["group"] == is_shared


@pytest.mark.parametrize(("after", "gemm_count"), [("z = Identity(h)", 2), ("z = MatMul(h, W)", 2)])
def test_head_is_split_only_if_no_product_reads_it(after, gemm_count):
    body = f"r = Relu(x)  c = Concat<axis=1>(r, u)  h = MatMul(c, H)  {after}"
    counts = rewrite_text(body, dim=64, H=(194, 1), W=(1, 3))
    assert (counts["Gemm"], counts["Concat"]) == (gemm_count, 1 if "Identity" in after else 2)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        options = [("sum", None), ("mean", None), ("mean", 0), ("max", 0), ("sum", 7)]
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(TABLE_SIZE, 2, mode=mode, padding_idx=padding)
            for mode, padding in options
        )
        for bag in self.bags:
            nn.init.normal_(bag.weight)

    def forward(self, features):
        tags, first_bag = features["tags"], self.bags[0]
        pooled = [bag(tags) for bag in self.bags]
        pooled.append(first_bag(features["ad"][:, None]))
        pooled.append(first_bag(tags, per_sample_weights=(tags > 0).float()))
        # These two do not pool the rows of one feature with equal weights.
        pooled.append(first_bag(tags, per_sample_weights=features["price"][:, None].expand(-1, 3)))
        pooled.append(first_bag(torch.stack([features["user"], features["ad"]], 1)))
        return torch.cat(pooled, 1).sin().mean(1) + features["age"]


def test_embedding_bag_loops_are_replaced_only_if_they_pool_one_feature(tmp_path):
    example = {name: torch.ones(4, dtype=torch.int64) for name in ("user", "ad")}
    example |= {
        "tags": torch.ones(4, 3, dtype=torch.int64),
        "price": torch.ones(4),
        "age": torch.ones(4),
    }
    export_plain_onnx(Bags(), example, tmp_path / "bags.onnx")
    model = load_onnx_file(tmp_path / "bags.onnx")
    assert sum(node.op_type == "Loop" for node in model.graph) == 9
    assert rewrite_model(model)["Loop"] == 2
