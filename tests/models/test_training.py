"""End-to-end tests of training, scoring and evaluation."""

import copy
import json
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

import ctrserve
from ctrserve.cli import main
from ctrserve.data.batch_scoring import evaluate_file
from ctrserve.data.synthetic_log import (
    build_demo_config,
    build_demo_request,
    generate_demo_log,
    write_demo_log,
)
from ctrserve.features.layout import PADDING_ID, Layout
from ctrserve.features.schema import Categorical, Schema
from ctrserve.models.architecture import Architecture, ModelType
from ctrserve.models.network import Network
from ctrserve.models.run import Run
from ctrserve.models.training import optimizer
from ctrserve.models.training.config import read_config
from ctrserve.models.training.cpu_settings import limit_threads
from ctrserve.models.training.defaults import apply_defaults
from ctrserve.models.training.loop import TrainingBatch, TrainingLoop

FAST_TRAINING = {"epochs": 2, "batch_size": 128, "refit": False}


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    write_demo_log(path, 1500)
    return path


@pytest.fixture(scope="module")
def run_directory(log_path):
    directory = log_path.parent / "run"
    ctrserve.train(
        log_path, directory, config={"label": "click", "training": FAST_TRAINING | {"refit": True}}
    )
    return directory


def train_on_rows(rows, directory, **config):
    (directory / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ctrserve.train(directory / "log.jsonl", directory / "run", config=config, label="y")


def test_default_model_learns_crosses_and_corrects_negative_downsampling(tmp_path):
    table = generate_demo_log(30_000)
    keep_mask = (table["click"].to_numpy() == 1) | (np.arange(len(table)) % 3 == 0)
    pyarrow.parquet.write_table(table.filter(keep_mask), tmp_path / "log.parquet")
    write_demo_log(tmp_path / "test.csv", 20_000, seed=1)
    config = build_demo_config() | {"training": {"negative_keep_rate": 1 / 3}}
    run = ctrserve.train(tmp_path / "log.parquet", tmp_path / "run", config=config)
    metrics = evaluate_file(run, tmp_path / "test.csv")
    assert metrics.auc > 0.76  # a model without crosses reaches 0.61
    assert metrics.calibration == pytest.approx(1, abs=0.05)
    assert len(run.score(**build_demo_request())) == 2

    aucs = [epoch["auc"] for epoch in run.metrics["epochs"]]
    learning_rates = [epoch["learning_rate"] for epoch in run.metrics["epochs"]]
    assert run.metrics["validation"]["auc"] == pytest.approx(max(aucs), abs=1e-5)
    assert run.metrics["best_epoch"] < len(aucs) < 30
    assert learning_rates[-1] < learning_rates[0]


@pytest.mark.parametrize("model_type", get_args(ModelType))
def test_every_model_type_fits_separable_data(tmp_path, model_type):
    rows = [{"a": n % 7, "x": n % 11 / 2, "y": n % 7 < 3} for n in range(600)]
    features = {"a": {"type": "categorical"}, "x": {"type": "numeric"}}
    run = train_on_rows(
        rows,
        tmp_path,
        features=features,
        model={"kind": model_type},
        training=FAST_TRAINING | {"batch_size": 16},
    )
    assert evaluate_file(Run.load(tmp_path / "run"), tmp_path / "log.jsonl").auc > 0.95
    assert run.network.architecture.kind == model_type


def test_saved_config_reproduces_model_unless_seed_changes(run_directory, log_path, tmp_path):
    original_run = Run.load(run_directory)
    retrained_run = ctrserve.train(
        log_path, tmp_path / "retrained_run", config=run_directory / "config.toml"
    )
    np.testing.assert_array_equal(
        retrained_run.score(original_run.sample), original_run.score(original_run.sample)
    )
    config = dict(original_run.config, training=original_run.config["training"] | {"seed": 1})
    other_run = ctrserve.train(log_path, tmp_path / "other_run", config=config)
    assert not np.allclose(
        other_run.score(original_run.sample), original_run.score(original_run.sample)
    )


def test_training_is_independent_of_file_format_and_column_order(run_directory, tmp_path):
    table, original_run = generate_demo_log(1500), Run.load(run_directory)
    pyarrow.parquet.write_table(table.select(table.column_names[::-1]), tmp_path / "log.parquet")
    config = {"label": "click", "training": FAST_TRAINING | {"refit": True}}
    other_run = ctrserve.train(tmp_path / "log.parquet", tmp_path / "run", config=config)
    np.testing.assert_array_equal(
        other_run.score(original_run.sample), original_run.score(original_run.sample)
    )


def test_training_and_scoring_ignore_surrounding_spaces(tmp_path):
    rows = [{"a": "xz"[n % 2], "n": n % 5 or None, "tags": "p,q", "y": n % 2} for n in range(40)]
    padded = [
        row | {"a": f" {row['a']}  ", "n": f"{row['n'] or ''} ", "tags": "p , q"} for row in rows
    ]
    features = {"a": {"type": "categorical"}, "n": {"type": "numeric"}, "tags": {"type": "list"}}
    scores = []
    for name, training_rows in [("clean", rows), ("padded", padded)]:
        (tmp_path / name).mkdir()
        train_on_rows(training_rows, tmp_path / name, features=features, training=FAST_TRAINING)
        run = Run.load(tmp_path / name / "run")
        scores += [run.score(rows), run.score(padded)]
    np.testing.assert_array_equal(scores, [scores[0]] * 4)
    assert scores[0][0] != scores[0][1]


def test_training_fits_schema_and_updates_unknown_rows(tmp_path):
    rows = [
        {
            "a": n % 2 if n else "rare",
            "b": n % 3 or None,
            "tags": [n % 2],
            "h": n,
            "note": "",
            "y": n % 2,
        }
        for n in range(400)
    ]
    features = {
        "tags": {"type": "list"},
        "a": {"type": "categorical", "context": True},
        "b": {"type": "numeric"},
        "h": {"type": "categorical", "hash_buckets": 10, "optional": True},
    }
    training = FAST_TRAINING | {"min_count": 2, "embedding_l2": 0, "id_dropout": 0.1}
    run = train_on_rows(rows, tmp_path, features=features, training=training)
    schema, layout = run.encoder.schema, run.encoder.layout
    tags, a, b, h = schema.features
    assert [feature.optional for feature in schema.features] == [False, False, True, True]
    assert (a.size, a.context, h.size, h.hashed) == (4, True, 12, True)
    assert schema.ignored == ("note", "y")
    assert (a.missing_row, h.missing_row) == (a.unknown_row, h.unknown_row)
    assert b.missing_row != b.unknown_row
    assert set(run.sample[0]) == set(features)

    torch.manual_seed(0)
    initial_network = Network(layout, run.network.architecture)
    is_updated = (initial_network.embedding.table != run.network.embedding.table).any(1)
    assert all(is_updated[layout.table_rows[f.name]][f.unknown_row] for f in (tags, a, b, h))
    assert not is_updated[layout.table_rows["a"]][
        1
    ]  # control: an untrained row keeps its initial value
    assert not run.network.embedding.table[PADDING_ID].any()


@pytest.mark.parametrize("row_count", [2, 33])
@pytest.mark.parametrize("encoding", ["scalar", "embedding", "buckets"])
def test_batch_norm_model_handles_few_rows_and_extreme_values(tmp_path, row_count, encoding):
    rows = [{"x": 10.0**n, "empty": None, "y": n % 2} for n in range(row_count)]
    features = {name: {"type": "numeric", "encoding": encoding} for name in ("x", "empty")}
    config = {"model": {"batch_norm": True}, "training": {"batch_size": 32, "epochs": 2}}
    run = train_on_rows(rows, tmp_path, features=features, **config)
    scores = run.score({"x": [-3e38, None, 3e38], "empty": [3e38, None, 0]})
    assert ((scores > 0) & (scores < 1)).all()


def build_single_feature_network(**options):
    torch.manual_seed(0)
    layout = Layout(Schema(features=(Categorical(name="a", size=20),)))
    return Network(layout, Architecture(**options))


@pytest.mark.parametrize("max_dense_weight_count", [0, 10**6], ids=["lazy", "dense"])
def test_dense_and_lazy_updates_minimize_regularized_loss(monkeypatch, max_dense_weight_count):
    """At the minimum, each row's gradient `frequency * (score - target) + l2 * weight` is zero."""
    monkeypatch.setattr(optimizer, "MAX_DENSE_WEIGHT_COUNT", max_dense_weight_count)
    network, l2 = build_single_feature_network(kind="lr"), 0.02
    ids, targets = torch.arange(1, 21)[:, None], torch.linspace(0.05, 0.95, 20)
    batches = [TrainingBatch(ids[n::5], torch.empty(4, 0), targets[n::5]) for n in range(5)] * 30
    TrainingLoop(network, lambda: batches, 600, embedding_l2=1.0, linear_l2=l2).run_schedule(
        [0.03, 0.01, 0.003]
    )
    with torch.no_grad():
        errors = network(ids, torch.empty(20, 0)).sigmoid() - targets
        np.testing.assert_allclose(
            network.linear.embedding.table[1:, 0], -errors / 20 / l2, atol=0.03
        )


def test_limit_threads_uses_one_thread_only_for_small_batches():
    network, original_thread_count = torch.nn.Linear(1000, 100), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for batch_size, expected_thread_count in [(32, 1), (4096, 2)]:
            with limit_threads(network, batch_size):
                assert torch.get_num_threads() == expected_thread_count
            assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)


