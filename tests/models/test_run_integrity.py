"""A damaged run does not load."""

import shutil
from pathlib import Path

import pytest

from ctrserve import UserError
from ctrserve.models.run import Run

FORMAT_1_RUN = Path(__file__).parents[1] / "format-1" / "run"
DATA_FILES = ["weights.safetensors", "vocabulary.npy", "sample.json"]


@pytest.mark.parametrize("name", [*DATA_FILES, "run.json"])
def test_load_rejects_one_changed_bit(ads_run, tmp_path, name):
    ads_run.save(tmp_path / "run")
    path = tmp_path / "run" / name
    data = bytearray(path.read_bytes())
    data[data.index(b'"shift": 10') + 10 if name == "run.json" else -1] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match=f"damaged: the checksum of {name}"):
        Run.load(tmp_path / "run")


@pytest.mark.parametrize("name", DATA_FILES)
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.7])
def test_load_rejects_format_1_run_with_zeroed_tail(tmp_path, name, kept_fraction):
    path = shutil.copytree(FORMAT_1_RUN, tmp_path / "run") / name
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept_fraction)].ljust(len(data), b"\0"))
    with pytest.raises(UserError, match="damaged"):
        Run.load(tmp_path / "run")
