import json
import shutil

import numpy as np
import pandas as pd
import pytest

from ctrserve import Scorer, export_run, shrink_run, train
from ctrserve.cli import main
from ctrserve.export.compression import candidates, sampling, search
from ctrserve.export.compression.latency import Timing, time_networks
from ctrserve.features.schema import Categorical
from ctrserve.models.run import Run
from ctrserve.models.training.config import read_config
from tests.models.test_import_checkpoints import import_case
from tests.support.ads import FEATURES, make_ad_rows, make_ad_run


def write_log(path, rows, labels=None):
    if labels is not None:
        rows = [row | {"click": int(label)} for row, label in zip(rows, labels, strict=True)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with an oversized `run`, an unlabeled `log.jsonl` and a labeled `valid.jsonl`."""
    input_directory = tmp_path_factory.mktemp("shrink")
    run = make_ad_run(hidden=(256, 256))
    run.network.cross_head.data *= 3
    run.config = {"label": "click", "model": {"hidden": [256, 256]}, "training": {"seed": 7}}
    run.save(input_directory / "run")
    write_log(input_directory / "log.jsonl", make_ad_rows(600, 1))
    rows = make_ad_rows(3000, 2)
    write_log(
        input_directory / "valid.jsonl",
        rows,
        np.random.default_rng(0).random(3000) < run.score(rows),
    )
    return input_directory


@pytest.fixture(autouse=True)
def _reduce_search_size(monkeypatch):
    monkeypatch.setattr(search, "_MIN_DISTILLATION_ROWS", 20_000)
    monkeypatch.setattr(candidates, "_REDUCTION_LEVELS", ((1, 8, False), (32, 32, True)))


@pytest.fixture
def _stub_latency(monkeypatch):
    def use_parameter_count_as_latency(networks, _sample):
        return [
            Timing(sum(tensor.numel() for tensor in network.parameters()), 0)
            for network in networks
        ]

    monkeypatch.setattr(search, "time_networks", use_parameter_count_as_latency)


def run_shrink(
    input_directory, output_directory, *options, run="run", data="log.jsonl", valid="valid.jsonl"
):
    paths = [
        input_directory / run,
        input_directory / data,
        "--valid",
        input_directory / valid,
        "--out",
        output_directory,
    ]
    return main(["shrink", *map(str, paths), *options])


def test_shrink_saves_smaller_exportable_run_within_budget(input_directory, tmp_path, capsys):
    assert run_shrink(input_directory, tmp_path / "small", "--max-auc-drop", "0.01") == 0
    table = capsys.readouterr().out
    for line in ("cross 3 x full, MLP 256-256", "MLP 32-32", "cross 1 x rank 4, MLP 8-8", "chosen"):
        assert line in table
    bundle = export_run(tmp_path / "small", tmp_path / "ads")
    aucs = []
    for model in (input_directory / "run", bundle):
        assert main(["evaluate", str(model), str(input_directory / "valid.jsonl"), "--json"]) == 0
        aucs.append(json.loads(capsys.readouterr().out)["auc"])
    assert aucs[0] - aucs[1] <= 0.01
    student, teacher = Run.load(tmp_path / "small"), Run.load(input_directory / "run")
    report = student.metrics["shrunk"]
    assert Scorer(bundle).manifest.cost.flops_per_row < report["original"]["flops_per_row"] / 4
    assert student.score(student.sample).mean() == pytest.approx(
        teacher.score(student.sample).mean(), 0.02
    )
    config, _ = read_config(tmp_path / "small/config.toml", None, None)
    assert (config.model, config.training.seed) == (student.network.architecture, 7)


def test_time_networks_supports_large_tables():
    run = make_ad_run(
        features=[*FEATURES, Categorical(name="big", size=50_000, hashed=True)], kind="fm"
    )
    (timing,) = time_networks([run.network], run.encoder.encode_features(run.sample))
    assert timing.ms > 0 < timing.flops_per_row


@pytest.mark.usefixtures("_stub_latency")
def test_shrink_saves_nothing_if_all_candidates_exceed_budget(
    input_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(candidates, "_REDUCTION_LEVELS", ((32, 32, True),))
    rows = make_ad_rows(1000, 3)
    scores = Run.load(input_directory / "run").score(rows)
    valid = write_log(tmp_path / "perfect.jsonl", rows, scores > np.median(scores))
    assert run_shrink(input_directory, tmp_path / "small", "--max-auc-drop", "0", valid=valid) == 1
    captured = capsys.readouterr()
    assert "over budget" in captured.out
    assert "nothing fits a drop in AUC of 0" in captured.err
    assert list(tmp_path.iterdir()) == [valid]


@pytest.mark.usefixtures("_stub_latency")
def test_holdout_rows_reject_candidate_without_affecting_selection(
    input_directory, tmp_path, monkeypatch
):
    def shrink_to(output_name):
        paths = input_directory / "run", input_directory / "log.jsonl", tmp_path / output_name
        return shrink_run(*paths, valid=input_directory / "valid.jsonl", max_auc_drop=0.01)

    passed, read_splits, teacher = (
        shrink_to("first"),
        search.read_splits,
        Run.load(input_directory / "run"),
    )
    student = Run.load(tmp_path / "first")

    def read_splits_with_teacher_biased_holdout(*arguments):
        splits = read_splits(*arguments)
        holdout_rows = splits.holdout
        labels = teacher.compute_logits(holdout_rows.tensors) > student.compute_logits(
            holdout_rows.tensors
        )
        return splits._replace(holdout=holdout_rows._replace(labels=labels))

    monkeypatch.setattr(search, "read_splits", read_splits_with_teacher_biased_holdout)
    failed = shrink_to("second")
    assert (passed.saved, failed.saved) == (True, False)
    assert (failed.winner, failed.candidates) == (passed.winner, passed.candidates)
    assert "failed its check" in failed.format_summary()
    assert not (tmp_path / "second").exists()


def test_shrink_saves_nothing_without_speedup(input_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search.Distiller, "train_student", lambda *_: None)
    monkeypatch.setattr(search, "time_networks", lambda networks, _: [Timing(1, 1)] * len(networks))
    assert run_shrink(input_directory, tmp_path / "small", "--max-auc-drop", "0.5", "--json") == 1
    captured = capsys.readouterr()
    assert json.loads(captured.out)["saved"] is False
    assert "no smaller model is faster" in captured.err


def test_shrink_rejects_training_data_as_validation_data(input_directory, tmp_path, capsys):
    assert run_shrink(input_directory, tmp_path / "small", data="valid.jsonl") == 1
    assert "also the file to fine-tune on" in capsys.readouterr().err
    log, copy = tmp_path / "log.csv", tmp_path / "copy.csv"
    for path in (log, copy):
        path.write_text("a,y\n" + "x,0\nz,1\n" * 20)
    train(log, tmp_path / "run", label="y", config={"training": {"epochs": 1}})
    assert run_shrink(tmp_path, tmp_path / "small", data=log, valid=copy) == 1
    assert "the file that this run was trained on" in capsys.readouterr().err


def test_sample_file_samples_large_file_uniformly(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 500)
    rows = [row | {"price": index} for index, row in enumerate(make_ad_rows(1) * 20_000)]
    log = write_log(tmp_path / "log.jsonl", rows, [index % 2 for index in range(20_000)])
    encoder = make_ad_run().encoder
    sample = sampling.sample_file(log, encoder, "click", np.random.default_rng(0))
    row_indices = (sample.tensors.numbers[:, encoder.layout.number_slots["price"]] * 5 + 10).round()
    assert len(set(row_indices)) == 500
    assert (row_indices % 2 == sample.labels).all()
    assert np.histogram(row_indices, 4, (0, 20_000))[0].min() > 90


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        (["--max-auc-drop", "-0.1"], {}, "must be from 0"),
        (["--max-auc-drop", "nan"], {}, "must be from 0"),
        ([], {"run": "log.jsonl"}, "is not a run"),
        ([], {"data": "absent.csv"}, "does not exist"),
        ([], {"valid": "log.jsonl", "data": "valid.jsonl"}, '"click"'),
    ],
)
def test_shrink_reports_invalid_arguments(
    input_directory, tmp_path, capsys, options, overrides, message
):
    assert run_shrink(input_directory, tmp_path / "small", *options, **overrides) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_shrink_checks_preconditions_before_search(input_directory, tmp_path, capsys):
    make_ad_run(kind="lr").save(tmp_path / "lr")
    imbalanced_log = write_log(
        tmp_path / "imbalanced_log.jsonl", make_ad_rows(100), [index < 5 for index in range(100)]
    )
    assert run_shrink(input_directory, tmp_path / "small", run=tmp_path / "lr") == 1
    assert run_shrink(input_directory, tmp_path / "small", valid=imbalanced_log) == 1
    assert run_shrink(input_directory, input_directory / "run") == 1
    errors = capsys.readouterr().err.splitlines()
    for error, cause in zip(
        errors, ["nothing to shrink", "5 clicks", "already exists"], strict=True
    ):
        assert cause in error


@pytest.mark.usefixtures("_stub_latency")
@pytest.mark.parametrize("case", ["deepctr-dcn", "fuxictr-dcnmix", "rechub-dcnv2-movielens"])
def test_shrink_compresses_imported_run(case, shared, tmp_path):
    run, log = import_case(shared / "checkpoints" / case, tmp_path), tmp_path / "log.csv"
    table = pd.read_csv(shared / "checkpoints" / case / "rows.csv", dtype=str, na_filter=False)
    scores = Run.load(run).score(table)
    table.assign(clicked=scores > np.median(scores)).to_csv(log, index=False)
    valid = shutil.copy(log, tmp_path / "valid.csv")  # there are too imbalanced_log rows to split
    options = ["--label", "clicked", "--max-auc-drop", "0.25"]  # AUC is noisy on 50 rows
    assert run_shrink(tmp_path, tmp_path / "small", *options, run=run, data=log, valid=valid) == 0
    assert np.corrcoef(Run.load(tmp_path / "small").score(table), scores)[0, 1] > 0.8
