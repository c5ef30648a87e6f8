"""The compression search for the bundle of a user's module or ONNX file."""

import sys
from pathlib import Path

import numpy as np

from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import create_temporary_directory
from ctrserve.data.files.source import DataSource
from ctrserve.export.compression.comparison import (
    TimedModel,
    compare_models,
    compute_original_logits,
    read_splits,
)
from ctrserve.export.compression.graph_factorization import Factorization, generate_factorizations
from ctrserve.export.compression.latency import REQUEST_ROWS, SECONDS_PER_GRAPH, Timing
from ctrserve.export.compression.report import CompressionReport
from ctrserve.export.latency import build_request_tensors, measure_latencies_ms
from ctrserve.export.pipeline import SourceGraph, publish_model
from ctrserve.export.precision.accuracy import AccuracyBudget
from ctrserve.export.tracing import save_graph
from ctrserve.export.user_bundle import build_source_model, load_user_bundle
from ctrserve.export.user_model import count_flops, count_parameters, load_sample_rows
from ctrserve.export.weight_spectra import compute_graph_diagnostics
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import GRAPH_FILE
from ctrserve.runtime.store.model_store import check_model_directory


def shrink_bundle(
    bundle: Path,
    data: DataSource,
    out: Path,
    valid: DataSource,
    max_auc_drop: float,
    label: str | None,
) -> CompressionReport:
    """Publish the fastest factorization within `max_auc_drop` as the next version of `out`."""
    scorer, graph = load_user_bundle(bundle)
    check_model_directory(out)
    layout = scorer.encoder.layout
    splits = read_splits(scorer, data, valid, label, np.random.default_rng(0))
    original_logits = compute_original_logits(scorer.compute_logits, splits, valid)
    factorizations = [Factorization("full rank", graph.model)]
    factorizations += generate_factorizations(graph.model, splits.training)
    if len(factorizations) == 1:
        raise UserError(f"{bundle} has nothing to shrink: no weight matrix has cheaper factors")
    print(f"timing {len(factorizations)} models in ONNX Runtime", file=sys.stderr)
    request = build_request_tensors(layout, splits.training, REQUEST_ROWS, one_context=True)
    with create_temporary_directory() as temporary_directory:
        sessions = []
        for index, (_, model) in enumerate(factorizations):
            (directory := temporary_directory / str(index)).mkdir()
            save_graph(model, directory)
            sessions.append(Session(directory / GRAPH_FILE, layout))
        cases = [(session, request) for session in sessions]
        latencies_ms = measure_latencies_ms(cases, SECONDS_PER_GRAPH * len(cases))
        models = [
            TimedModel(
                description,
                count_parameters(model),
                Timing(ms, count_flops(model, request)),
                session.run,
            )
            for (description, model), session, ms in zip(
                factorizations, sessions, latencies_ms, strict=True
            )
        ]
        report, index = compare_models(models, splits, original_logits, max_auc_drop)
    if report.saved:
        model, flops = factorizations[index].model, models[index].timing.flops_per_row
        diagnostics = compute_graph_diagnostics(model, splits.training, flops)
        graph = SourceGraph(model, models[index].parameter_count, flops, diagnostics)
        source = build_source_model(scorer, graph, load_sample_rows(data, scorer.encoder))
        publish_model(source, out, "fp32", valid, False, False, AccuracyBudget())
    return report
