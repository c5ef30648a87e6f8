"""The quality gate: its statistics on simulated scores, and its use by export."""

import copy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ctrserve import Scorer, UserError, export_module
from ctrserve.cli import main
from ctrserve.export.precision.accuracy import AccuracyBudget, read_validation
from ctrserve.export.quality_gate import compare_with_live, load_live_version
from ctrserve.export.version_comparison import ScorePair, compare_versions
from ctrserve.features.schema import Categorical
from ctrserve.models.run import Run
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from ctrserve.runtime.store.stored_model import StoredModel
from tests.support.ads import FEATURES, make_ad_rows, make_ad_run

FAULTS = {
    "flipped": lambda signal, rng: -signal,
    "shuffled": lambda signal, rng: rng.permutation(signal),
    "constant": lambda signal, rng: 0 * signal,
    "too high": lambda signal, rng: signal + 2,
    "too low": lambda signal, rng: signal - 2,
}


def simulate_scores(seed, base_logit, label_count, change_signal):
    """Return the live and new scores of `label_count` labelled rows and 2,000 more, and labels."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=label_count + 2000)
    true_scores, *scores = (
        1 / (1 + np.exp(-base_logit - logits))
        for logits in (signal, signal + rng.normal(0, 0.3, len(signal)), change_signal(signal, rng))
    )
    return ScorePair(*scores), (rng.random(len(signal)) < true_scores)[:label_count]


def has_failed(comparison):
    return any(check.has_failed for check in comparison.checks)


@pytest.mark.parametrize("label_count", [0, 3, 40, 300, 20_000])
@pytest.mark.parametrize("base_logit", [0, -4, -11.5])
def test_gate_passes_retraining_and_stops_faults_at_any_size_and_click_rate(
    base_logit, label_count
):
    def add_noise(signal, rng):
        return signal + rng.normal(0, 0.4, len(signal))

    for seed in range(5):
        scores, labels = simulate_scores(seed, base_logit, label_count, add_noise)
        assert not has_failed(compare_versions(scores, labels))
        for name, fault in FAULTS.items():
            scores, labels = simulate_scores(seed, base_logit, label_count, fault)
            assert has_failed(compare_versions(scores, labels)), (name, seed)


@pytest.mark.parametrize("row_count", [1, 2, 3, 5, 9])
def test_gate_compares_few_rows(row_count):
    def measure_failure_rate(change_signal):
        pairs = (simulate_scores(seed, -2, 0, change_signal)[0] for seed in range(200))
        pairs = (ScorePair(*(array[:row_count] for array in pair)) for pair in pairs)
        return np.mean([has_failed(compare_versions(pair, None)) for pair in pairs])

    assert measure_failure_rate(lambda signal, rng: signal + rng.normal(0, 0.4, len(signal))) < 0.04
    assert measure_failure_rate(lambda signal, rng: 4 - signal) > 0.7  # flipped labels


@pytest.mark.parametrize("fault_name", FAULTS)
def test_labels_let_a_good_version_replace_a_faulty_one(fault_name):
    (good, faulty), labels = simulate_scores(0, -2, 5000, FAULTS[fault_name])
    assert not has_failed(compare_versions(ScorePair(live=faulty, new=good), labels))


@pytest.mark.parametrize("label_count", [0, 20_000])
@pytest.mark.parametrize("limit", [{"max_auc_drop": 0.001}, {"max_mean_shift": 0.01}])
def test_explicit_limit_replaces_default(limit, label_count):
    scores, labels = simulate_scores(
        0, -2, label_count, lambda signal, rng: signal + rng.normal(0, 0.5, len(signal))
    )
    assert not has_failed(compare_versions(scores, labels))
    assert has_failed(compare_versions(scores, labels, **limit))


@pytest.fixture
def model_directory(ads_store, tmp_path):
    return shutil.copytree(ads_store, tmp_path / "store") / "ads"


@pytest.fixture
def validation_path(ads_run, tmp_path):
    rows = make_ad_rows(3000, seed=5)
    clicks = np.random.default_rng(0).random(len(rows)) < ads_run.score(rows)
    table = pa.Table.from_pylist(rows).append_column("click", pa.array(clicks))
    pq.write_table(table, tmp_path / "valid.parquet")
    return tmp_path / "valid.parquet"


def shift_bias(run, shift):
    network = copy.deepcopy(run.network)
    network.bias.data += shift
    return Run(run.encoder, network, run.sample)


def test_export_command_stops_at_gate_unless_forced(
    ads_run, model_directory, validation_path, tmp_path, capsys
):
    shift_bias(ads_run, -3).save(tmp_path / "run")
    command = ["export", tmp_path / "run", "--out", model_directory, "--valid", validation_path]
    assert main(list(map(str, command))) != 0
    assert "on 3,000 labelled rows: AUC" in capsys.readouterr().err
    assert [path.name for path in model_directory.glob("*/")] == ["1"]
    assert main([*map(str, command), "--force"]) == 0
    assert "the quality gate fails: the calibration error" in capsys.readouterr().err
    assert Scorer(model_directory).path.name == "2"


class PriceModule(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight))

    def forward(self, features):
        return self.weight * features["price"]


def test_export_module_applies_gate_hold_and_fp32_limits(tmp_path):
    rows = [{"price": price} for price in np.linspace(-2, 2, 5)]
    arguments = ({"price": {"type": "numeric"}}, rows, tmp_path / "ads")
    export_module(PriceModule(1.0), *arguments, check=False)
    with pytest.raises(UserError, match=r"(?s)estimated AUC drop .*Nothing was published"):
        export_module(PriceModule(-1.0), *arguments, check=False)
    with pytest.raises(UserError, match=r"estimated AUC drop is 0, above the limit -0\.01"):
        export_module(PriceModule(1.0), *arguments, check=False, max_auc_drop=-0.01)
    bundle = export_module(PriceModule(-1.0), *arguments, check=False, hold=True)
    assert (bundle.name, read_manifest(bundle).checks["gate"]["live_version"]) == ("2", 1)


def test_gate_compares_with_version_that_replaces_unloadable_one(model_directory, caplog):
    damaged_bundle = shutil.copytree(model_directory / "1", model_directory / "2")
    (damaged_bundle / "sample.json").write_text("{}")
    write_manifest(damaged_bundle, read_manifest(damaged_bundle))
    assert load_live_version(StoredModel(model_directory)).path.name == "1"
    (model_directory / "1" / "model.weights").write_bytes(b"")
    assert load_live_version(StoredModel(model_directory)) is None
    assert "the quality gate skips version 1" in caplog.text


@pytest.mark.parametrize("has_validation", [False, True])
def test_live_version_takes_absent_and_unreadable_columns_as_missing(
    ads_store, tmp_path, has_validation
):
    features = [f for f in FEATURES if f.column not in ("user", "price")]
    run = make_ad_run(features=[*features, Categorical(name="price", size=5)], kind="lr")
    rows = [row | {"price": "high"} for row in run.sample]
    live, validation = Scorer(ads_store / "ads"), None
    if has_validation:
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "valid.parquet")
        validation = read_validation(tmp_path / "valid.parquet", run.encoder, "click")
    report = compare_with_live(
        live, run.encoder, run.compute_logits, rows, validation, AccuracyBudget()
    )
    assert sorted(report.absent_columns) == ["price", "user"]
    expected = live.score([row | {"user": None, "price": None} for row in rows]).mean()
    assert report.comparison.figures[0].pairs["mean score"][0] == pytest.approx(expected)
