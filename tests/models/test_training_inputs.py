"""Training on logs that need more than plain columns: leaks, dumps, wide logs and rotation."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ctrserve
from ctrserve.cli import main
from ctrserve.data.batch_scoring import evaluate_file, score_file
from ctrserve.models.run import Run
from ctrserve.models.training.config import read_config
from ctrserve.models.training.defaults import apply_defaults
from ctrserve.models.training.trainer import Trainer

ROW_COUNT = 800
CONFIG = {
    "label": "click",
    "model": {"kind": "lr"},
    "training": {"epochs": 2, "learning_rate": 0.1, "batch_size": 64, "refit": False},
}


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    site_indices = rng.integers(4, size=ROW_COUNT)
    return pd.DataFrame(
        {
            "click": (rng.random(ROW_COUNT) < 0.05 + 0.15 * site_indices).astype(int),
            "site": np.array(["café", "news", "shop", None])[site_indices],
            "bid": (rng.random(ROW_COUNT) * 2000).round(2),
            "slot": 1000 + rng.integers(5, size=ROW_COUNT),
        }
    )


def train_model(data, directory, **config):
    return ctrserve.train(data, directory / "run", config=CONFIG | config)


def compute_scores(run, data):
    return np.concatenate([scores for scores, _ in score_file(run, data)])


def test_every_form_of_data_trains_the_same_model(log, tmp_path):
    expected = train_model(log, tmp_path).score(log)
    (tmp_path / "parts").mkdir()
    log[:300].to_parquet(tmp_path / "parts" / "0")
    log[300:].to_csv(tmp_path / "parts" / "1", index=False, na_rep="\\N")
    localized = log.assign(slot=log["slot"].map("1.{0}".format).str.replace("1.1", "1."))
    localized.to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    forms = [pl.from_pandas(log), tmp_path / "parts", tmp_path / "german.csv"]
    for index, data in enumerate(forms):
        run = train_model(data, tmp_path / str(index))
        np.testing.assert_array_equal(run.score(log), expected)
        np.testing.assert_array_equal(compute_scores(run, data), expected)


def test_file_options_are_remembered_and_can_be_overridden(log, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log.to_csv("dump.txt", sep="\x02", na_rep="N/A", encoding="utf-16", index=False)
    log.to_csv("plain.csv", index=False)
    (tmp_path / "config.toml").write_text('[file]\nencoding = "utf-16"\n[training]\nepochs = 1')
    command = r"train dump.txt --config config.toml --label click --separator \x02 --out run"
    assert main([*command.split(), "--null-values", "N/A,?"]) == 0
    run = Run.load("run")
    assert run.config["file"] == {
        "separator": "\x02",
        "null_values": ["N/A", "?"],
        "encoding": "utf-16",
    }
    assert main(["score", "run", "plain.csv"]) == 1
    assert "--encoding" in capsys.readouterr().err
    for arguments in (["dump.txt"], ["plain.csv", "--encoding", "utf-8"]):
        assert main(["score", "run", *arguments]) == 0
        assert list(map(float, capsys.readouterr().out.split()[1:])) == run.score(log).tolist()


@pytest.mark.parametrize(
    "command",
    [
        "train log --label y --out new",
        "score run log",
        "evaluate run log",
        "export run --valid log --out new",
        "shrink run log --valid log --out new",
        "import rechub saved --check log scores --out new",
        "loadtest URL --data log",
    ],
)
def test_every_command_validates_file_options_first(command, capsys):
    assert main([*command.split(), "--encoding", "utf-99"]) == 1
    assert "encoding must be a text encoding" in capsys.readouterr().err


def test_null_word_stops_training_until_null_values_is_set(log, tmp_path):
    path = tmp_path / "log.csv"
    log.to_csv(path, index=False, na_rep="null")
    with pytest.raises(ctrserve.UserError, match=r'line \d+, column "site".*`null_values`'):
        train_model(path, tmp_path)
    run = train_model(path, tmp_path, file={"null_values": ["null"]})
    np.testing.assert_array_equal(compute_scores(run, path), run.score(log))


def test_null_word_in_typed_log_is_a_category_in_text_files_too(log, tmp_path):
    log = log.fillna("null")
    log.to_csv(tmp_path / "log.csv", index=False)
    run = train_model(log, tmp_path)
    np.testing.assert_array_equal(compute_scores(run, tmp_path / "log.csv"), run.score(log))


def test_ids_of_varying_width_keep_scores_without_leading_zeros(log, tmp_path):
    log["shop_id"] = log["site"].map({"café": "007", "news": "00123", "shop": "4567"}).fillna("08")
    run = train_model(log, tmp_path)
    log.astype({"shop_id": int}).to_csv(tmp_path / "saved.csv", index=False)
    np.testing.assert_array_equal(compute_scores(run, tmp_path / "saved.csv"), run.score(log))


@pytest.mark.parametrize("as_text", [False, True])
def test_duration_column_is_left_out(log, tmp_path, capsys, as_text):
    durations = pd.to_timedelta(log["slot"], unit="s")
    run = train_model(log.assign(age=durations.astype(str) if as_text else durations), tmp_path)
    assert "age" not in run.encoder.parser.names.used
    assert "durations" in capsys.readouterr().err


def test_declared_duration_column_is_rejected(log, tmp_path):
    log["age"] = pd.to_timedelta(log["slot"], unit="s")
    with pytest.raises(ctrserve.UserError, match=r'"age": contains durations'):
        train_model(log, tmp_path, features={"age": {"type": "numeric"}})


def test_absent_required_key_error_names_config_key(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"click": 1, "bid": 2}\n{"click": 0}\n')
    features = {"bid": {"type": "numeric", "optional": False}}
    with pytest.raises(ctrserve.UserError, match=r"line 2.*`optional = false`"):
        train_model(tmp_path / "log.jsonl", tmp_path, features=features)


@pytest.mark.parametrize(
    "leak_type", ["threshold", "presence", "category", "noisy", "list", "vector"]
)
def test_label_leak_stops_training_until_it_is_excluded(log, tmp_path, leak_type):
    noise = np.random.default_rng(1).random(ROW_COUNT)
    log["Outcome"] = {
        "threshold": log["click"] + noise,
        "presence": np.where(log["click"], noise, np.nan),
        "category": [f"c{n}" for n in 2 * (noise * 5).astype(int) + log["click"]],
        "noisy": log["click"] ^ (noise < 0.005),
        "list": [["view", "open"][: 1 + click] for click in log["click"]],
        "vector": np.stack([noise, log["click"] + noise / 2], axis=1).tolist(),
    }[leak_type]
    with pytest.raises(ctrserve.UserError, match=r'exclude_columns = \["Outcome"\]'):
        train_model(log, tmp_path)
    run = train_model(log, tmp_path, exclude_columns=["outcome"])
    assert run.encoder.parser.names.used == ("bid", "site", "slot")


def test_declared_label_leak_trains_with_warning(log, tmp_path, caplog):
    features = {name: {"type": "categorical"} for name in ("site", "copy")}
    train_model(log.assign(copy=log["click"]), tmp_path, features=features)
    assert '"copy" (AUC 1.0000)' in caplog.text


@pytest.mark.parametrize(("name", "message"), [("sit", 'did you mean "site"'), ("click", "label")])
def test_exclude_columns_rejects_invalid_name(log, tmp_path, name, message):
    with pytest.raises(ctrserve.UserError, match=message):
        train_model(log, tmp_path, exclude_columns=[name])


@pytest.mark.parametrize(("item_separator", "weight_separator"), [("\x02", "\x03"), (",", "=")])
def test_weighted_items_in_another_notation_are_left_out(
    log, tmp_path, item_separator, weight_separator
):
    log["history"] = [
        item_separator.join(f"{item}{weight_separator}{bid}" for item in ("a", "b"))
        for bid in log["bid"]
    ]
    assert "history" not in train_model(log, tmp_path).encoder.parser.names.used


def test_weighted_items_are_learned_by_id(log, tmp_path):
    rng = np.random.default_rng(1)
    items = 4 * log["click"] + rng.integers(6, size=ROW_COUNT)
    log["history"] = [f"a{n}:{rng.random():.3f},b:{rng.random():.3f}" for n in items]
    assert evaluate_file(train_model(log[:500], tmp_path), log[500:]).auc > 0.85


@pytest.mark.parametrize("output_is_taken", [False, True])
def test_model_is_saved_despite_changes_during_training(
    log, tmp_path, monkeypatch, output_is_taken
):
    path, train_model_unpatched = tmp_path / "log.jsonl", Trainer.train_model
    path.write_text("\n".join(map(json.dumps, log.to_dict("records"))))
    assert "NaN" in path.read_text()

    def rotate_log_and_train(*arguments):
        path.rename(tmp_path / "log.1")
        if output_is_taken:
            (tmp_path / "run").write_text("another program's file")
        return train_model_unpatched(*arguments)

    monkeypatch.setattr(Trainer, "train_model", rotate_log_and_train)
    status = main(["train", str(path), "--label", "click", "--model=lr", f"--out={tmp_path}/run"])
    (record_path,) = tmp_path.glob("run*/run.json")
    assert status == output_is_taken
    assert Run.load(record_path.parent).metrics["rows"] == ROW_COUNT


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({}, ("dcn-lowrank", 8)),
        ({"kind": "dcn-v2"}, ("dcn-v2", 2)),
        ({"kind": "dcn-v2", "embedding_dim": 4}, ("dcn-v2", 4)),
        ({"kind": "deepfm"}, ("deepfm", 8)),
    ],
)
def test_model_defaults_depend_on_feature_count(model, expected):
    features = {f"x{index}": {"type": "numeric"} for index in range(1000)}
    config = apply_defaults(*read_config({"features": features, "model": model}, "y", None), 3000)
    assert (config.model.kind, config.model.embedding_dim) == expected
