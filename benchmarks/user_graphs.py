"""A user's own model at 200 rows, against the built-in kind of the same size and its plain export."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn

from benchmarks.reference import TRAFFIC, VARIANTS, build_random_run, build_reference_features
from benchmarks.report import describe_machine, print_table
from benchmarks.timing import cycle_arguments, pin_current_process, time_interleaved
from benchmarks.user_models import (
    FullRankCross,
    LowRankCross,
    MixtureCross,
    UserDcn,
    export_plain_onnx,
)
from ctrserve import Scorer, export_onnx, export_run
from ctrserve.features.layout import Layout, Tensors
from ctrserve.features.schema import RESERVED_ROWS, CategoryList, Numeric
from ctrserve.runtime.store.bundle import Precision

_CROSS_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "dcn-v2": FullRankCross,
    "dcn-lowrank": partial(LowRankCross, rank=64),
    "dcn-mix": partial(MixtureCross, rank=32, expert_count=4),
}
_PRECISIONS: tuple[Precision, ...] = ("fp32", "int8")
_REQUEST_ROWS, _REQUEST_COUNT = 200, 32
_LIST_NAME, _LIST_LENGTH = TRAFFIC.categorical_names[-1], 4
_TABLE_SIZE = RESERVED_ROWS + TRAFFIC.values
_NO_BUDGET: dict[str, Any] = {"max_auc_drop": 1, "max_mean_shift": 1}  # the weights are random


def _describe_feature(feature: Any) -> dict[str, Any]:
    if isinstance(feature, Numeric):
        spec = {
            "type": "numeric",
            "fill": feature.fill,
            "shift": feature.shift,
            "scale": feature.scale,
        }
    else:
        ids = TRAFFIC.get_vocabulary(feature.name).tolist()
        vocabulary = dict(zip(ids, range(RESERVED_ROWS, _TABLE_SIZE), strict=True))
        spec = {"type": "categorical", "vocabulary": vocabulary, "unknown_row": 1}
    if isinstance(feature, CategoryList):
        spec |= {"type": "list", "max_length": feature.max_length, "padding_row": 0}
    return spec | {"context": feature.context}


def _split_features(layout: Layout, tensors: Tensors) -> dict[str, Any]:
    features = {name: tensors.numbers[:, slot] for name, slot in layout.number_slots.items()}
    for name, slots in layout.id_slots.items():
        columns = slots if name == _LIST_NAME else slots.start
        features[name] = tensors.ids[:, columns] - layout.table_rows[name].start
    return {name: np.ascontiguousarray(array) for name, array in features.items()}


def measure_model(kind: str, context: bool, rounds: int, directory: Path) -> list[list[str]]:
    features = build_reference_features(TRAFFIC, TRAFFIC.context_names if context else [])
    list_feature = CategoryList(name=_LIST_NAME, size=_TABLE_SIZE, max_length=_LIST_LENGTH)
    features = [list_feature if f.name == _LIST_NAME else f for f in features]
    run = build_random_run(VARIANTS[kind], TRAFFIC, features)
    torch.manual_seed(0)
    sizes = dict.fromkeys(TRAFFIC.categorical_names, _TABLE_SIZE)
    module = UserDcn(sizes, [_LIST_NAME], TRAFFIC.numeric_names, _CROSS_LAYERS[kind])
    specs = {feature.name: _describe_feature(feature) for feature in features}
    example = {name: torch.ones(4, dtype=torch.int64) for name in sizes}
    example |= {name: torch.zeros(4) for name in TRAFFIC.numeric_names}
    example[_LIST_NAME] = torch.ones(4, _LIST_LENGTH, dtype=torch.int64)
    export_plain_onnx(module, example, path := directory / "model.onnx")

    requests = TRAFFIC.generate_requests(_REQUEST_COUNT, _REQUEST_ROWS, seed=1, context=context)
    calls = {}
    for precision in _PRECISIONS:
        options = {"precision": precision, **_NO_BUDGET}
        bundles = {
            "built-in": export_run(run, directory / f"built-in-{precision}", **options),
            "user": export_onnx(
                path,
                specs,
                directory / f"user-{precision}",
                sample=run.sample[:512],
                check=False,
                **options,
            ),
        }
        for name, bundle in bundles.items():
            scorer = Scorer(bundle)
            batches = [
                scorer.encoder.encode_features(r["rows"], r.get("context")) for r in requests
            ]
            calls[name, precision] = cycle_arguments(scorer.compute_logits, batches)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, session_options, ["CPUExecutionProvider"])
    feeds = [_split_features(scorer.encoder.layout, batch) for batch in batches]
    calls["plain", "fp32"] = cycle_arguments(partial(session.run, None), feeds)
    seconds = time_interleaved(calls, rounds, time.thread_time)
    return [
        [
            kind,
            precision,
            *(f"{1000 * s:.2f}" for s in (user, built_in, plain)),
            f"{user / built_in:.2f}",
            f"{plain / user:.1f}",
        ]
        for precision in _PRECISIONS
        for user, built_in, plain in [
            (seconds["user", precision], seconds["built-in", precision], seconds["plain", "fp32"])
        ]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.user_graphs", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=_CROSS_LAYERS, default=list(_CROSS_LAYERS))
    parser.add_argument("--context", action="store_true", help="share half of the features")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    pin_current_process(max(os.sched_getaffinity(0)))
    rows = []
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as directory:
            rows += measure_model(kind, options.context, options.rounds, Path(directory))
    header = ["model", "precision", "ms", "built-in ms", "plain fp32 ms", "to built-in", "speed-up"]
    print_table(f"{describe_machine()}. Median CPU time of {options.rounds} rounds.", header, rows)


if __name__ == "__main__":
    main()
