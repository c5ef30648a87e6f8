"""Speed and peak memory of one epoch of `ctrserve train` on a synthetic log of Criteo's shape.

The log is a TSV file with 13 counts and 26 categories, whose vocabularies grow with its length.
Times are the whole process's, start-up and parsing included. Needs Linux or macOS.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import tomli_w
from safetensors import safe_open

from benchmarks.training_quality import load_example_config

_BLOCK_ROWS = 100_000
_VALUES = np.geomspace(10, 10_000_000, 26)  # that each category could take


def write_log(path: Path, rows: int, names: list[str]) -> None:
    random = np.random.default_rng(0)
    write_options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, rows - start)
            counts = np.expm1(random.exponential(1.5, (13, count)).clip(max=15)).astype(np.int64)
            ids = (_VALUES[:, None] ** random.random((26, count))).astype(np.int64)  # Zipf's law
            logit = 0.3 * np.sin(ids).sum(0) + 0.2 * np.log1p(counts[0]) - 2.5
            clicks = (random.random(count) < 1 / (1 + np.exp(-logit))).astype(np.int8)
            columns = [clicks, *counts, *(ids * 2654435761 % 2**32)]
            pyarrow.csv.write_csv(pa.table(columns, names), file, write_options)


def measure_training(rows: int, directory: Path) -> str:
    config = load_example_config("criteo")
    config["training"] = {"epochs": 1, "refit": False}
    log, config_file, run = directory / "log.tsv", directory / "config.toml", directory / "run"
    config_file.write_text(tomli_w.dumps(config))
    write_log(log, rows, config["columns"])
    options = [str(log), "--config", str(config_file), "--out", str(run)]
    command = [sys.executable, "-m", "ctrserve", "train", *options]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("training failed")
    wall_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    with safe_open(run / "weights.safetensors", "numpy") as weights:
        table_rows = weights.get_slice("embedding.table").get_shape()[0]
    sizes = f"{rows:,} | {log.stat().st_size / 2**20:,.0f} | {table_rows:,}"
    return f"| {sizes} | {wall_s:.0f} | {cpu_s:.0f} | {rows / cpu_s:,.0f} | {peak_mb:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_training(
            1000, Path(directory)
        )  # the first run after installing compiles the encoder
    print("| rows | file, MiB | table rows | wall s | CPU s | rows a CPU second | peak MiB |")
    print("|---|---|---|---|---|---|---|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_training(rows, Path(directory)), flush=True)


if __name__ == "__main__":
    main()
