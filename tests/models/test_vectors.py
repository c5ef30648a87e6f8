"""A column of float vectors is used as numbers, with the same scores from files and requests."""

import json
import struct

import numpy as np
import pandas as pd
import pytest

import ctrserve
from ctrserve.data.batch_scoring import evaluate_file, score_file
from tests.support.servers import Server

VECTORS = [[0.5, -1.25, 2.0], None, [1.0, 0.0, -3.0]]
INVALID_VECTORS = [[1, 2], [1, 2, 3, 4], [1, None, 3], [1, None, 3, 4], "1,,3", [1, "x", 3], 1]


def generate_log(seed):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(600, 3)).astype(np.float32)
    labels = 2 * (vectors[:, 1] - vectors[:, 2]) > rng.logistic(size=600)
    return pd.DataFrame(
        {"click": labels, "image": [None, *vectors[1:]], "slot": np.arange(600) % 3}
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = {"label": "click", "training": {"epochs": 4, "learning_rate": 0.05, "refit": False}}
    return ctrserve.train(generate_log(0), tmp_path_factory.mktemp("run"), config=config)


@pytest.fixture(scope="module")
def server(run, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    ctrserve.export_run(run, store / "ads")
    with Server(store) as server:
        yield server


def build_rows(vectors):
    return [{"image": vector, "slot": 1} for vector in vectors]


def test_inferred_vector_is_learned(run):
    assert run.config["features"]["image"].items() >= {"type": "vector", "size": 3}.items()
    assert evaluate_file(run, generate_log(1)).auc > 0.85


def test_text_vectors_are_inferred_and_score_like_lists(tmp_path):
    log = generate_log(0)
    texts = [None, *("  ".join(map(str, vector)) for vector in log["image"][1:])]
    log.assign(image=texts).to_csv(tmp_path / "log.csv")
    config = {"label": "click", "training": {"epochs": 1}}
    run = ctrserve.train(tmp_path / "log.csv", tmp_path / "run", config=config)
    ((scores, _),) = score_file(run, tmp_path / "log.csv")
    assert run.encoder.layout.number_width == 3
    np.testing.assert_allclose(scores, run.score(log[["image", "slot"]]), atol=1e-6)


def test_every_request_format_gives_the_same_scores(run, server):
    expected = pytest.approx(run.score(build_rows(VECTORS)), abs=1e-5)
    bodies = [
        {"rows": build_rows(VECTORS)},
        {"rows": build_rows(["0.5, -1.25,2", "", [1, 0, "-3"]])},
        {"context": {"slot": 1}, "columns": {"image": [VECTORS[0], [], VECTORS[2]]}},
    ]
    for body in bodies:
        response = server.client.post("/v1/models/ads/score", json=body).json()
        assert response.get("scores") == expected, response


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_v2_tensor_must_have_the_vector_size(run, server, is_binary, size):
    image = {"name": "image", "datatype": "FP32", "shape": [1, size]}
    image |= (
        {"parameters": {"binary_data_size": 4 * size}} if is_binary else {"data": VECTORS[0][:size]}
    )
    slot = {"name": "slot", "datatype": "INT64", "shape": [1], "data": [1]}
    header = json.dumps({"inputs": [image, slot]}).encode()
    response = server.client.post(
        "/v2/models/ads/infer",
        content=header + is_binary * struct.pack(f"<{size}f", *VECTORS[0][:size]),
        headers={"Inference-Header-Content-Length": str(len(header))} if is_binary else {},
    )
    if size == 3:
        expected = run.score(build_rows(VECTORS[:1]))
        assert response.json()["outputs"][0]["data"] == pytest.approx(expected, abs=1e-5)
    else:
        assert "a vector of 3 numbers" in response.json()["error"]


@pytest.mark.parametrize("vector", INVALID_VECTORS, ids=str)
def test_invalid_vector_is_rejected_with_its_row(run, server, vector):
    rows = build_rows([VECTORS[0], vector])
    response = server.client.post("/v1/models/ads/score", json={"rows": rows})
    assert "rows[1].image: expected a vector of 3 numbers" in response.json()["error"]
    with pytest.raises(ctrserve.UserError, match='row 2, column "image": expected a vector'):
        list(score_file(run, pd.DataFrame(rows)))
