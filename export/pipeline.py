"""Trace, check and publish a model as the next version in a store, atomically."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import onnx_ir as ir

from ctrserve.common.errors import UserError, format_value
from ctrserve.common.filesystem import create_staging_directory
from ctrserve.data.files.source import Data
from ctrserve.data.metrics import require_both_classes
from ctrserve.export.checks import (
    LogitFunction,
    Rows,
    check_batch_independence,
    check_parity,
)
from ctrserve.export.diagnostics import build_bundle_diagnostics
from ctrserve.export.flops import count_flops_per_row
from ctrserve.export.folding.network import fold_network
from ctrserve.export.index_guards import check_largest_ids
from ctrserve.export.precision import accuracy
from ctrserve.export.precision.accuracy import AccuracyBudget, ValidationData
from ctrserve.export.precision.coverage import measure_fp32_flops
from ctrserve.export.precision.fp16 import convert_to_fp16, simulate_gpu_rounding
from ctrserve.export.precision.int8 import convert_to_int8
from ctrserve.export.precision.matmul import measure_input_statistics, select_matmuls
from ctrserve.export.quality_gate import compare_with_live, enforce_gate, load_live_version
from ctrserve.export.schema_compatibility import build_compatible_schema
from ctrserve.export.synthetic_sample import build_sample
from ctrserve.export.tracing import save_graph, simplify_graph, trace_module
from ctrserve.export.width_padding import pad_widths
from ctrserve.features.encoder import Encoder
from ctrserve.models.parity.comparison import check_predictions
from ctrserve.models.parity.reference import Reference
from ctrserve.models.run import Run, compute_torch_logits
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import (
    GRAPH_FILE,
    WEIGHTS_FILE,
    Cost,
    Manifest,
    Precision,
    write_manifest,
)
from ctrserve.runtime.store.model_store import check_model_directory
from ctrserve.runtime.store.publishing import publish_version, select_version_number
from ctrserve.runtime.store.sample import write_sample
from ctrserve.runtime.store.stored_model import StoredModel


class SourceGraph(NamedTuple):
    model: ir.Model  # in fp32
    parameter_count: int
    flops_per_row: int
    diagnostics: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class SourceModel:
    """A model to publish. Its graph must match `compute_reference_logits`."""

    model_type: str
    encoder: Encoder
    sample: Rows
    build_graph: Callable[[], SourceGraph]  # slow, so it runs after the arguments are checked
    compute_reference_logits: LogitFunction
    reference: Reference | None = None  # the user's own predictions, which the graph must match too


def export_run(
    run: str | Path | Run,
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
    """Publish `run` as the next version of `out` (`STORE/NAME`), and return the bundle's path.

    `valid` is a file of validation rows, for the parity check, the quality gate and to evaluate a
    lower precision. `force` publishes a version that fails the quality gate.
    """
    check_model_directory(Path(out))
    run = run if isinstance(run, Run) else Run.load(run)
    if precision != "fp32" and valid is None and run.sample_is_synthetic:
        raise UserError(
            f"{precision} is evaluated on real rows, and this run was imported without any;"
            " pass a file of rows with --valid"
        )
    source = SourceModel(
        model_type=run.network.architecture.kind,
        encoder=run.encoder,
        sample=run.sample,
        build_graph=partial(_trace_run, run),
        compute_reference_logits=partial(compute_torch_logits, run.network),
    )
    budget = AccuracyBudget(max_auc_drop=max_auc_drop, max_mean_shift=max_mean_shift)
    return publish_model(source, Path(out), precision, valid, hold, force, budget, version)


def _trace_run(run: Run) -> SourceGraph:
    network, layout = fold_network(run.network), run.encoder.layout
    return SourceGraph(
        trace_module(network, layout, grouped=network.shares_context),
        sum(parameter.numel() for parameter in run.network.parameters()),
        count_flops_per_row(network, layout, grouped=network.shares_context),
        build_bundle_diagnostics(run),
    )


def publish_model(
    source: SourceModel,
    model_directory: Path,
    precision: Precision,
    validation_path: Data | None,
    hold: bool,
    force: bool,
    budget: AccuracyBudget,
    version: int | None = None,
) -> Path:
    if precision not in get_args(Precision):
        choices = ", ".join(get_args(Precision))
        raise UserError(f"precision must be one of {choices}, got {format_value(precision)}")
    encoder, sample = source.encoder, source.sample
    stored_model = StoredModel(model_directory)
    select_version_number(stored_model, version)  # an invalid number fails before the tracing
    schema = build_compatible_schema(encoder.schema, stored_model, hold=hold)
    live = load_live_version(stored_model)
    validation = None
    if validation_path is not None:
        validation = _read_validation(validation_path, encoder, precision, live)
    graph = source.build_graph()
    model = graph.model
    if precision != "int8":  # which runs only on the CPU
        pad_widths(model.graph)
        simplify_graph(model)
    with create_staging_directory(model_directory) as staging_directory:
        session = _stage_graph(model, encoder, staging_directory)
        validation_values = validation.parsed_values if validation else None
        run_module = source.compute_reference_logits
        checks: dict[str, Any] = {
            "parity": check_parity(encoder, sample, validation_values, session.run, run_module)
        }
        if source.reference:
            checks["predictions"] = check_predictions(source.reference, encoder, session.run)
        check_largest_ids(session.run, encoder.layout, encoder.encode_features(sample[:1]))
        if precision != "fp32":
            session, checks["precision"] = _reduce_precision(
                source, precision, model, session, validation, staging_directory
            )
            accuracy.enforce_budget(budget, checks["precision"], precision)
            tensors = encoder.encode_features(sample[:1])
            checks["precision"]["fp32_flops"] = measure_fp32_flops(model, tensors)
        checks["independence"] = check_batch_independence(encoder, sample, session.run)
        if live is not None:
            # In a lower precision, `budget` limits the loss from fp32 instead.
            gate_budget = budget if precision == "fp32" else AccuracyBudget()
            report = compare_with_live(live, encoder, session.run, sample, validation, gate_budget)
            enforce_gate(report, allow_failure=hold or force)
            checks["gate"] = msgspec.to_builtins(report)

        write_sample(staging_directory, build_sample(encoder, session.run))
        encoder.vocabulary.save(staging_directory)
        manifest = Manifest(
            kind=source.model_type,
            precision=precision,
            held=hold,
            created=datetime.now(UTC).isoformat(timespec="milliseconds"),
            cost=_compute_cost(graph, staging_directory),
            checks=checks,
            schema=schema,
            diagnostics=graph.diagnostics,
        )
        write_manifest(staging_directory, manifest)
        Scorer(staging_directory, verified_copy=True)  # runs the server's load-time checks
        return publish_version(staging_directory, model_directory, version)


def _read_validation(
    data: Data, encoder: Encoder, precision: Precision, live: Scorer | None
) -> ValidationData:
    """Read `data`, with its labels only if the precision check or the quality gate uses them."""
    label = encoder.schema.label if precision != "fp32" or live else None
    if live is None:
        validation = accuracy.read_validation(data, encoder, label)
    else:
        label = label or live.encoder.schema.label
        validation = accuracy.read_validation(data, encoder, label, live.encoder.parser.names.used)
    if precision != "fp32" and validation.labels is not None:
        require_both_classes(
            int(validation.labels.sum()), len(validation.labels), "the validation data"
        )
    return validation


def _reduce_precision(
    source: SourceModel,
    precision: Precision,
    model: ir.Model,
    fp32_session: Session,
    validation: ValidationData | None,
    staging_directory: Path,
) -> tuple[Session, dict[str, Any]]:
    """Convert the staged graph to `precision`. Return its session and its comparison with fp32."""
    encoder = source.encoder
    calibration, evaluation = accuracy.split_calibration_rows(encoder, source.sample, validation)
    fp32_scores = accuracy.compute_scores(encoder, evaluation.parsed_values, fp32_session.run)
    tensors = encoder.resolve_values(calibration)
    if precision == "fp16":
        convert_to_fp16(model, encoder.layout, tensors, staging_directory)
    else:
        matmuls = select_matmuls(model.graph)
        statistics = measure_input_statistics(
            model, matmuls, encoder.layout, tensors, staging_directory
        )
        convert_to_int8(model.graph, matmuls, statistics)
    simplify_graph(model)
    evaluated_model = simulate_gpu_rounding(model) if precision == "fp16" else model
    session = _stage_graph(evaluated_model, encoder, staging_directory)
    converted_scores = accuracy.compute_scores(encoder, evaluation.parsed_values, session.run)
    if precision == "fp16":
        session = _stage_graph(model, encoder, staging_directory)
    return session, accuracy.compare_scores(fp32_scores, converted_scores, evaluation.labels)


def _stage_graph(model: ir.Model, encoder: Encoder, staging_directory: Path) -> Session:
    save_graph(model, staging_directory)
    return Session(staging_directory / GRAPH_FILE, encoder.layout)


def _compute_cost(graph: SourceGraph, directory: Path) -> Cost:
    return Cost(
        parameters=graph.parameter_count,
        flops_per_row=graph.flops_per_row,
        weight_bytes=sum((directory / name).stat().st_size for name in (GRAPH_FILE, WEIGHTS_FILE)),
    )
