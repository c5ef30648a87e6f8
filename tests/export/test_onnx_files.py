"""Export of ONNX files, and `inspect` and `shrink` on their bundles."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import tomli_w

from ctrserve import Scorer, UserError, export_onnx
from ctrserve.cli import main
from ctrserve.export import user_model
from ctrserve.export.compression import graph_search
from ctrserve.export.inspection import report
from tests.support.onnx_graphs import FEATURES, TABLE_SIZE, make_rows, make_weights, parse_model
from tests.support.servers import Server

SINGLE_FEATURES = {name: spec for name, spec in FEATURES.items() if name != "tags"}
WEIGHTS = make_weights(T=(2 * TABLE_SIZE, 32), W=(66, 96), V=(96, 96), H=(96, 1))
WEIGHTS["H"] *= 100
WEIGHTS["V"][8:] /= 50  # nearly of rank 8
WEIGHTS |= {"offsets": [0, TABLE_SIZE], "one": [1], "column": [-1, 1]}
MATRICES = "(int64[N,2] sparse, float[N,2] dense)"
NETWORK = """
    rows = Add(sparse, offsets)  e = Gather(T, rows)  f = Flatten(e)  x = Concat<axis=1>(f, dense)
    p = MatMul(x, W)  h = Relu(p)  q = MatMul(h, V)  i = Relu(q)  z = MatMul(i, H)
