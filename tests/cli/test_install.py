"""The built wheel, and the commands without the train extra."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.ads import make_ad_rows
from tests.support.manual import CHECKOUT
from tests.support.servers import Server, run_ctrserve

TRAIN_EXTRA = ["onnx", "onnx_ir", "onnxscript", "safetensors", "tomli_w", "torch", "tqdm", "yaml"]


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    ignore_patterns = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(CHECKOUT, directory / "source", symlinks=True, ignore=ignore_patterns)
    build_command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, source]
    subprocess.run(
        build_command, check=True, capture_output=True
    )  # builds the wheel from the sdist
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def list_source_files(root):
    return {
        os.path.relpath(f"{directory}/{name}", root)
        for directory, _, names in os.walk(root / "ctrserve", followlinks=True)
        for name in names
        if "__pycache__" not in directory
    }


def test_wheel_contains_all_sources_in_one_package(unpacked_wheel):
    assert list_source_files(unpacked_wheel) == list_source_files(CHECKOUT)
    assert {path.name for path in unpacked_wheel.iterdir() if path.suffix != ".dist-info"} == {
        "ctrserve"
    }


def test_base_install_serves_bundles_and_reports_missing_train_extra(
    unpacked_wheel, ads_store, ads_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({TRAIN_EXTRA}))"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{unpacked_wheel}")
    rows = make_ad_rows(3)
    with Server(ads_store) as server:
        assert server.fetch_scores("ads", {"rows": rows}) == pytest.approx(
            ads_run.score(rows), abs=1e-5
        )
    (tmp_path / "rows.csv").write_text("user,ad,price,interests,tags\n1,a,2,b,c\n")
    assert run_ctrserve("score", ads_store / "ads", "rows.csv").stdout.startswith("score\n0.")
    assert run_ctrserve("inspect", ads_store / "ads").returncode == 0
    for command in (["train", "rows.csv", "--label", "x"], ["export", "run"]):
        result = run_ctrserve(*command, "--out", "out")
        assert result.returncode == 1
        assert "train extra" in result.stderr
        assert result.stderr.count("\n") == 1


def test_help_imports_no_large_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ctrserve", "--help"],
        capture_output=True,
        text=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"numpy", "torch", "fastapi", "pyarrow"}
