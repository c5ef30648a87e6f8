"""Users' models behind their own preprocessing: on KuaiRand, and as the manual shows them."""

import warnings
import zlib
from functools import partial

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from sklearn.utils import murmurhash3_32

from benchmarks.user_models import FullRankCross, LowRankCross, MixtureCross, UserDcn
from ctrserve import Scorer, export_module
from ctrserve.cli import main
from tests.support.manual import extract_code_blocks, extract_commands

DURATIONS, FOLLOWS = [7000, 15000, 60000], [0, 10, 100]
UPLOAD_TYPES = {"longimport": 1, "shortimport": 2, "web": 3}
FEATURES = {
    "user_id": {"type": "categorical", "hash": "crc32", "hash_buckets": 5000, "context": True},
    "video_id": {"type": "categorical", "hash": "murmur3", "hash_buckets": 3000},
    "music_id": {"type": "categorical", "hash": "modulo", "hash_buckets": 997},
    "hour": {"type": "categorical", "vocabulary": "ids", "size": 24, "unknown_row": 0},
    "upload_type": {
        "type": "categorical",
        "vocabulary": UPLOAD_TYPES,
        "unknown_row": 0,
        "lowercase": True,
    },
    "pair": {
        "type": "categorical",
        "cross": ["tab", "video_type"],
        "hash": "crc32",
        "hash_buckets": 50,
    },
    "duration_ms": {"type": "buckets", "boundaries": DURATIONS, "right": True, "missing_row": 0},
    "follow_user_num": {
        "type": "buckets",
        "boundaries": FOLLOWS,
        "missing_row": 0,
        "context": True,
    },
    "tag": {
        "type": "list",
        "hash": "modulo",
        "hash_buckets": 70,
        "first_id": 1,
        "max_length": 3,
        "padding_row": 0,
    },
    "fans_user_num": {"type": "numeric", "log": True, "context": True},
    "register_days": {"type": "numeric", "shift": 1000, "scale": 700, "context": True},
}
TABLE_SIZES = dict(zip(FEATURES, [5000, 3000, 997, 24, 4, 50, 4, 4, 71], strict=False))
NUMBER_NAMES = ["fans_user_num", "register_days"]
COLUMNS = [*(name for name in FEATURES if name != "pair"), "tab", "video_type"]


def preprocess(frame):
    """The user's pipeline, which shares no code with the encoder."""
    tags = [[1 + int(tag) % 70 for tag in text.split(",") if tag] for text in frame.tag.fillna("")]
    pairs = frame.tab.astype(str) + "_" + frame.video_type
    columns = {
        "user_id": [zlib.crc32(str(value).encode()) % 5000 for value in frame.user_id],
        "video_id": [murmurhash3_32(str(value)) % 3000 for value in frame.video_id],
        "music_id": frame.music_id % 997,
        "hour": frame.hour,
        "upload_type": [UPLOAD_TYPES.get(value.lower(), 0) for value in frame.upload_type],
        "pair": [zlib.crc32(pair.encode()) % 50 for pair in pairs],
        "duration_ms": torch.bucketize(
            torch.tensor(list(frame.duration_ms)), torch.tensor(DURATIONS)
        ).tolist(),
        "follow_user_num": np.digitize(frame.follow_user_num, FOLLOWS).tolist(),
        "tag": [[*items, 0, 0, 0][:3] for items in tags],
        "fans_user_num": np.log1p(frame.fans_user_num),
        "register_days": (frame.register_days - 1000) / 700,
    }
    return {name: torch.tensor(list(values)) for name, values in columns.items()}


def predict_clicks(module, frame):
    with torch.no_grad():
        return module.eval()(preprocess(frame)).sigmoid().numpy().ravel()


@pytest.mark.parametrize(
    "build_cross_layer",
    [FullRankCross, partial(LowRankCross, rank=8), partial(MixtureCross, rank=8, expert_count=2)],
    ids=["full rank", "low rank", "mixture"],
)
def test_scores_match_the_users_pipeline_on_unseen_ids(build_cross_layer, shared, tmp_path):
    torch.manual_seed(0)
    module = UserDcn(TABLE_SIZES, ["tag"], NUMBER_NAMES, build_cross_layer, depth=2, hidden=[32])
    frame = pd.read_parquet(shared / "data/kuairand/valid.parquet", columns=COLUMNS)
    frame[:200].to_parquet(sample := tmp_path / "sample.parquet")
    check = sample, predict_clicks(module, frame[:200])
    bundle = export_module(module, FEATURES, sample, tmp_path / "feed", check=check)
    assert all(node.op_type != "Loop" for node in onnx.load(bundle / "model.onnx").graph.node)
    unseen = frame[200:4200].copy()
    unseen.loc[::2, ["user_id", "video_id", "music_id"]] += 2**60 + 1
    np.testing.assert_allclose(
        Scorer(bundle).score(unseen), predict_clicks(module, unseen), atol=1e-5
    )


def test_documented_module_and_onnx_file_give_the_users_scores(tmp_path, monkeypatch):
    page, namespace = "docs/own-models.md", {"__name__": __name__}
    monkeypatch.chdir(tmp_path)
    model_code, module_code, onnx_code = extract_code_blocks(page, "python")
    assert len(module_code.splitlines()) < 25
    with warnings.catch_warnings(action="ignore"):  # the exporter's deprecation warnings
        exec(model_code + module_code + onnx_code, namespace)
    (tmp_path / "features.toml").write_text(extract_code_blocks(page, "toml")[0])
    assert main(extract_commands(page)[0]) == 0
    for name in ("store/ads", "store/ads-onnx"):
        scores = Scorer(name).score(namespace["rows"])
        np.testing.assert_allclose(scores, namespace["expected"], atol=1e-5)
