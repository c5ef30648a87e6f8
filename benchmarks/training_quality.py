"""Quality of the default settings on public click logs, beside one-hot logistic regression.

DATA holds kuairand/{train,valid}.parquet, criteo/sample.tsv.gz and avazu/sample.csv.gz. Each seed
holds out another random fifth of the two samples. No test row takes part in training or stopping.
The settings are the default model with its features `declared` or `inferred`, ctrserve's `lr`, and
the logistic regression of `scikit-learn`.
"""

import argparse
import gzip
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

import ctrserve
from benchmarks.logistic_baseline import evaluate_logistic_regression
from ctrserve.data.batch_scoring import evaluate_file
from ctrserve.data.metrics import QualityMetrics

EXAMPLES = Path(__file__).parent.parent / "examples"
_SAMPLES = {"criteo": ("sample.tsv.gz", 0), "avazu": ("sample.csv.gz", 1)}  # and header lines
_SETTINGS = ("declared", "inferred", "lr", "scikit-learn")


def load_example_config(name: str) -> dict[str, Any]:
    return tomllib.loads((EXAMPLES / f"{name}.toml").read_text())


def split_log(data: Path, log: str, seed: int, directory: Path) -> tuple[Path, Path]:
    if log == "kuairand":
        return data / log / "train.parquet", data / log / "valid.parquet"
    name, header_lines = _SAMPLES[log]
    lines = gzip.decompress((data / log / name).read_bytes()).splitlines(keepends=True)
    header, rows = lines[:header_lines], np.array(lines[header_lines:], object)
    held_out = np.random.default_rng(seed).permutation(len(rows)) % 5 == 0
    train, test = directory / "train.csv", directory / "test.csv"
    train.write_bytes(b"".join([*header, *rows[~held_out]]))
    test.write_bytes(b"".join([*header, *rows[held_out]]))
    return train, test


def measure_training(data: Path, log: str, setting: str, seed: int) -> QualityMetrics:
    config = load_example_config(log) | {"training": {"seed": seed}}
    if setting == "inferred":
        del config["features"]
    with tempfile.TemporaryDirectory() as directory:
        train, test = split_log(data, log, seed, Path(directory))
        if setting == "scikit-learn":
            return evaluate_logistic_regression(train, test, config)
        kind = "lr" if setting == "lr" else None
        run = ctrserve.train(train, Path(directory, "run"), config=config, model=kind)
        return evaluate_file(run, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--logs", nargs="+", default=["kuairand", *_SAMPLES])
    parser.add_argument("--settings", nargs="+", choices=_SETTINGS, default=_SETTINGS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| log | setting | AUC | by seed | log loss | calibration |\n|---|---|---|---|---|---|")
    for log in options.logs:
        for setting in options.settings:
            results = [
                measure_training(options.data, log, setting, seed) for seed in range(options.seeds)
            ]
            _, auc, logloss, calibration = np.mean(results, 0)
            by_seed = ", ".join(f"{result.auc:.4f}" for result in results)
            figures = f"{auc:.4f} | {by_seed} | {logloss:.4f} | {calibration:.3f}"
            print(f"| {log} | {setting} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
