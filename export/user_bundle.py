"""Publish a user's model again from its fp32 bundle, in another precision or with other weights."""

from pathlib import Path

import onnx_ir as ir

from ctrserve.common.errors import UserError
from ctrserve.data.files.source import Data
from ctrserve.export.checks import Rows
from ctrserve.export.pipeline import SourceGraph, SourceModel, publish_model
from ctrserve.export.precision.accuracy import AccuracyBudget
from ctrserve.export.user_model import USER_MODEL_TYPES, build_logit_function, load_sample_rows
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.store.bundle import GRAPH_FILE, Precision
from ctrserve.runtime.store.model_store import check_model_directory, is_bundle
from ctrserve.runtime.store.snapshot import create_snapshot


def has_bundle(path: Path) -> bool:
    """Return whether `path` is a bundle or `STORE/NAME`."""
    return is_bundle(path) or (path.is_dir() and any(map(is_bundle, path.iterdir())))


def load_user_bundle(path: str | Path) -> tuple[Scorer, SourceGraph]:
    scorer = Scorer(path)
    manifest = scorer.manifest
    if manifest.kind not in USER_MODEL_TYPES:
        raise UserError(f"{path} is a bundle, not a run; give the run that it was exported from")
    if manifest.precision != "fp32":
        raise UserError(f"{path} is {manifest.precision}; give the model's fp32 bundle")
    with create_snapshot(scorer.path) as directory:
        model = ir.external_data.load_to_model(ir.load(directory.absolute() / GRAPH_FILE))
    cost = manifest.cost
    return scorer, SourceGraph(model, cost.parameters, cost.flops_per_row, manifest.diagnostics)


def build_source_model(scorer: Scorer, graph: SourceGraph, sample: Rows) -> SourceModel:
    """Return `graph` with the features of `scorer`."""
    return SourceModel(
        model_type=scorer.manifest.kind,
        encoder=scorer.encoder,
        sample=sample,
        build_graph=lambda: graph,
        compute_reference_logits=build_logit_function(graph.model),
    )


def export_bundle(
    bundle: str | Path,
    out: str | Path,
    *,
    precision: Precision = "fp32",
    valid: Data | None = None,
    hold: bool = False,
    version: int | None = None,
    force: bool = False,
    max_auc_drop: float | None = None,
    max_mean_shift: float | None = None,
) -> Path:
    """Publish the fp32 bundle of a module or an ONNX file as the next version of `out`."""
    check_model_directory(Path(out))
    scorer, graph = load_user_bundle(bundle)
    if valid is None and precision != "fp32":
        raise UserError(f"{precision} is evaluated on real rows; pass a file of rows with --valid")
    sample = scorer.sample.rows if valid is None else load_sample_rows(valid, scorer.encoder)
    budget = AccuracyBudget(max_auc_drop=max_auc_drop, max_mean_shift=max_mean_shift)
    source = build_source_model(scorer, graph, sample)
    return publish_model(source, Path(out), precision, valid, hold, force, budget, version)
