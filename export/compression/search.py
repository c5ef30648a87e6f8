"""The compression search: from a run and two data files to the fastest run within an AUC budget."""

import sys
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch

from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import check_output_directory
from ctrserve.data.files.source import Data, DataSource
from ctrserve.export.compression.candidates import describe_architecture, list_smaller_architectures
from ctrserve.export.compression.comparison import (
    TimedModel,
    compare_models,
    compute_original_logits,
    read_splits,
)
from ctrserve.export.compression.distillation import Distiller, compute_folded_logits
from ctrserve.export.compression.graph_search import shrink_bundle
from ctrserve.export.compression.latency import time_networks
from ctrserve.export.compression.report import CompressionReport
from ctrserve.export.compression.sampling import (
    augment_rows,
    get_max_rows,
)
from ctrserve.export.compression.student_builder import StudentBuilder
from ctrserve.export.user_bundle import has_bundle
from ctrserve.features.layout import Tensors
from ctrserve.models.architecture import Architecture
from ctrserve.models.network import Network
from ctrserve.models.run import Run

_AUGMENTATION_FACTOR = 20  # distillation rows per row of `data`
_MIN_DISTILLATION_ROWS = 40_000
_INITIALIZATION_ROWS = 8192


def shrink_run(
    run: str | Path,
    data: Data,
    out: str | Path,
    *,
    valid: Data,
    max_auc_drop: float = 0.001,
    label: str | None = None,
) -> CompressionReport:
    """Save in `out` the fastest smaller model that loses at most `max_auc_drop` on `valid`.

    `data` holds rows representative of production, with or without labels. If no candidate is within
    the budget, nothing is saved and the report's `saved` is False. Progress is written to stderr.
    `run` may also be the bundle of a module or an ONNX file, and `out` is then `STORE/NAME`.
    """
    if not 0 <= max_auc_drop < 1:
        raise UserError(
            f"max_auc_drop (--max-auc-drop) must be from 0 to below 1, got {max_auc_drop}"
        )
    data, valid = DataSource(data), DataSource(valid)
    if has_bundle(Path(run)):
        return shrink_bundle(Path(run), data, Path(out), valid, max_auc_drop, label)
    check_output_directory(Path(out))
    source = Run.load(run)
    teacher = source.network
    x0_width = teacher.embedding.width if teacher.embedding else 0
    architectures = list_smaller_architectures(teacher.architecture, x0_width)
    if not architectures:
        sizes = describe_architecture(teacher.architecture)
        raise UserError(f"{run} has nothing to shrink: it already has the minimum size ({sizes})")
    rng = np.random.default_rng(0)
    splits = read_splits(source, data, valid, label, rng, source.metrics.get("data_sha256"))
    original_logits = compute_original_logits(
        partial(compute_folded_logits, teacher), splits, valid
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        networks = [teacher, *_train_students(source, architectures, splits.training, rng)]
        print(f"timing {len(networks)} models in ONNX Runtime", file=sys.stderr)
        timings = time_networks(networks, splits.training)

    models = [
        TimedModel(
            describe_architecture(network.architecture),
            sum(weights.numel() for weights in network.parameters()),
            timing,
            partial(compute_folded_logits, network),
            network.architecture,
        )
        for network, timing in zip(networks, timings, strict=True)
    ]
    report, index = compare_models(models, splits, original_logits, max_auc_drop)
    if report.saved:
        _build_run(source, networks[index], report).save(out)
    return report


def _train_students(
    run: Run, architectures: list[Architecture], training_rows: Tensors, rng: np.random.Generator
) -> list[Network]:
    layout = run.encoder.layout
    row_count = min(
        get_max_rows(layout),
        max(_MIN_DISTILLATION_ROWS, _AUGMENTATION_FACTOR * len(training_rows.ids)),
    )
    keep_rate = run.config.get("training", {}).get("negative_keep_rate", 1.0)
    distiller = Distiller(
        run.network, augment_rows(training_rows, layout, row_count, rng), keep_rate
    )
    ids, numbers, _ = (column[:_INITIALIZATION_ROWS] for column in distiller.examples)
    builder = StudentBuilder(run.network, ids, numbers)
    students = []
    for architecture in architectures:
        students.append(builder.build_student(architecture))
        distiller.train_student(students[-1], f"{describe_architecture(architecture)}: epoch")
    return students


def _build_run(source: Run, network: Network, report: CompressionReport) -> Run:
    config = dict(source.config)
    if config:
        config["model"] = msgspec.to_builtins(network.architecture)
    metrics = {
        "shrunk": msgspec.to_builtins(report),
        "data_sha256": source.metrics.get("data_sha256"),
    }
    return Run(source.encoder, network, source.sample, config, metrics, source.sample_is_synthetic)
