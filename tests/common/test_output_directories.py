"""Where runs and bundles may be written, and that they reach the disk."""

import os
import shutil
from pathlib import Path

import pytest

from ctrserve import UserError, export_run, shrink_run, train
from ctrserve.cli import main
from ctrserve.common.filesystem import check_output_directory, create_directory_atomically
from ctrserve.runtime.store.model_store import check_model_directory


@pytest.fixture
def store(ads_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("models/ads/1")
    return shutil.copytree(ads_store, tmp_path / "models")


@pytest.mark.parametrize(
    "path",
    [
        *("models/ads/1/x", "models/ads/1/x/y", "models/ads/2", "models/ads/2/x"),
        *("models/ads/x", "models/new/1", "link/x", "models/new/../ads/2"),
    ],
)
def test_every_writer_rejects_output_within_model(store, ads_run, path, capsys):
    paths_before = set(store.rglob("*"))
    for write_output in (
        lambda: export_run(ads_run, path),
        lambda: train("log.csv", path, label="click"),
        lambda: shrink_run("run", "log.csv", out=path, valid="log.csv"),
    ):
        with pytest.raises(UserError, match=r"is within the (version|model) directory"):
            write_output()
    for command in ["demo"], ["import", "fuxictr", ".", "--check", "rows.csv", "expected.csv"]:
        assert main([*command, "--out", path]) != 0
        assert "is within the" in capsys.readouterr().err
    assert set(store.rglob("*")) == paths_before


@pytest.mark.usefixtures("store")
def test_store_root_takes_models_but_no_runs():
    check_model_directory(Path("models/new"))
    check_model_directory(Path("models/store"))
    check_model_directory(Path("models/2024"))
    with pytest.raises(UserError, match="at the root of the store"):
        check_output_directory(Path("models/run"))
    with pytest.raises(UserError, match="is a store"):
        check_model_directory(Path("store"))
    Path("models/log.csv").touch()  # a working directory that also has a model
    check_output_directory(Path("models/run"))


def test_directory_is_synced_before_rename_and_its_parents_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "a" / "b" / "run", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, target.exists()))
    )
    with create_directory_atomically(target) as directory:
        (directory / "nested").mkdir()
        (directory / "nested" / "file").touch()
    for path in (tmp_path, tmp_path / "a", target, *target.rglob("*")):
        assert (path.stat().st_ino, False) in synced
    assert synced[-1] == (target.parent.stat().st_ino, True)
