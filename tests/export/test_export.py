"""Export: tracing, ONNX Runtime parity, and which models are published or rejected."""

import json
import shutil
import signal
import subprocess

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from ctrserve import Scorer, UserError, export_run
from ctrserve.export.folding import network as folded_network
from ctrserve.features.schema import Categorical, Numeric
from ctrserve.models.run import Run
from tests.support.ads import FEATURES, make_ad_rows, make_ad_run, split_context
from tests.support.servers import CTRSERVE_COMMAND, run_ctrserve, wait_until

WIDE_ARCHITECTURE = {"embedding_dim": 32, "hidden": (192, 48), "rank": 16}


def make_mixed_context_rows():
    """Return the rows of four requests, then rows whose context features all differ."""
    requests = [split_context(make_ad_rows(size, seed=size)) for size in (1, 2, 30, 300)]
    return [row | context for context, rows in requests for row in rows] + make_ad_rows(50, seed=9)


def list_operators(bundle):
    graph = onnx.load(bundle / "model.onnx", load_external_data=False).graph
    return [node.op_type for node in graph.node]


@pytest.mark.parametrize(
    "architecture",
    [
        {"kind": "lr"},
        {"kind": "fm"},
        {"kind": "dnn", "batch_norm": False},
        {"kind": "deepfm", **WIDE_ARCHITECTURE},
        {"kind": "dcn", "structure": "stacked-parallel"},
        {"kind": "dcn-v2", **WIDE_ARCHITECTURE},
        {"kind": "dcn-lowrank", "structure": "cross-only"},
        {"kind": "dcn-mix", "structure": "stacked", "gate": "sigmoid"},
        {"kind": "cin", "cin_activation": "relu", "cin_split_half": True},
        {"kind": "xdeepfm"},
    ],
    ids=lambda architecture: architecture["kind"],
)
def test_each_model_type_matches_pytorch(architecture, tmp_path):
    run = make_ad_run(**architecture)
    scorer, rows = Scorer(export_run(run, tmp_path / "ads")), make_mixed_context_rows()
    expected = run.score(rows)
    np.testing.assert_allclose(scorer.score(rows), expected, rtol=0, atol=1e-5)
    single_row_scores = [scorer.score([row])[0] for row in rows[:20]]
    np.testing.assert_allclose(single_row_scores, expected[:20], rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def validation_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("valid") / "valid.jsonl"
    rows = make_ad_rows(3000, seed=77)
    clicks = np.random.default_rng(0).random(len(rows)) < make_ad_run(**WIDE_ARCHITECTURE).score(
        rows
    )
    lines = (
        json.dumps(row | {"click": int(click)}) for row, click in zip(rows, clicks, strict=True)
    )
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("model_type", ["dcn-v2", "dcn-mix", "dcn", "xdeepfm"])
def test_int8_scores_are_accurate_and_batch_independent(model_type, tmp_path):
    run = make_ad_run(kind=model_type, sample_rows=600, **WIDE_ARCHITECTURE)
    bundle = export_run(run, tmp_path / "ads", precision="int8", max_auc_drop=0.002)
    scorer, rows = Scorer(bundle), make_mixed_context_rows()
    assert "MatMulIntegerToFloat" in list_operators(bundle)
    batch_scores = scorer.score(rows)
    assert 0 < np.abs(batch_scores - run.score(rows)).mean() < 0.004
    single_row_scores = [scorer.score([row])[0] for row in rows]
    np.testing.assert_allclose(single_row_scores, batch_scores, rtol=0, atol=1e-6)
    scores_with_outlier = scorer.score([rows[0] | {"price": 1e6}, *rows])[1:]
    np.testing.assert_allclose(scores_with_outlier, batch_scores, rtol=0, atol=1e-6)


def test_int8_export_enforces_budget_on_held_out_rows(validation_file, tmp_path):
    features = [replace(f, size=5000) if f.name == "ad" else f for f in FEATURES]
    make_ad_run(features=features, **WIDE_ARCHITECTURE).save(tmp_path / "run")
    model_directory = tmp_path / "store" / "ads"
    command = ["export", tmp_path / "run", "--out", model_directory, "--precision", "int8"]
    result = run_ctrserve(*command, "--valid", validation_file, "--max-auc-drop", 0.002)
    assert (result.returncode, result.stdout) == (0, f"{model_directory / '1'}\n"), result.stderr
    assert "fp32 to int8 on 2,700 rows: auc" in result.stderr
    manifest = json.loads((model_directory / "1" / "manifest.json").read_text())
    comparison = manifest["checks"]["precision"]
    assert comparison["auc_drop"] == comparison["fp32"]["auc"] - comparison["exported"]["auc"]
    assert manifest["cost"]["weight_bytes"] < 2 * manifest["cost"]["parameters"]
    with pytest.raises(UserError, match=r"past --max-auc-drop .* nothing was published"):
        export_run(
            tmp_path / "run",
            model_directory,
            precision="int8",
            valid=validation_file,
            max_mean_shift=0,
        )
    assert [path.name for path in model_directory.iterdir() if path.is_dir()] == ["1"]


def test_int8_export_requires_real_rows_and_accepts_duplicates(tmp_path):
    run = make_ad_run(features=[FEATURES[0]], kind="dnn", **WIDE_ARCHITECTURE)
    run.sample_is_synthetic = True
    run.save(tmp_path / "run")
    with pytest.raises(UserError, match="imported without any; pass a file of rows with --valid"):
        export_run(tmp_path / "run", tmp_path / "ads", precision="int8")
    (tmp_path / "valid.csv").write_text("user\n" + "1\n2\n3\n" * 100)
    bundle = export_run(run, tmp_path / "ads", precision="int8", valid=tmp_path / "valid.csv")
    assert 260 <= Scorer(bundle).manifest.checks["precision"]["rows"] <= 270


def test_export_rejects_graph_that_differs_from_pytorch(ads_run, tmp_path, monkeypatch):
    make_constant = folded_network.make_constant
    monkeypatch.setattr(
        folded_network, "make_constant", lambda weights: make_constant(weights * 1.001)
    )
    with pytest.raises(UserError, match="differs from the original model"):
        export_run(ads_run, tmp_path / "ads")
    assert not (tmp_path / "ads").exists()


def test_bundle_omits_local_paths_and_run_omits_pickles(ads_store, ads_run, tmp_path):
    for path in (ads_store / "ads" / "1").iterdir():
        assert b".py" not in path.read_bytes()
        assert str(ads_store).encode() not in path.read_bytes()
    ads_run.save(tmp_path / "run")
    assert {path.suffix for path in (tmp_path / "run").iterdir()} == {
        ".json",
        ".npy",
        ".safetensors",
    }
    rows = make_ad_rows(5)
    assert Run.load(tmp_path / "run").score(rows).tolist() == ads_run.score(rows).tolist()


def test_breaking_schema_change_requires_hold(ads_store, tmp_path):
    model_directory = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    required_features = [replace(feature, optional=False) for feature in FEATURES]
    extended_run = make_ad_run(
        kind="lr", features=[*required_features, Categorical(name="page", size=5)]
    )
    with pytest.raises(UserError, match=r'requires the new feature "page".*--hold'):
        export_run(extended_run, model_directory)
    retyped_features = [Numeric(name="user") if f.name == "user" else f for f in FEATURES]
    with pytest.raises(UserError, match='"user" changes from categorical to numeric'):
        export_run(make_ad_run(kind="lr", features=retyped_features), model_directory)
    scorer = Scorer(export_run(extended_run, model_directory, hold=True))
    optional_names = [
        column.name for column in scorer.encoder.schema.get_columns() if column.optional
    ]
    assert (scorer.path.name, scorer.manifest.held, optional_names) == ("2", True, ["age", "slot"])


@pytest.mark.parametrize(
    ("output_path", "message"),
    [("", "is a store"), ("ads/1", "is a bundle"), ("my ads", "cannot name a model")],
)
def test_export_rejects_invalid_model_directory(ads_run, ads_store, output_path, message):
    with pytest.raises(UserError, match=message):
        export_run(ads_run, ads_store / output_path)


def test_killed_export_leaves_store_unchanged(ads_run, ads_store, tmp_path):
    model_directory = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    ads_run.save(tmp_path / "run")
    with subprocess.Popen(
        [*CTRSERVE_COMMAND, "export", tmp_path / "run", "--out", model_directory]
    ) as process:
        wait_until(lambda: list(model_directory.glob(".staging-*/model.onnx")), timeout_seconds=200)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert Scorer(model_directory).path.name == "1"
    assert export_run(ads_run, model_directory).name == "2"