"""
ROWS = make_rows(200)


def compute_scores(rows):
    indices = [[FEATURES[n]["vocabulary"].get(row[n], 0) for n in ("user", "ad")] for row in rows]
    embeddings = WEIGHTS["T"][np.add(indices, WEIGHTS["offsets"])].reshape(len(rows), -1)
    x = np.hstack([embeddings, [[row["price"], row["age"]] for row in rows]])
    logits = np.maximum(np.maximum(x @ WEIGHTS["W"], 0) @ WEIGHTS["V"], 0) @ WEIGHTS["H"]
    return 1 / (1 + np.exp(-logits[:, 0]))


def save_model(
    directory, inputs=MATRICES, before="", after="y = Identity(z)", outputs="float y", opset=20
):
    proto = parse_model(f"{inputs} => ({outputs})", f"{before} {NETWORK} {after}", WEIGHTS, opset)
    onnx.save(proto, directory / "model.onnx")
    return directory / "model.onnx"


def export_file(path, features=SINGLE_FEATURES, **options):
    return export_onnx(path, features, path.parent / "store" / "ads", check=False, **options)


def assert_scores_match(bundle, caplog):
    rows = [{name: row[name] for name in SINGLE_FEATURES} for row in ROWS]
    np.testing.assert_allclose(Scorer(bundle).score(rows), compute_scores(ROWS), atol=1e-5)
    assert "without rewrites" not in caplog.text


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 21, 23])
def test_dense_and_sparse_matrices_in_any_opset(opset, tmp_path, caplog):
    assert_scores_match(
        export_file(save_model(tmp_path, opset=opset, after="y = Sigmoid(z)")), caplog
    )


@pytest.mark.parametrize(
    ("inputs", "before", "input_names"),
    [
        (
            "(int32[N] user, int32[N,1] ad_index, double[N,1] price, double[N,1] age)",
            "u = Unsqueeze(user, one)  s = Concat<axis=1>(u, ad_index)  sparse = Cast<to=7>(s)"
            " d = Concat<axis=1>(price, age)  dense = Cast<to=1>(d)",
            {"ad": "ad_index"},
        ),
        (
            "(float[N,4] X)",
            "s, dense = Split<axis=1, num_outputs=2>(X)  sparse = Cast<to=7>(s)",
            {},
        ),
        ("(int64[1,2] sparse, float[1,2] dense)", "", {}),
    ],
    ids=["per feature", "one matrix", "declared batch size"],
)
def test_input_layouts(inputs, before, input_names, tmp_path, caplog):
    features = SINGLE_FEATURES | {n: FEATURES[n] | {"input": x} for n, x in input_names.items()}
    assert_scores_match(export_file(save_model(tmp_path, inputs, before), features), caplog)


@pytest.mark.parametrize(
    ("after", "options"),
    [
        ("y = Squeeze(z, one)", {}),
        ("s = Sigmoid(z)  low = Constant<value_float=1e-7>()  y = Max(s, low)", {}),
        ("o = Sub(z, z)  c = Concat<axis=1>(o, z)  y = Softmax(c)", {}),
        ("o = Sub(z, z)  c = Concat<axis=1>(o, z)  s = Softmax(c)  y = Gather<axis=1>(s, one)", {}),
        (
            "n = Neg(z)  g = Exp(n)  o = Constant<value_float=1.0>()  d = Add(g, o)  y = Reciprocal(d)",
            {},
        ),
        ("y = Sigmoid(z)  other = Neg(z)", {"output": "y"}),
    ],
    ids=["logit", "clamped", "two classes", "second class", "written out", "chosen output"],
)
def test_output_is_recognized_as_logit_or_probability(after, options, tmp_path, caplog):
    outputs = "float other, float y" if options else "float y"
    assert_scores_match(
        export_file(save_model(tmp_path, after=after, outputs=outputs), **options), caplog
    )


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        ({"after": "y = custom.Score(z)"}, {}, 'custom operator "custom.Score"'),
        ({"after": "y = Identity(i)"}, {}, "one or two floats for each row"),
        ({"outputs": "float y, float z"}, {}, "set `output`"),
        ({"after": "y = Reshape(z, one)"}, {}, "fails on a batch"),
        ({}, {"hour": {"type": "numeric"}}, 'input "dense".* fill 3 columns'),
        ({}, {"age": {"type": "numeric", "input": "Dense"}}, 'no input "Dense"'),
        ({}, {"age": {"type": "numeric", "input": "sparse"}}, "has the type INT64"),
        (
            {"inputs": MATRICES[:-1] + ", float[N] w)", "after": "y = Mul(z, w)"},
            {},
            'feeds the graph input "w"',
        ),
    ],
)
def test_unusable_model_is_rejected(model, features, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_file(save_model(tmp_path, **model), SINGLE_FEATURES | features)
    assert not list(tmp_path.glob("store/ads/*"))


@pytest.mark.parametrize("content", [b"", b"not a model", b"PK\x03\x04" + bytes(100)])
def test_other_file_is_rejected(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"cannot load .* as ONNX"):
        export_file(tmp_path / "model.onnx")


def test_external_data_must_be_in_the_directory_of_the_file(tmp_path, monkeypatch, caplog):
    (directory := tmp_path / "model").mkdir()
    path = save_model(directory)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    assert_scores_match(export_file(path), caplog)
    (directory / "weights").rename(tmp_path / "weights")
    (directory / "link").symlink_to(tmp_path / "weights")
    monkeypatch.chdir(directory)
    for location in ("../weights", str(tmp_path / "weights"), "link"):
        proto = onnx.load(path, load_external_data=False)
        for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(UserError, match="cannot load"):
            export_file(path.relative_to(directory))


def test_graph_is_published_unchanged_if_a_rewrite_breaks_parity(tmp_path, monkeypatch, caplog):
    def replace_activations(model, _layout):
        for node in model.graph:
            node.op_type = "Tanh" if node.op_type == "Relu" else node.op_type

    monkeypatch.setattr(user_model, "optimize_graph", replace_activations)
    bundle = export_file(save_model(tmp_path))
    assert "without rewrites" in caplog.text
    caplog.clear()
    assert_scores_match(bundle, caplog)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command beside a model, its features and labeled rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_TIMING_SECONDS", 0)
    save_model(tmp_path)
    description = {"label": "click", "features": SINGLE_FEATURES}
    (tmp_path / "features.toml").write_text(tomli_w.dumps(description))
    for seed, name in enumerate(("log", "valid")):
        rows = make_rows(2000, seed)
        clicks = np.random.default_rng(seed).random(len(rows)) < compute_scores(rows)
        pd.DataFrame(rows).drop(columns="tags").assign(click=clicks).to_parquet(f"{name}.parquet")

    def run_command(command, expected_exit_code=0):
        exit_code, captured = main(command.split()), capsys.readouterr()
        assert exit_code == expected_exit_code, captured.err
        return captured

    return run_command


EXPORT = "export model.onnx --features features.toml --no-check --out store/ads"


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_export_and_inspect_report_the_flops_left_in_fp32(precision, run_command):
    options = (
        f"--precision {precision} --valid valid.parquet --max-auc-drop 0.01 --max-mean-shift 0.1"
    )
    messages = run_command(f"{EXPORT} {options}").err
    inspection = json.loads(run_command("inspect store/ads --json").out)
    head_fraction = 96 / (66 * 96 + 96 * 96 + 96)
    reasons = inspection["fp32_flops"]["reasons"]
    assert reasons["heads and matrices too small to gain"] == pytest.approx(head_fraction, rel=0.1)
    # In fp16, the first layer reads unbounded numbers and would need too many casts and clips.
    expected_fraction = head_fraction * (1 if precision == "int8" else 67)
    assert inspection["fp32_flops"]["fraction"] == pytest.approx(expected_fraction, abs=0.01)
    assert ("range or added casts" in messages) == (precision == "fp16")
    summary = f"{inspection['fp32_flops']['fraction']:.1%} of the FLOPs stayed in fp32"
    assert summary in messages
    assert summary in run_command("inspect store/ads").out
    assert [spectrum["name"] for spectrum in inspection["cross_matrices"]] == ["W", "V"]
    for spectrum in inspection["cross_matrices"]:
        expected = np.linalg.svdvals(WEIGHTS[spectrum["name"]])
        np.testing.assert_allclose(spectrum["singular_values"], expected, rtol=1e-2, atol=1e-5)


def test_shrink_factorizes_a_bundle_that_then_serves(run_command, monkeypatch, tmp_path):
    monkeypatch.setattr(
        graph_search, "measure_latencies_ms", lambda cases, _: range(len(cases), 0, -1)
    )
    assert "--features" in run_command("export model.onnx --out store/ads", 1).err
    run_command(EXPORT)
    shrink = "shrink store/ads log.parquet --valid valid.parquet --out store/small"
    result = json.loads(run_command(f"{shrink} --max-auc-drop 0.005 --json").out)
    assert result["check"]["loss"]["auc_drop"] <= 0.005
    original, small = Scorer("store/ads"), Scorer("store/small")
    assert small.manifest.cost.flops_per_row < 0.75 * original.manifest.cost.flops_per_row
    rows = [{name: row[name] for name in SINGLE_FEATURES} for row in ROWS]
    with Server(tmp_path / "store") as server:
        ((_, response),) = server.post_simultaneously("small", [{"rows": rows}])
    assert np.corrcoef(response["scores"], compute_scores(ROWS))[0, 1] > 0.98
    options = "--valid valid.parquet --max-auc-drop 0.01 --max-mean-shift 0.1"
    run_command(f"export store/small --out store/int8 --precision int8 {options}")
    assert "fp32 bundle" in run_command(shrink.replace("ads", "int8"), 1).err
