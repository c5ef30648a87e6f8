"""The benchmarks compare equivalent models, and the one for a GPU runs."""

import json
from typing import get_args

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.baseline_model import build_baseline_inputs, export_baseline
from benchmarks.gpu_checks import MODES, check_model_type
from benchmarks.reference import VARIANTS, build_reference_run
from benchmarks.traffic import Traffic
from ctrserve.models.architecture import ModelType
from ctrserve.runtime.session import onnxruntime

SMALL = Traffic(
    categorical_count=3, numeric_count=2, values=50, unknown_fraction=0.1, missing_fraction=0.1
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_baseline_export_matches_run_scores(variant, tmp_path):
    run = build_reference_run(variant, SMALL)
    export_baseline(run.network, tmp_path / "plain.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "plain.onnx", None, ["CPUExecutionProvider"])
    rows = SMALL.generate_rows(100, seed=1)
    expected = run.score(rows)
    assert expected.std() > 0.05
    for count in (1, 100):
        inputs = build_baseline_inputs(
            run.encoder.layout, run.encoder.encode_features(rows[:count])
        )
        np.testing.assert_allclose(
            session.run(None, inputs)[0], expected[:count], atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("options", [["--no-gpu"], pytest.param([], marks=pytest.mark.gpu)])
def test_gpu_benchmark_reports_checks_and_timings(options, tmp_path, capsys):
    quick = "--kinds dnn --variant dcn --values 50 --rows 1 300 --rounds 1 --http-seconds 1"
    assert gpu.main([*quick.split(), *options, "--json", str(tmp_path / "out.json")]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert {check["precision"] for check in results["checks"]} == {"fp32", "fp16"}
    assert {"fp16, default", "baseline export"} < results["microseconds"]["300"].keys()
    assert all(result["requests_per_second"] > 0 for result in results["http"].values())
    assert "| HTTP against the CPU workers |" in capsys.readouterr().out


def test_bundle_load_error_fails_only_its_own_check(tmp_path):
    modes = {"invalid": {"device": "cpu", "cuda_graphs": True}, "cpu": {}}
    checks = list(check_model_type("lr", modes, tmp_path))
    assert [check.passed for check in checks] == [False, True] * 2
    assert "CUDA graphs need" in checks[0].load_error


def test_gpu_verdict_uses_worst_batch_size_up_to_512_rows():
    times = {
        rows: {"fp32, default": 10, "fp16, default": fp16, "baseline export": baseline}
        for rows, fp16, baseline in [(1, 10, 50), (512, 9, 19), (2048, 9, 5), (8192, 5, 11)]
    }
    assert [target[1:] for target in gpu.compare_with_targets(times, {})] == [
        ["1.90", "2", "missed"],
        ["1.10", "1", "met"],
        ["2.20", "2", "met"],
        ["1.00", "1", "met"],
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", get_args(ModelType))
def test_gpu_scores_match_pytorch_for_every_model_type(model_type, tmp_path):
    checks = list(check_model_type(model_type, MODES, tmp_path))
    assert [check.passed for check in checks] == [True] * 4, checks
