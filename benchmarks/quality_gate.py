"""Show which retrained and which broken models export's quality gate stops, on KuaiRand's days."""

import copy
import itertools
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ctrserve import train
from ctrserve.export.version_comparison import ScorePair, compare_versions
from ctrserve.features.base_scorer import Scores
from ctrserve.models.network import Network
from ctrserve.models.run import Run
from ctrserve.reporting.text_table import format_table

_LABEL = "is_click"
_CATEGORICAL_NAMES = "user_id tab video_id user_active_degree onehot_feat3 author_id upload_type"
_FEATURES = {name: {"type": "categorical"} for name in _CATEGORICAL_NAMES.split()} | {
    "tag": {"type": "list"},
    "register_days": {"type": "numeric"},
    "video_duration": {"type": "numeric"},
}
_RETRAINED: dict[str, dict[str, Any]] = {
    "base": {},
    "another seed": {"seed": 1},
    "the next day": {"day_index": 1},
    "nine days later": {"day_index": 9},
    "lr": {"model_type": "lr"},
    "deepfm": {"model_type": "deepfm"},
    "without user_id": {"dropped_name": "user_id"},
    "without tab": {"dropped_name": "tab"},
}
_RETRAINED_RARE: dict[str, dict[str, Any]] = {
    "base": {"label": "is_like"},
    "another seed": {"label": "is_like", "seed": 1},
    "nine days later": {"label": "is_like", "day_index": 9},
}


def train_run(
    days: list[Path],
    output_directory: Path,
    *,
    day_index: int = 0,
    seed: int = 0,
    model_type: str = "dcn-v2",
    dropped_name: str = "",
    label: str = _LABEL,
    label_fault: str = "",
) -> Run:
    """Train a small model on one day, or load it if `output_directory` has it."""
    if output_directory.exists():
        return Run.load(output_directory)
    table = pq.read_table(days[day_index])
    labels = table[label].to_numpy().astype(np.int64)
    if label_fault:
        labels = (
            1 - labels
            if label_fault == "flipped"
            else np.random.default_rng(seed).permutation(labels)
        )
    features = {name: spec for name, spec in _FEATURES.items() if name != dropped_name}
    config = {
        "label": label,
        "features": features,
        "model": {"kind": model_type, "embedding_dim": 8, "hidden": [32]},
        "training": {"seed": seed, "epochs": 6, "refit": False},
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "day.parquet")
        pq.write_table(table.select(list(features)).append_column(label, pa.array(labels)), path)
        return train(path, output_directory, config=config)


def train_runs(
    days: list[Path], directory: Path, variants: dict[str, dict[str, Any]]
) -> tuple[dict[str, Run], dict[str, Run]]:
    """Return the ordinary retrainings and the broken models, each keyed by its description."""
    retrained = {
        name: train_run(days, directory / name, **options) for name, options in variants.items()
    }
    broken = {
        f"{fault} labels": train_run(days, directory / fault, label_fault=fault, **variants["base"])
        for fault in ("flipped", "shuffled")
    }
    base = retrained["base"]
    torch.manual_seed(0)
    untrained_network = Network(base.encoder.layout, base.network.architecture)
    untrained_network.bias.data.copy_(base.network.bias.data)
    broken["untrained"] = Run(base.encoder, untrained_network, base.sample)
    for name, odds_factor in ("odds times 3", 3), ("odds divided by 3", 1 / 3):
        network = copy.deepcopy(base.network)
        network.bias.data += np.log(odds_factor)
        broken[name] = Run(base.encoder, network, base.sample)
    return retrained, broken


def score_rows(run: Run, table: pa.Table) -> Scores:
    """Score `table` with missing values for the columns that it lacks."""
    return run.score(
        {
            name: table[name] if name in table.column_names else [None] * len(table)
            for name in run.encoder.parser.names.used
        }
    )


def measure_pair(
    live: Run, new: Run, valid: pa.Table, label: str
) -> dict[str, tuple[bool, dict[str, float]]]:
    """For each size of `--valid`, return whether the gate fails, and the value of each check."""
    sample = pa.Table.from_pylist(new.sample)
    sample_scores, valid_scores = (
        [score_rows(run, table) for run in (live, new)] for table in (sample, valid)
    )
    labels = valid[label].to_numpy().astype(np.bool_)
    results = {}
    for row_count in (0, 200, len(valid)):
        pairs = zip(valid_scores, sample_scores, strict=True)
        scores = ScorePair(
            *(np.concatenate([first[:row_count], second]) for first, second in pairs)
        )
        checks = compare_versions(scores, labels[:row_count]).checks
        results[f"{row_count:,} labelled rows"] = (
            any(check.has_failed for check in checks),
            {check.name: check.value / check.limit for check in checks},
        )
    return results


def print_results(title: str, pairs: list[tuple[Run, Run]], valid: pa.Table, label: str) -> None:
    """Print how many pairs the gate stops, and the range of each check relative to its limit."""
    results = [measure_pair(live, new, valid, label) for live, new in pairs]
    rows = []
    for size_name in results[0]:
        stopped_count = sum(result[size_name][0] for result in results)
        ratios: dict[str, list[float]] = {}
        for result in results:
            for name, ratio in result[size_name][1].items():
                ratios.setdefault(name, []).append(ratio)
        rows.append((size_name, f"stopped {stopped_count} of {len(pairs)}", ""))
        rows += [("", name, f"{min(v):.2f} to {max(v):.2f}") for name, v in ratios.items()]
    table = format_table(("valid", "check", "value / limit"), rows, 3)
    print(f"{label}: {title}\n{table}\n")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("days", type=Path, help="a directory of date=*/ partitions")
    parser.add_argument("--work", type=Path, required=True, help="keeps the trained runs")
    options = parser.parse_args()
    days = sorted(options.days.glob("*/*.parquet"))
    valid = pq.read_table(days[-1])
    valid = valid.take(np.random.default_rng(0).permutation(len(valid)))
    for label, variants in (_LABEL, _RETRAINED), ("is_like", _RETRAINED_RARE):
        retrained, broken = train_runs(days, options.work / label, variants)
        print_results(
            "retrained", list(itertools.permutations(retrained.values(), 2)), valid, label
        )
        for name, run in broken.items():
            print_results(name, [(live, run) for live in retrained.values()], valid, label)


if __name__ == "__main__":
    main()
