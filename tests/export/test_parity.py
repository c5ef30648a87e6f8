"""The comparison with the user's own predictions, and its diagnosis of a wrong description."""

import tomllib
import zlib
from functools import partial

import numpy as np
import onnx.parser
import pandas as pd
import pyarrow as pa
import pytest
import tomli_w
import torch
from sklearn.utils import murmurhash3_32
from torch import nn

from ctrserve import Scorer, UserError, export_module, export_onnx, import_checkpoint
from ctrserve.cli import main
from ctrserve.export.custom_module import _ModuleAdapter
from ctrserve.export.feature_description import build_encoder
from ctrserve.models.parity.comparison import check_predictions
from ctrserve.models.parity.reference import load_reference
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.store.bundle import read_manifest
from tests.support import foreign_models
from tests.support.manual import extract_code_blocks
from tests.support.servers import Server

BOUNDARIES = [0.7, 2.0, 5.0]
HASHED = {"type": "categorical", "hash_buckets": 101}
FEATURES = {
    "user": HASHED | {"hash": "modulo"},
    "author": HASHED | {"hash": "murmur3", "seed": 42, "lowercase": True},
    "pair": HASHED | {"hash": "crc32", "cross": ["user", "author"]},
    "price": {
        "type": "buckets",
        "boundaries": BOUNDARIES,
        "right": True,
        "dtype": "float32",
        "fill": 0,
    },
    "age": {"type": "numeric", "shift": 35, "scale": 12, "fill": 30},
    "length": {"type": "numeric", "log": True},
}
_RNG = np.random.default_rng(0)
ROWS = [
    {
        "user": int(_RNG.integers(-(2**63), 2**63)),
        "author": f"Author{_RNG.integers(10**6)}",
        "price": int(_RNG.integers(70)) / 10,
        "age": int(_RNG.integers(18, 70)) if index % 10 else None,
        "length": float(_RNG.exponential(5)),
    }
    for index in range(300)
]


class CrossModule(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(101, 4) for _ in range(4))
        self.cross, self.head = nn.Linear(18, 18), nn.Linear(18, 1)

    def forward(self, features):
        *ids, age, length = (features[name] for name in FEATURES)
        vectors = [table(indices) for table, indices in zip(self.tables, ids, strict=True)]
        x0 = torch.cat([*vectors, age[:, None], length[:, None]], 1)
        return self.head(x0 * self.cross(x0) + x0)


MODULE = CrossModule().eval()


def preprocess_rows():
    """The user's own preprocessing."""
    columns = {
        "user": [row["user"] % 101 for row in ROWS],
        "author": [murmurhash3_32(row["author"].lower(), 42) % 101 for row in ROWS],
        "pair": [zlib.crc32(f"{row['user']}_{row['author']}".encode()) % 101 for row in ROWS],
        "price": [row["price"] for row in ROWS],
        "age": [((row["age"] or 30) - 35) / 12 for row in ROWS],
        "length": [float(np.log1p(row["length"])) for row in ROWS],
    }
    tensors = {name: torch.tensor(values) for name, values in columns.items()}
    return tensors | {"price": torch.bucketize(tensors["price"], torch.tensor(BOUNDARIES))}


def predict_scores(**overrides):
    return MODULE(preprocess_rows() | overrides).sigmoid().detach()


def run_check(features, expected, rows=ROWS):
    encoder = build_encoder(features, None)
    compute_logits = partial(compute_torch_logits, _ModuleAdapter(MODULE, encoder.layout))
    return check_predictions(load_reference((rows, expected), encoder), encoder, compute_logits)


def assert_diagnosis(features, expected, message, names):
    with pytest.raises(UserError, match=message) as error:
        run_check(features, expected)
    assert {name for name in FEATURES if f'"{name}"' in str(error.value)} == set(names)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("price", {"right": False}, "All of these rows lie on a boundary"),
        ("age", {"fill": 0}, "All of these rows have no value"),
        ("author", {"seed": 0}, "match with seed = 42"),
        ("author", {"hash_sign": "unsigned"}, 'match with hash_sign = "signed"'),
        ("author", {"lowercase": False}, "match with lowercase = true"),
        ("pair", {"separator": "|"}, "check its hash, seed"),
        ("user", {"hash_buckets": 100}, "check its hash, seed"),
        ("age", {"shift": 18, "scale": 52}, r"scaler shift = (35|34\.99).*scale = (12|11\.99)"),
        ("age", {"shift": 35.5}, r"scaler shift = (35\b|34\.99)"),
        ("length", {"log": False}, "match with log = true"),
    ],
)
def test_wrong_setting_is_named(name, change, message):
    assert_diagnosis(FEATURES | {name: FEATURES[name] | change}, predict_scores(), message, [name])


def test_uncommon_seed_is_named():
    authors = [murmurhash3_32(row["author"].lower(), 1234) % 101 for row in ROWS]
    assert_diagnosis(FEATURES, predict_scores(author=torch.tensor(authors)), "seed", ["author"])


@pytest.mark.parametrize(("first", "second"), [("age", "length"), ("user", "pair")])
def test_wrong_column_order_is_named(first, second):
    tensors = preprocess_rows()
    expected = predict_scores(**{first: tensors[second], second: tensors[first]})
    assert_diagnosis(FEATURES, expected, "are swapped", [first, second])


