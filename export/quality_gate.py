"""The quality gate: a version that is far worse than the live one is not published."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.errors import UserError, format_value
from ctrserve.export.checks import CheckError, LogitFunction, Rows
from ctrserve.export.precision.accuracy import (
    AccuracyBudget,
    ValidationData,
    compute_scores,
    read_parsed_values,
)
from ctrserve.export.version_comparison import Comparison, ScorePair, compare_versions
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.store.stored_model import StoredModel

_logger = logging.getLogger(__name__)


class GateReport(msgspec.Struct, kw_only=True):
    """Aggregates only: the manifest stores it."""

    live_version: int
    absent_columns: list[str]  # inputs of the live version that it received as missing values
    comparison: Comparison

    @property
    def has_failed(self) -> bool:
        return any(check.has_failed for check in self.comparison.checks)


def load_live_version(model: StoredModel) -> Scorer | None:
    """Return the version that a server would make live, skipping those that it could not load."""
    scorer = None
    while scorer is None and (live := model.find_live_version()) is not None:
        try:
            scorer = Scorer(model.versions[live].path)
        except UserError as error:
            model.versions[live].error = str(error)
    for number, message in model.collect_errors().items():
        if isinstance(number, int) and (live is None or number > live):
            _logger.warning("the quality gate skips version %d: %s", number, message)
    return scorer


def compare_with_live(
    live: Scorer,
    encoder: Encoder,
    run_graph: LogitFunction,
    sample: Rows,
    validation: ValidationData | None,
    budget: AccuracyBudget,
) -> GateReport:
    """Score the validation rows, then the new version's `sample`, with both versions."""

    def parse_sample(parser: Parser) -> ParsedValues:
        return parser.parse_features([_select_columns(row, parser) for row in sample])

    live_parser, sample_names = live.encoder.parser, encoder.parser.names.used
    new_values = encoder.parser.parse_features(sample)
    live_values, absent_columns = _parse_available_columns(
        live_parser, sample_names, len(sample), parse_sample
    )
    if validation is not None and (table := validation.table) is not None:
        row_count = len(validation.parsed_values)
        live_validation_values, absent_columns = _parse_available_columns(
            live_parser,
            table.names,
            row_count,
            lambda parser: read_parsed_values(table, parser).parsed_values,
        )
        new_values = np.concatenate([validation.parsed_values, new_values])
        live_values = np.concatenate([live_validation_values, live_values])
    scores = ScorePair(
        live=compute_scores(live.encoder, live_values, live.compute_logits),
        new=compute_scores(encoder, new_values, run_graph),
    )
    # A row that overflows the live version gives no baseline.
    scores = scores._replace(live=np.where(np.isnan(scores.live), scores.new, scores.live))
    if np.isnan(scores.new).any():
        raise CheckError("the graph overflows on a validation row; nothing was published")
    comparison = compare_versions(
        scores,
        validation.labels if validation else None,
        max_auc_drop=budget.max_auc_drop,
        max_mean_shift=budget.max_mean_shift,
    )
    return GateReport(
        live_version=int(live.path.name), absent_columns=absent_columns, comparison=comparison
    )


def _select_columns(row: dict[str, Any], parser: Parser) -> dict[str, Any]:
    """An absent optional column stays absent, so that its default applies."""
    return {c.name: row.get(c.name) for c in parser.columns if c.name in row or not c.optional}


def _parse_available_columns(
    parser: Parser,
    available_names: Sequence[str],
    row_count: int,
    parse_rows: Callable[[Parser], ParsedValues],
) -> tuple[ParsedValues, list[str]]:
    """Return parsed values for `parser`, and the columns that are absent or that it rejects.

    Those columns hold missing values. `parse_rows` parses the rows with a subset of the columns.
    """
    absent_names = list(parser.names.used)
    parsed_values = parser.parse_features([_select_columns({}, parser)]).repeat(row_count, axis=0)

    def parse_columns(columns: list[Column]) -> None:
        subset_parser = Parser(columns)
        subset_values = parse_rows(subset_parser)
        for name, slot in subset_parser.slots.items():
            parsed_values[:, parser.slots[name]] = subset_values[:, slot]
            absent_names.remove(name)

    if columns := [column for column in parser.columns if column.name in available_names]:
        try:
            parse_columns(columns)
        except UserError:  # the type of a column differs between the versions
            for column in columns:
                with suppress(UserError):
                    parse_columns([column])
    return parsed_values, absent_names


def enforce_gate(report: GateReport, *, allow_failure: bool) -> None:
    if not report.has_failed:
        return
    if not allow_failure:
        raise CheckError(
            f"{format_report(report)}\nNothing was published. If this version is correct, show"
            " that with labelled rows in --valid, or export it with --hold or --force"
        )
    _logger.warning("publishing a version that fails the quality gate")


def format_report(report: GateReport) -> str:
    lines = []
    subject = f"the live version {report.live_version}"
    for figures in report.comparison.figures:
        changes = ", ".join(
            f"{name} {live:.4g} to {new:.4g}" for name, (live, new) in figures.pairs.items()
        )
        row_type = "labelled rows" if figures.is_labelled else "rows without labels"
        lines.append(f"from {subject} to this one, on {figures.row_count:,} {row_type}: {changes}")
    if report.absent_columns:
        names = ", ".join(map(format_value, report.absent_columns))
        lines.append(f"{subject} cannot read {names} from these rows, and took them as missing")
    lines += [
        f"the quality gate fails: the {check.name} is {check.value:.3g}, above the limit"
        f" {check.limit:.3g}"
        for check in report.comparison.checks
        if check.has_failed
    ]
    return "\n".join(lines)