def test_training_detects_json_key_after_first_chunk(tmp_path):
    rows = [{"a": n % 3, "y": n % 2} | ({"late": "x"} if n > 17_000 else {}) for n in range(17_100)]
    run = train_on_rows(rows, tmp_path, training=FAST_TRAINING | {"epochs": 1, "batch_size": 4096})
    assert [feature.name for feature in run.encoder.schema.features] == ["a", "late"]


def test_balance_loss_equalizes_expert_loads():
    initial_network = build_single_feature_network(
        kind="dcn-mix", cross_layers=1, structure="cross-only"
    )
    initial_network.embedding.table.data[1:] += 0.5
    initial_network.cross[0].w.data[0] = 1
    batch = TrainingBatch(torch.arange(1, 21)[:, None], torch.empty(20, 0), torch.full((20,), 0.5))
    max_expert_loads = []
    for weight in (0.0, 1.0):
        network = copy.deepcopy(initial_network)
        TrainingLoop(network, lambda: [batch] * 60, 1200, balance_loss=weight).run_schedule([0.02])
        max_expert_loads.append(
            network.cross[0].compute_gates(network.embedding.table[1:]).mean(0).max()
        )
    assert max_expert_loads[1] < 0.35 < 0.6 < max_expert_loads[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lable": "x"}, 'unknown key "lable"; did you mean "label"'),
        ({"training": {"epoch": 3}}, 'training: unknown key "epoch"; did you mean "epochs"'),
        ({"training": {"learning_rate": float("nan")}}, "training.learning_rate: expected float"),
        ({"model": {"kind": "dcn3"}}, "model.kind: .*choose from lr, fm"),
        ({"model": {"hidden": [4, 0]}}, r"model.hidden\[1\]: expected int >= 1"),
        ({"features": {"a": {}}}, "features.a: missing required field `type`; the types are"),
        ({"features": {"a": {"type": "text"}}}, "features.a.type: .*categorical, numeric, list"),
        ({"features": {"a": {"type": "numeric", "separator": ","}}}, "features.a: unknown key"),
        ({"features": {"click": {"type": "numeric"}}}, "cannot also be a feature"),
        ({"features": {}}, "is empty"),
        ({"model": {"activation": "swish"}}, "model.activation: .*choose from none, relu"),
        ({"model": {"activation": ["relu", "x"]}}, r"activation\[1\]: .*choose from none, relu"),
    ],
)
def test_read_config_rejects_invalid_values(config, message):
    with pytest.raises(ctrserve.UserError, match=message):
        read_config(config, "click", None)


