"""Tests that editing any source file of the features package invalidates the cached kernels."""

import shutil
from pathlib import Path

import numpy as np

from ctrserve import features
from ctrserve.features.base_scorer import compute_probabilities, fill_probabilities
from ctrserve.features.kernels.intrinsics import compute_source_digest

PACKAGE_DIRECTORY = Path(features.__file__).parent


def test_cache_filename_contains_digest_of_features_package():
    compute_probabilities(np.zeros(1, np.float32))
    digest = compute_source_digest(PACKAGE_DIRECTORY)
    cache_directory = Path(fill_probabilities.stats.cache_path)
    assert list(cache_directory.glob(f"*fill_probabilities_{digest}-*.nbi"))


def test_digest_covers_every_source_file_recursively(tmp_path):
    directory = tmp_path / "features"
    shutil.copytree(PACKAGE_DIRECTORY, directory, ignore=shutil.ignore_patterns("__pycache__"))
    source_paths = [path for path in directory.rglob("*") if path.suffix == ".py"]
    assert directory / "readers" / "arrow.py" in source_paths
    digest = compute_source_digest(directory)
    assert digest == compute_source_digest(PACKAGE_DIRECTORY)
    for path in source_paths:
        path.write_bytes(path.read_bytes() + b"# edited\n")
        previous_digest, digest = digest, compute_source_digest(directory)
        assert digest != previous_digest, f"the digest ignores {path.relative_to(directory)}"
