"""Compare timed candidates with the original model on validation rows, and choose one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import UserError
from ctrserve.data.batch_scoring import resolve_label_column
from ctrserve.data.files.source import DataSource
from ctrserve.export.checks import LogitFunction
from ctrserve.export.compression.latency import REQUEST_ROWS, Timing
from ctrserve.export.compression.report import Candidate, CompressionReport, HoldoutCheck
from ctrserve.export.compression.sampling import LabeledRows, sample_file
from ctrserve.export.compression.selection import (
    compute_auc_loss,
    select_candidate,
    split_stratified,
)
from ctrserve.features.base_scorer import RowScorer
from ctrserve.features.layout import Tensors
from ctrserve.models.architecture import Architecture


class Splits(NamedTuple):
    """Disjoint rows: to fit the candidates, to select one, and to check the selected one."""

    training: Tensors
    selection: LabeledRows
    holdout: LabeledRows


class TimedModel(NamedTuple):
    description: str
    parameter_count: int
    timing: Timing
    compute_logits: LogitFunction
    architecture: Architecture | None = None


def read_splits(
    original: RowScorer,
    data: DataSource,
    valid: DataSource,
    label: str | None,
    rng: np.random.Generator,
    training_file_digest: str | None = None,
) -> Splits:
    label = resolve_label_column(original, label)
    validation_rows = sample_file(valid, original.encoder, label, rng)
    hint = "--valid requires rows that the model was not trained on"
    if data.overlaps_source(valid):
        raise UserError(f"{valid} is also the file to fine-tune on; {hint}")
    if training_file_digest and valid.compute_sha256() == training_file_digest:
        raise UserError(f"{valid} is the file that this run was trained on; {hint}")
    selection_rows, holdout_rows = split_stratified(validation_rows, valid)
    return Splits(
        sample_file(data, original.encoder, None, rng).tensors, selection_rows, holdout_rows
    )


def compute_original_logits(
    compute_logits: LogitFunction, splits: Splits, valid: DataSource
) -> list[NDArray[np.float32]]:
    """Return the logits of the selection rows and of the holdout rows."""
    logits = [compute_logits(rows.tensors) for rows in (splits.selection, splits.holdout)]
    if not all(np.isfinite(array).all() for array in logits):
        raise UserError(f"the model overflows on a row of {valid}; `ctrserve score` reports which")
    return logits


def compare_models(
    models: Sequence[TimedModel],
    splits: Splits,
    original_logits: list[NDArray[np.float32]],
    max_auc_drop: float,
) -> tuple[CompressionReport, int]:
    """Return the report and the index of the chosen model. `models[0]` is the original."""
    _, selection_rows, holdout_rows = splits
    selection_logits, holdout_logits = original_logits
    candidates = [
        Candidate(
            description=model.description,
            architecture=model.architecture,
            parameters=model.parameter_count,
            flops_per_row=model.timing.flops_per_row,
            ms=model.timing.ms,
            speedup=models[0].timing.ms / model.timing.ms,
            loss=compute_auc_loss(
                selection_rows.labels,
                selection_logits,
                model.compute_logits(selection_rows.tensors),
            ),
        )
        for model in models
    ]
    report = CompressionReport(
        max_auc_drop=max_auc_drop,
        request_rows=REQUEST_ROWS,
        choosing_rows=len(selection_rows.labels),
        original=candidates[0],
        candidates=sorted(candidates[1:], key=lambda candidate: candidate.ms),
    )
    report.winner = select_candidate(
        [candidate.loss for candidate in report.candidates if candidate.is_faster], max_auc_drop
    )
    if report.winner is None:
        return report, 0
    index = candidates.index(report.candidates[report.winner])
    logits = models[index].compute_logits(holdout_rows.tensors)
    loss = compute_auc_loss(holdout_rows.labels, holdout_logits, logits)
    report.check = HoldoutCheck(rows=len(holdout_rows.labels), loss=loss)
    report.saved = loss.auc_drop <= max_auc_drop
    return report, index
