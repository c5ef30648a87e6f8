"""All ten kinds on KuaiRand with the default settings: quality beside the cost of serving.

DATA holds train.parquet and valid.parquet. Runs and bundles are kept in WORK and used again.
"""

import argparse
import time
from pathlib import Path
from typing import Any, get_args

import numpy as np

import ctrserve
from benchmarks.training_quality import load_example_config
from ctrserve.data.batch_scoring import evaluate_file
from ctrserve.data.files.loader import open_table_for_schema, read_rows
from ctrserve.models.architecture import ModelType
from ctrserve.runtime.store.model_store import list_version_numbers

_REQUEST_ROWS, _REQUESTS, _ROUNDS = 200, 100, 25


def measure_p50_ms(scorer: ctrserve.Scorer, rows: list[dict[str, Any]]) -> float:
    """Raw rows to scores on one thread: the median over requests that differ, in the best round."""
    requests = [rows[start : start + _REQUEST_ROWS] for start in range(0, len(rows), _REQUEST_ROWS)]
    seconds = []
    for request in requests * _ROUNDS:
        started = time.perf_counter()
        scorer.score(request)
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(np.reshape(seconds, (_ROUNDS, -1)), axis=1).min())


def measure_model_type(kind: str, data: Path, work: Path) -> str:
    run, model, valid = work / "runs" / kind, work / "store" / kind, data / "valid.parquet"
    if not run.exists():
        ctrserve.train(
            data / "train.parquet", run, config=load_example_config("kuairand"), model=kind
        )
    if not list_version_numbers(model):
        ctrserve.export_run(run, model)
    scorer = ctrserve.Scorer(model)
    quality, cost = evaluate_file(scorer, valid), scorer.manifest.cost
    table = open_table_for_schema(valid, scorer.encoder.schema)
    latency = measure_p50_ms(
        scorer, read_rows(table, scorer.encoder.parser, _REQUEST_ROWS * _REQUESTS)
    )
    return (
        f"| `{kind}` | {quality.auc:.4f} | {quality.logloss:.4f} | {cost.parameters:,}"
        f" | {cost.flops_per_row:,} | {latency:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument(
        "--kinds", nargs="+", choices=get_args(ModelType), default=get_args(ModelType)
    )
    options = parser.parse_args()
    print("| kind | AUC | log loss | parameters | FLOPs a row | p50 for 200 rows, ms |")
    print("|---|---|---|---|---|---|")
    for kind in options.kinds:
        print(measure_model_type(kind, options.data, options.work), flush=True)


if __name__ == "__main__":
    main()