def resolve_config(row_count, **config):
    return apply_defaults(*read_config(config, "click", None), row_count)


def test_model_defaults_depend_on_row_count():
    small, medium, large = (
        resolve_config(row_count).model for row_count in (20_000, 200_000, 20_000_000)
    )
    assert (small.linear, medium, large.linear) == (True, Architecture(), False)
    assert large.hidden > medium.hidden
    assert resolve_config(20_000, model={"kind": "dcn-v2"}).model == Architecture()


@pytest.mark.parametrize("row_count", [1000, 200_000, 20_000_000])
def test_explicit_settings_override_defaults_for_any_row_count(row_count):
    model = {"embedding_dim": 8, "hidden": (64, 32), "linear": False}
    training = {"embedding_l2": 0.05, "batch_size": 4096, "learning_rate": 0.001, "min_count": 1}
    config = resolve_config(row_count, model=model, training=training)
    assert {key: getattr(config.model, key) for key in model} == model
    assert {key: getattr(config.training, key) for key in training} == training
    assert (config.training.linear_l2, config.training.rare_l2) == (0.05, 0)


def test_read_config_accepts_example_files():
    examples = (Path(__file__).parents[2] / "examples").glob("*.toml")
    feature_counts = {
        path.stem: len(read_config(path, None, None)[0].features) for path in examples
    }
    assert feature_counts == {"avazu": 21, "criteo": 39, "kuairand": 21}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,y\nx,0\nz,0\n", [], "one class of label"),
        ("a,y\n", [], "has no rows"),
        ("a,click\nx,0\n", [], 'no column "y"'),
        ("y\n1\n0\n", [], "no usable feature column"),
        ("a,y\nx,0\nz,1\n", ["--device", "cuda:99"], "no GPU"),
        ("a,y\nx,0\nz,1\n", ["--valid", "absent.csv"], "does not exist"),
    ],
)
def test_failed_training_creates_no_files(tmp_path, capsys, text, options, message):
    (tmp_path / "log.csv").write_text(text)
    output_directory = tmp_path / "runs" / "first"
    assert (
        main(
            [
                "train",
                str(tmp_path / "log.csv"),
                "--label",
                "y",
                "--out",
                str(output_directory),
                *options,
            ]
        )
        == 1
    )
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_score_and_evaluate_commands_match_run_scores(run_directory, log_path, tmp_path, capsys):
    table = generate_demo_log(1500)
    expected, output_path = Run.load(run_directory).score(table), tmp_path / "scores.csv"
    assert main(["score", str(run_directory), str(log_path), "--out", str(output_path)]) == 0
    np.testing.assert_array_equal(pyarrow.csv.read_csv(output_path)["score"], expected)
    assert main(["score", str(run_directory), str(log_path)]) == 0
    assert capsys.readouterr().out == output_path.read_text()
    assert main(["evaluate", str(run_directory), str(log_path), "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert list(metrics) == ["rows", "auc", "logloss", "calibration"]
    assert metrics["calibration"] == pytest.approx(expected.mean() / np.mean(table["click"]))


def test_evaluate_command_prints_metrics_table(run_directory, log_path, capsys):
    metrics = evaluate_file(Run.load(run_directory), log_path)
    assert main(["evaluate", str(run_directory), str(log_path)]) == 0
    assert dict(map(str.split, capsys.readouterr().out.splitlines())) == {
        "rows": "1500",
        "auc": f"{metrics.auc:.4f}",
        "logloss": f"{metrics.logloss:.4f}",
        "calibration": f"{metrics.calibration:.3f}",
    }


def test_inferred_features_table_escapes_control_characters(tmp_path, capsys):
    rows = [{"a": index % 2, "b\x1b[2J": None, "y": index % 2} for index in range(40)]
    train_on_rows(rows, tmp_path, training=FAST_TRAINING)
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert "a categorical only 2 distinct integers" in lines
    assert r"b\u001b[2J left out all values are missing" in lines


def test_failed_commands_write_no_output_and_preserve_existing_files(
    run_directory, log_path, tmp_path, capsys
):
    invalid_path = tmp_path / "invalid.csv"
    invalid_path.write_text(log_path.read_text() + "1,de,65+,tv,mon,brand-1,cars,video,cheap,new\n")
    original_text = invalid_path.read_text()
    assert (
        main(
            ["score", str(run_directory), str(invalid_path), "--out", str(tmp_path / "scores.csv")]
        )
        == 1
    )
    assert main(["score", str(run_directory), str(log_path), "--out", str(invalid_path)]) == 1
    assert main(["train", str(log_path), "--label", "click", "--out", str(run_directory)]) == 1
    output = capsys.readouterr()
    assert 'line 1502, column "price"' in output.err
    assert output.err.count("already exists") == 2
    assert (list(tmp_path.iterdir()), invalid_path.read_text()) == ([invalid_path], original_text)


def test_run_scores_headerless_file_using_training_columns(tmp_path):
    path = tmp_path / "log.tsv"
    path.write_text("1\ta\n0\tb\n" * 20)
    run = ctrserve.train(path, tmp_path / "run", config={"label": "y", "columns": ["y", "x"]})
    assert evaluate_file(run, path)[:2] == (40, 1)


def test_commands_handle_rare_clicks_non_csv_output_and_empty_rows(tmp_path, capsys):
    log, run = tmp_path / "log.csv", str(tmp_path / "run")
    log.write_text("a,y\n" + "x,0\n" * 300 + "z,1\n")
    assert main(["train", str(log), "--label", "y", "--out", run]) == 0
    assert "too few clicks" in capsys.readouterr().out
    assert main(["score", run, str(log), "--out", str(tmp_path / "o.parquet")]) == 1
    assert "written as CSV" in capsys.readouterr().err
    for text, score_count in [("a\n", 0), ("a\nx\n\nz\n\n", 4)]:
        log.write_text(text)
        assert main(["score", run, str(log)]) == 0
        assert len(capsys.readouterr().out.split()) == 1 + score_count
