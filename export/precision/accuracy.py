"""The accuracy loss of a reduced-precision graph, and its check against the accuracy budget."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import UserError
from ctrserve.data.files.loader import make_no_rows_error, open_table_for_schema, read_batches
from ctrserve.data.files.source import Data
from ctrserve.data.files.table import Table
from ctrserve.data.metrics import compute_metrics
from ctrserve.export.checks import CheckError, LogitFunction, Rows, build_edge_case_rows
from ctrserve.features.base_scorer import Scores, compute_probabilities
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.readers.parser import Parser

_DEFAULT_MAX_AUC_DROP, _DEFAULT_MAX_MEAN_SHIFT = 0.0005, 0.005
_MAX_VALIDATION_ROWS = 500_000
_MAX_CALIBRATION_ROWS = 2048
_CALIBRATION_STRIDE = 10  # every tenth validation row is a calibration row
_MIN_EVALUATION_ROWS = 50
_BATCH_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class AccuracyBudget:
    """The limits that the user set. None selects the default of the check that applies them."""

    max_auc_drop: float | None = None
    max_mean_shift: float | None = None  # as a fraction of the mean score

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and math.isnan(limit):
                raise UserError(f"{name} must be a number, got {limit}")


@dataclass(frozen=True)
class ValidationData:
    parsed_values: ParsedValues
    labels: NDArray[np.bool_] | None
    table: Table | None = None  # the source, if these are its first rows


def read_validation(
    data: Data, encoder: Encoder, label: str | None, extra_names: Sequence[str] = ()
) -> ValidationData:
    """Read the first rows of `data`, with labels if it has the `label` column.

    The returned table also matches `extra_names`, so that another parser can read the same rows.
    """
    table = open_table_for_schema(data, encoder.schema, label, extra_names)
    return read_parsed_values(table, encoder.parser, label if label in table.names else None)


def read_parsed_values(table: Table, parser: Parser, label: str | None = None) -> ValidationData:
    parsed_values, labels = [], []
    for batch in read_batches(table, parser, label):
        parsed_values.append(batch.parsed_values)
        labels.append(batch.labels)
        if batch.row_offset + len(batch.parsed_values) >= _MAX_VALIDATION_ROWS:
            break
    if not parsed_values:
        raise make_no_rows_error(table)
    return ValidationData(
        np.concatenate(parsed_values)[:_MAX_VALIDATION_ROWS],
        np.concatenate(labels)[:_MAX_VALIDATION_ROWS] if label else None,
        table,
    )


def split_calibration_rows(
    encoder: Encoder, sample: Rows, validation: ValidationData | None
) -> tuple[ParsedValues, ValidationData]:
    """Return the rows that calibrate the quantization scales, and disjoint rows for evaluation."""
    parse_features = encoder.parser.parse_features
    chunks = [
        parse_features(sample[::2]),
        parse_features(list(build_edge_case_rows(encoder.schema, sample[0]).values())),
    ]
    if validation is None:
        validation = ValidationData(parse_features(sample), None)
    else:
        chunks.append(validation.parsed_values[::_CALIBRATION_STRIDE][:_MAX_CALIBRATION_ROWS])
    calibration = np.concatenate(chunks)
    # The sample may come from the validation file. Each calibration row excludes one equal row.
    duplicate_counts = Counter(row.tobytes() for row in calibration)
    is_held_out = np.ones(len(validation.parsed_values), np.bool_)
    for index, row in enumerate(map(np.ndarray.tobytes, validation.parsed_values)):
        if duplicate_counts.get(row):
            duplicate_counts[row] -= 1
            is_held_out[index] = False
    if is_held_out.sum() < _MIN_EVALUATION_ROWS:
        raise UserError(
            f"only {is_held_out.sum()} rows remain to evaluate the reduced precision, but at least"
            f" {_MIN_EVALUATION_ROWS} are required; pass a larger file with --valid"
        )
    labels = None if validation.labels is None else validation.labels[is_held_out]
    return calibration, ValidationData(validation.parsed_values[is_held_out], labels)


def compute_scores(
    encoder: Encoder, parsed_values: ParsedValues, compute_logits: LogitFunction
) -> Scores:
    chunks = np.array_split(parsed_values, 1 + len(parsed_values) // _BATCH_ROWS)
    return np.concatenate(
        [compute_probabilities(compute_logits(encoder.resolve_values(chunk))) for chunk in chunks]
    )


def compare_scores(
    fp32_scores: Scores, quantized_scores: Scores, labels: NDArray[np.bool_] | None
) -> dict[str, Any]:
    """Compare the two sets of scores. If `labels` is None, `fp32_scores` are the soft labels."""

    def evaluate_scores(scores: Scores) -> dict[str, float]:
        metrics = compute_metrics(fp32_scores if labels is None else labels, scores)
        return {name: getattr(metrics, name) for name in ("auc", "logloss", "calibration")}

    fp32_metrics = evaluate_scores(fp32_scores)
    quantized_metrics = evaluate_scores(quantized_scores)
    absolute_errors = np.abs(quantized_scores - fp32_scores)
    return {
        "rows": len(fp32_scores),
        "labelled": labels is not None,
        "fp32": fp32_metrics,
        "exported": quantized_metrics,
        "auc_drop": fp32_metrics["auc"] - quantized_metrics["auc"],
        "mean_shift": float(quantized_scores.mean() / fp32_scores.mean() - 1),
        "score_difference": {
            "mean": float(absolute_errors.mean()),
            "p99": float(np.quantile(absolute_errors, 0.99)),
            "max": float(absolute_errors.max()),
        },
    }


def format_comparison(comparison: dict[str, Any], precision: str) -> str:
    fp32_metrics, quantized_metrics = comparison["fp32"], comparison["exported"]
    absolute_errors = comparison["score_difference"]
    label_note = "" if comparison["labelled"] else ", with the fp32 scores as soft labels"
    changes = ", ".join(
        f"{name} {fp32_metrics[name]:.5f} to {quantized_metrics[name]:.5f}" for name in fp32_metrics
    )
    return (
        f"fp32 to {precision} on {comparison['rows']:,} rows{label_note}: {changes};"
        f" mean score {comparison['mean_shift']:+.3%}; absolute score error:"
        f" mean {absolute_errors['mean']:.2g}, p99 {absolute_errors['p99']:.2g},"
        f" max {absolute_errors['max']:.2g}"
    )


def enforce_budget(budget: AccuracyBudget, comparison: dict[str, Any], precision: str) -> None:
    max_auc_drop = _DEFAULT_MAX_AUC_DROP if budget.max_auc_drop is None else budget.max_auc_drop
    max_shift = _DEFAULT_MAX_MEAN_SHIFT if budget.max_mean_shift is None else budget.max_mean_shift
    if not (comparison["auc_drop"] <= max_auc_drop and abs(comparison["mean_shift"]) <= max_shift):
        raise CheckError(
            f"{format_comparison(comparison, precision)}.\n"
            f"That is past --max-auc-drop {max_auc_drop:g} or --max-mean-shift"
            f" {max_shift:g}, so nothing was published; export in fp32"
        )
