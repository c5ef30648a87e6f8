"""Scoring and evaluation of all rows of a file."""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import FeatureError, UserError, format_value
from ctrserve.data.files.loader import (
    make_no_rows_error,
    open_table_for_schema,
    read_batches,
)
from ctrserve.data.files.source import Data, DataSource
from ctrserve.data.metrics import QualityMetrics, compute_metrics, require_both_classes
from ctrserve.features.base_scorer import RowScorer, Scores
from ctrserve.features.encoder import UNKNOWN_COUNTS, Encoder
from ctrserve.features.parsed_values import ParsedValues

_MIN_VALUE_COUNT_FOR_WARNING = 20  # per column
_logger = logging.getLogger(__name__)


def score_file(
    scorer: RowScorer, data: Data, label: str | None = None
) -> Iterator[tuple[Scores, NDArray[np.bool_]]]:
    """Yield the scores and labels of each batch in order. Without `label`, the labels are empty."""
    table = open_table_for_schema(data, scorer.encoder.schema, label)
    batch = None
    for batch in read_batches(table, scorer.encoder.parser, label):
        if batch.row_offset == 0:
            _warn_about_unknown_values(scorer.encoder, batch.parsed_values, table.path)
        try:
            yield scorer.score_parsed_values(batch.parsed_values), batch.labels
        except FeatureError as error:
            raise table.locate_error(error, batch.row_offset) from None
    if batch is None and label:
        raise make_no_rows_error(table)


def evaluate_file(scorer: RowScorer, data: Data, label: str | None = None) -> QualityMetrics:
    label = resolve_label_column(scorer, label)
    scores, labels = map(np.concatenate, zip(*score_file(scorer, data, label), strict=True))
    require_both_classes(int(labels.sum()), len(labels), DataSource(data))
    return compute_metrics(labels, scores)


def resolve_label_column(scorer: RowScorer, label: str | None) -> str:
    """Return `label`, defaulting to the label column that the model was trained on."""
    label = label or scorer.encoder.schema.label
    if label is None:
        raise UserError("the model does not record its label column; specify it with --label")
    return label


def _warn_about_unknown_values(encoder: Encoder, parsed_values: ParsedValues, path: object) -> None:
    """Log a warning for the columns without `parse_as` whose values are mostly out of vocabulary.

    They compare text verbatim, so dates in another format would otherwise be scored silently.
    """
    counters, descriptions = encoder.make_counters(), {}
    encoder.resolve_values(parsed_values, counters)
    for feature, unknown_count in zip(
        encoder.schema.features, counters[UNKNOWN_COUNTS], strict=True
    ):
        if feature.parse_as:
            continue
        name = feature.column
        value_count = np.count_nonzero(parsed_values[:, encoder.parser.slots[name]] >= 0)
        if value_count >= _MIN_VALUE_COUNT_FOR_WARNING and unknown_count > value_count / 2:
            descriptions[name] = f"{format_value(name)} ({unknown_count / value_count:.0%})"
    if descriptions:
        _logger.warning(
            "%s: in its first rows, most values are new to the model in %s;"
            " check that their format matches the training data",
            path,
            ", ".join(descriptions.values()),
        )
