"""Export of custom PyTorch modules."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from ctrserve import Scorer, UserError, export_module
from tests.support.manual import extract_code_blocks
from tests.support.servers import Server

FEATURES = {
    "ad": {"type": "categorical", "vocabulary": {"a": 1, np.int64(7): 2}, "unknown_row": 0},
    "price": {"type": "numeric", "fill": 2},
    "band": {"type": "buckets", "source": "price", "boundaries": [1, 5], "missing_row": 3},
    "tags": {
        "type": "list",
        "vocabulary": {"x": 1, "y": 2},
        "unknown_row": 0,
        "padding_row": 0,
        "max_length": 2,
    },
}
ROWS = [
    {"ad": "a", "price": 0.5, "tags": ["x", "y"]},
    {"ad": 7, "price": None, "tags": []},
    {"ad": "new", "price": np.float32(9), "tags": "y"},
]


class CustomModule(nn.Module):
    def __init__(self, postprocess=lambda logit, features: logit, ad_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.ad, self.band = nn.Embedding(ad_count, 1), nn.Embedding(4, 1)
        self.tags, self.dropout = nn.Embedding(3, 1, padding_idx=0), nn.Dropout()
        self.postprocess = postprocess

    def forward(self, features):
        tag_count = (features["tags"] != 0).sum(1, keepdim=True)
        tags = self.tags(features["tags"]).sum(1) / (tag_count + 1e-12)
        logit = self.ad(features["ad"]) + self.band(features["band"]) + self.dropout(tags)
        return self.postprocess((logit + features["price"][:, None] / 10).squeeze(), features)


def test_module_receives_local_ids_and_empty_list_scores_finite(tmp_path):
    module = CustomModule()
    scorer = Scorer(export_module(module, FEATURES, ROWS, tmp_path / "custom", check=False))
    assert module.training
    tensors = {"ad": [1, 2, 0], "price": [0.5, 2, 9], "band": [0, 3, 2]}
    tensors["tags"] = [[1, 2], [0, 0], [2, 0]]
    logits = module.eval()({name: torch.tensor(values) for name, values in tensors.items()})
    np.testing.assert_allclose(scorer.score(ROWS), logits.sigmoid().detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (CustomModule(lambda logit, _: logit.sigmoid().clamp(1e-7, 1.0)), "return the logit"),
        (CustomModule(lambda z, _: z.sigmoid() / (10 - 9 * z.sigmoid())), "return the logit"),
        (CustomModule(lambda logit, _: logit - logit.mean()), "depends on the other rows"),
        (
            CustomModule(lambda logit, _: logit * 2 if logit.sum() > 0 else logit),
            "cannot be traced",
        ),
        (CustomModule(lambda logit, f: logit / f["tags"].sum(1)), "one finite logit per row"),
        (CustomModule(ad_count=2), "fails on"),
    ],
    ids=[
        "probability",
        "corrected probability",
        "batch statistics",
        "branch",
        "empty list",
        "small table",
    ],
)
def test_export_rejects_incorrect_module(module, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_module(module, FEATURES, ROWS[:1] + ROWS[2:], tmp_path / "custom", check=False)
    assert not list(tmp_path.glob("custom/*"))


@pytest.mark.parametrize(
    ("ad_spec", "message"),
    [
        ({"type": "categorical", "vocabulary": {"a": 1}}, "requires unknown_row"),
        (FEATURES["ad"] | {"vocabulary": ["a"]}, "must map each category"),
        (FEATURES["ad"] | {"vocabulary": {"7": 1, 7: 2}}, "one category"),
        (FEATURES["ad"] | {"contxt": True}, "contxt"),
    ],
)
def test_invalid_feature_spec_error_names_feature(ad_spec, message, tmp_path):
    with pytest.raises(UserError, match=f'"ad".*{message}'):
        export_module(
            CustomModule(), FEATURES | {"ad": ad_spec}, ROWS, tmp_path / "custom", check=False
        )


def test_graph_error_fails_only_causing_request(tmp_path):
    weights = torch.arange(20.0)
    module = CustomModule(lambda logit, features: logit + weights[features["price"].long()] / 20)
    scorer = Scorer(
        export_module(module, FEATURES, ROWS, tmp_path / "store" / "custom", check=False)
    )
    valid_rows = [ROWS[0], ROWS[1]]
    bodies = [{"rows": valid_rows}, {"rows": [ROWS[0] | {"price": 50}]}, {"rows": valid_rows}]
    with Server(tmp_path / "store") as server:
        first, rejected, last = server.post_simultaneously("custom", bodies)
        assert rejected == (422, {"error": "rows: the model cannot score these values"})
        assert first[1]["scores"] == last[1]["scores"] == pytest.approx(scorer.score(valid_rows))
        assert server.client.get("/healthz").status_code == 200


def test_export_supports_boolean_mask(tmp_path):
    def double_masked_logits(logit, features):
        logit, mask = logit.reshape(-1).clone(), features["price"] > 1
        logit[mask] = logit[mask] * 2
        return logit

    scorer = Scorer(
        export_module(
            CustomModule(double_masked_logits), FEATURES, ROWS, tmp_path / "masked", check=False
        )
    )
    reference = CustomModule(
        lambda logit, features: torch.where(features["price"] > 1, logit * 2, logit)
    )
    tensors = {"ad": [1, 2], "price": [0.5, 2], "band": [0, 3], "tags": [[1, 2], [0, 0]]}
    logits = reference.eval()({name: torch.tensor(values) for name, values in tensors.items()})
    np.testing.assert_allclose(scorer.score(ROWS[:2]), logits.sigmoid().detach(), atol=1e-6)


def test_documented_example_matches_pytorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = [
        block
        for block in extract_code_blocks("docs/exporting.md", "python")
        if "export_module" in block
    ]
    namespace = {"__name__": __name__}
    exec(code, namespace)
    features = {"user_id": [1], "ad_id": [2], "price": [math.log1p(3.5)]}
    logit = namespace["model"].eval()(
        {name: torch.tensor(value) for name, value in features.items()}
    )
    score = Scorer("store/ads").score([{"user_id": "u1", "ad_id": "a2", "price": 3.5}])
    assert score == pytest.approx([logit.sigmoid().item()], abs=1e-6)


def test_export_supports_split_into_many_unequal_chunks(tmp_path):
    class SplitModule(nn.Module):
        def forward(self, features):
            chunks = (features["x"][:, None] * torch.arange(60) / 60).split([1, 2] * 20, 1)
            return torch.cat(chunks[::-1], 1)[:, 0]

    bundle = export_module(
        SplitModule(), {"x": {"type": "numeric"}}, [{"x": 1}], tmp_path / "m", check=False
    )
    assert Scorer(bundle).score([{"x": 3}])[0] == pytest.approx(1 / (1 + np.exp(-2.9)))