@pytest.mark.parametrize("convert", [list, pd.DataFrame, pa.Table.from_pylist])
def test_check_accepts_rows_and_predictions_in_memory(convert):
    scores = predict_scores()
    for expected in (scores, scores.tolist(), pd.Series(scores.numpy()[:, 0])):
        assert run_check(FEATURES, expected, convert(ROWS))["rows"] == len(ROWS)


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ([0.5], "has 300 rows, but expected has 1"),
        ([-2.0] * 300, "apply the sigmoid"),
        (np.zeros((300, 2)), "one probability per row"),
        (object(), "must be a file or an array"),
    ],
)
def test_check_rejects_invalid_predictions(expected, message):
    with pytest.raises(UserError, match=message):
        run_check(FEATURES, expected)


def test_module_is_checked_by_default_and_served_exactly(tmp_path):
    out, expected = tmp_path / "store" / "ads", predict_scores()[:, 0].numpy()
    with pytest.raises(UserError, match="check=False"):
        export_module(MODULE, FEATURES, ROWS, out)
    bundle = export_module(MODULE, FEATURES, ROWS, out, check=(ROWS, expected))
    assert read_manifest(bundle).checks["predictions"]["rows"] == len(ROWS)
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    datatypes = {"user": "INT64", "author": "BYTES"}
    inputs = [
        {"name": name, "shape": [len(ROWS)], "datatype": datatypes.get(name, "FP64"), "data": data}
        for name, data in columns.items()
    ]
    with Server(tmp_path / "store") as server:
        for body in ({"rows": ROWS}, {"columns": columns}):
            assert server.fetch_scores("ads", body) == pytest.approx(expected, abs=1e-5)
        response = server.client.post("/v2/models/ads/infer", json={"inputs": inputs})
        assert response.json()["outputs"][0]["data"] == pytest.approx(expected, abs=1e-5)


def test_onnx_file_is_checked_by_default(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tensors, shapes = preprocess_rows(), {name: {0: torch.export.Dim.DYNAMIC} for name in FEATURES}
    torch.onnx.export(
        MODULE,
        (tensors, {}),
        "model.onnx",
        input_names=list(FEATURES),
        dynamic_shapes=(shapes,),
        verbose=False,
    )
    pd.DataFrame(ROWS).to_csv("rows.csv", index=False)
    np.savetxt("expected.csv", predict_scores())
    path = tmp_path / "features.toml"
    command = ["export", "model.onnx", "--features", path.name, "--out", "store/ads"]
    checked_command = [*command, "--check", "rows.csv", "expected.csv"]
    wrong_price = FEATURES["price"] | {"right": False}
    path.write_text(tomli_w.dumps({"features": FEATURES | {"price": wrong_price}}))
    for arguments, message in ((command, "--no-check"), (checked_command, 'boundary of "price"')):
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("store/ads/*"))
    path.write_text(tomli_w.dumps({"features": FEATURES}))
    assert main(checked_command) == 0
    assert Scorer("store/ads").score(ROWS) == pytest.approx(
        predict_scores()[:, 0].numpy(), abs=1e-5
    )


def test_column_order_that_overflows_table_is_named(tmp_path):
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        ads (int64[n, 2] sparse) => (float[n] logit) <float[2] table = {1, 2}, int64 zero = {0}> {
            column = Gather<axis = 1>(sparse, zero)
            logit = Gather(table, column)
        }
    """)
    onnx.save(graph, tmp_path / "model.onnx")
    features = {"user": FEATURES["user"], "author": FEATURES["author"] | {"hash_buckets": 2}}
    with pytest.raises(UserError, match=r"of the feature user.*the order of the features"):
        export_onnx(
            tmp_path / "model.onnx", features, tmp_path / "ads", check=(ROWS, predict_scores())
        )


def test_import_accepts_same_description(tmp_path):
    check = foreign_models.write_rechub_model(tmp_path)
    number = {"type": "numeric", "scaler": "preprocess.pkl:scaler"}
    category = {
        "type": "categorical",
        "vocabulary": "preprocess.pkl:encoders/{name}",
        "unknown_row": 0,
    }
    tags = {"type": "list", "vocabulary": "preprocess.pkl:tags", "separator": "|", "max_length": 3}
    features = {
        "price": number,
        "age": number,
        "tags": tags | {"unknown_row": -1, "padding_row": -1},
    }
    features |= {"item": category, "city": category | {"fill": "-1"}}
    config = {"checkpoint": "model.pth", "activation": "relu", "features": features}
    (tmp_path / "import.toml").write_text(tomli_w.dumps(config))
    run = import_checkpoint("rechub", tmp_path, tmp_path / "run", check=check)
    assert run.metrics["check"]["rows"] == 40

    features["item"] = {"type": "categorical", "hash": "modulo", "hash_buckets": 4}
    (tmp_path / "import.toml").write_text(tomli_w.dumps(config))
    hashed_run = import_checkpoint("rechub", tmp_path, tmp_path / "hashed", check=False)
    row = {"price": 1, "age": 2, "tags": "a", "city": "Oslo"}
    expected = run.score([row | {"item": foreign_models.ITEMS[2]}])
    assert hashed_run.score([row | {"item": 2**63 + 2}]) == pytest.approx(expected)


def test_documented_description_encodes_row():
    (text,) = extract_code_blocks("docs/feature-description.md", "toml")
    encoder = build_encoder(tomllib.loads(text)["features"], None)
    ids, numbers = encoder.encode_features([{"tab": "Home", "author": 7, "price": 2, "age": 47}])
    rows = ids[0] - [rows.start for rows in encoder.layout.table_rows.values()]
    assert rows.tolist() == [1, zlib.crc32(b"7") % 5000, murmurhash3_32("7_Home") % 9973, 1]
    assert numbers.tolist() == [[1]]
