"""fp16 on the CPU provider, with and without simulated GPU rounding."""

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from ctrserve import Scorer, UserError, export_module, export_run
from ctrserve.export.folding.network import fold_network
from ctrserve.export.precision import fp16
from ctrserve.export.tracing import save_graph, simplify_graph, trace_module
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.session import Session
from tests.export.test_export import WIDE_ARCHITECTURE, make_mixed_context_rows
from tests.support.ads import FEATURES, make_ad_encoder, make_ad_rows, make_ad_run


def create_gpu_rounding_session(model, layout, directory):
    save_graph(fp16.simulate_gpu_rounding(model), directory)
    return Session(directory / "model.onnx", layout)


def convert_module(module, encoder, rows, directory, **options):
    """Return a session with GPU rounding, and the shapes of the float16 weight matrices."""
    model = trace_module(module, encoder.layout, **options)
    fp16.convert_to_fp16(model, encoder.layout, encoder.encode_features(rows), directory)
    simplify_graph(model)
    constants = model.graph.initializers.values()
    shapes = [c.shape.numpy() for c in constants if c.dtype.name == "FLOAT16" and len(c.shape) == 2]
    return create_gpu_rounding_session(model, encoder.layout, directory), shapes


def test_fp16_halves_size_and_is_accurate_and_batch_independent(tmp_path):
    features = [replace(f, size=5000) if f.name == "ad" else f for f in FEATURES]
    run, rows = (
        make_ad_run(features=features, sample_rows=300, **WIDE_ARCHITECTURE),
        make_mixed_context_rows(),
    )
    scorer = Scorer(export_run(run, tmp_path / "ads", precision="fp16"))
    manifest, batch_scores = scorer.manifest, scorer.score(rows)
    assert manifest.precision == "fp16"
    assert manifest.cost.weight_bytes < 2.5 * manifest.cost.parameters
    errors = np.abs(batch_scores - run.score(rows))
    assert errors.max() < 2e-4
    # The budget applies to GPU scores, whose errors are larger.
    assert manifest.checks["precision"]["score_difference"]["mean"] > 1.15 * errors.mean() > 0
    single_row_scores = [scorer.score([row])[0] for row in rows]
    np.testing.assert_allclose(single_row_scores, batch_scores, rtol=0, atol=1e-6)


def test_fp16_module_export_enforces_budget(tmp_path):
    class PriceMlp(nn.Sequential):
        def forward(self, features):
            return super().forward(features["price"].unsqueeze(1))

    torch.manual_seed(0)
    module = PriceMlp(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    arguments = module, {"price": {"type": "numeric"}}, [{"price": n / 40} for n in range(200)]
    with pytest.raises(UserError, match=r"(?s)fp32 to fp16 .* nothing was published"):
        export_module(*arguments, tmp_path / "ads", check=False, precision="fp16", max_mean_shift=0)
    bundle = export_module(*arguments, tmp_path / "ads", check=False, precision="fp16")
    initializers = onnx.load(bundle / "model.onnx", load_external_data=False).graph.initializer
    assert [list(t.dims) for t in initializers if t.data_type == t.FLOAT16] == [[64, 64], [64]]


@pytest.mark.parametrize("model_type", ["dcn-v2", "dcn-mix"])
def test_outliers_do_not_overflow_or_affect_other_rows(model_type, tmp_path):
    run, rows = make_ad_run(kind=model_type, **WIDE_ARCHITECTURE), make_ad_rows(100)
    folded = fold_network(run.network)
    session, shapes = convert_module(
        folded, run.encoder, run.sample, tmp_path, grouped=folded.shares_context
    )
    assert shapes
    baseline_logits = session.run(run.encoder.encode_features(rows + rows))[:100]
    expected = compute_torch_logits(run.network, run.encoder.encode_features(rows))
    assert (
        0
        < np.abs(compute_probabilities(baseline_logits) - compute_probabilities(expected)).max()
        < 2e-4
    )
    for price in (1e4, -1e6, 5e6):
        tensors = run.encoder.encode_features(rows + [row | {"price": price} for row in rows])
        logits, expected = session.run(tensors), compute_torch_logits(run.network, tensors)
        assert logits[:100].tolist() == baseline_logits.tolist()
        median_logit = np.median(np.abs(expected[100:]))  # in a few rows, large terms nearly cancel
        np.testing.assert_allclose(logits[100:], expected[100:], rtol=0, atol=0.005 * median_logit)
    clipped_rows = [row | {"price": 1e9} for row in rows]
    scores = compute_probabilities(session.run(run.encoder.encode_features(clipped_rows)))
    np.testing.assert_allclose(scores, run.score(clipped_rows), rtol=0, atol=1e-3)


class ZeroPriceWeightModule(nn.Module):
    """Has near-zero weights for price, as weight decay leaves for a constant feature."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(200, 62), nn.Linear(64, 64)
        self.layer.weight.data[:, -1] *= 1e-16

    def forward(self, ids, numbers):
        return self.layer(torch.cat([self.table(ids[:, 0]), numbers], 1)).tanh().mean(1)


def test_outlier_with_zero_weight_does_not_underflow_other_columns(tmp_path):
    torch.manual_seed(0)
    encoder, module = make_ad_encoder(), ZeroPriceWeightModule().eval()
    session, _ = convert_module(module, encoder, make_ad_rows(50), tmp_path)
    tensors = encoder.encode_features([row | {"price": 1e15} for row in make_ad_rows(50)])
    expected = compute_torch_logits(module, tensors)
    assert expected.std() > 0.02
    np.testing.assert_allclose(session.run(tensors), expected, atol=1e-3)
