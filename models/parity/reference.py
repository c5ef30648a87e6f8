"""The `check` argument of an import or an export: raw rows and the user's predictions for them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from ctrserve.common.errors import UserError, format_value
from ctrserve.data.files.json_values import to_json_values
from ctrserve.data.files.loader import open_table, open_table_for_schema, read_batches
from ctrserve.data.files.source import DataSource
from ctrserve.features.base_scorer import Scores
from ctrserve.features.encoder import Encoder
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column

type Check = tuple[Any, Any] | Literal[False] | None
"""Rows and their probabilities, each as DATA or in memory. False skips the comparison."""

MAX_RAW_ROWS = 512
_SCORE_COLUMNS = ("score", "ctr", "pred", "prediction", "y_pred", "probability", "expected")


class Reference(NamedTuple):
    parsed_values: ParsedValues
    expected_scores: Scores
    raw_rows: list[dict[str, Any]]  # the first MAX_RAW_ROWS, as JSON values
    format_row_location: Callable[[int], str]


def load_reference(check: Check, encoder: Encoder) -> Reference | None:
    """Read `check`. Return None if it is False, and raise `UserError` if it is None."""
    if check is False:
        return None
    if check is None:
        raise UserError(
            "only your own predictions show whether the features are described correctly: pass raw"
            " rows and your model's probabilities for them as --check ROWS EXPECTED"
            " (check=(rows, expected)), or skip the comparison with --no-check (check=False)"
        )
    if not isinstance(check, tuple | list) or len(check) != 2:
        raise UserError(f"check must be (rows, expected) or False, got {format_value(check)}")
    rows, expected = check
    parser = encoder.parser
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        rows_name, raw_rows = "the list of rows", convert_raw_rows(rows[:MAX_RAW_ROWS], parser)
        parsed_values = parser.parse_features([_select_columns(row, parser) for row in rows])
        format_location: Callable[[int], str] = "rows[{}]".format
    else:
        table = open_table_for_schema(rows, encoder.schema)
        rows_name, raw_rows, blocks = str(table.path), [], [np.empty((0, parser.width), np.int64)]
        for batch in read_batches(table, parser):
            blocks.append(batch.parsed_values)
            raw_row_count = min(len(batch.parsed_values), MAX_RAW_ROWS - len(raw_rows))
            raw_rows += batch.to_json_rows(range(raw_row_count))
        parsed_values = np.concatenate(blocks)

        def format_location(row_index: int) -> str:
            return f"{table.path}, {table.format_row_location(row_index)}"

    expected_name, scores = _load_predictions(expected)
    if len(parsed_values) != len(scores):
        raise UserError(
            f"{rows_name} has {len(parsed_values)} rows, but {expected_name} has {len(scores)}"
        )
    if not len(scores):
        raise UserError(f"{rows_name} has no rows to check")
    return Reference(parsed_values, scores, raw_rows, format_location)


def convert_raw_rows(rows: Sequence[Mapping[str, Any]], parser: Parser) -> list[dict[str, Any]]:
    """Validate the columns of `rows` that `parser` reads, and return them as JSON values."""
    selected_rows = [_select_columns(row, parser) for row in rows]
    parser.parse_features(selected_rows)
    return [
        dict(zip(row, to_json_values(list(row.values())), strict=True))
        for row in convert_to_builtins(selected_rows)
    ]


def convert_to_builtins(value: Any) -> Any:
    """Convert NumPy, PyTorch and pandas values in `value` to built-in types."""
    return msgspec.to_builtins(
        value, enc_hook=lambda item: None if type(item).__name__ == "NAType" else item.tolist()
    )


def _select_columns(row: Mapping[str, Any], parser: Parser) -> dict[str, Any]:
    return {name: row[name] for name in parser.names.used if name in row}


def _load_predictions(expected: Any) -> tuple[str, Scores]:
    """Return a name for messages, and the probabilities."""
    first_item = expected[0] if isinstance(expected, list | tuple) and expected else expected
    is_table = hasattr(expected, "columns")
    if is_table or isinstance(first_item, str | os.PathLike | DataSource):
        return str(source := DataSource(expected)), _read_predictions(source)
    try:
        scores = np.array(convert_to_builtins(expected), np.float64)
    except AttributeError, TypeError, ValueError:
        raise UserError(
            f"expected must be a file or an array of probabilities, got {format_value(expected)}"
        ) from None
    if scores.shape[1:] not in ((), (1,)):
        raise UserError(f"expected must have one probability per row, got the shape {scores.shape}")
    scores = scores.reshape(-1)
    for index in _find_invalid_scores(scores):
        raise UserError(
            f"expected[{index}] must be a probability, from 0 to 1, got {scores[index]:g};"
            " apply the sigmoid to logits"
        )
    return "expected", scores


def _read_predictions(source: DataSource) -> Scores:
    table = open_table(source, _SCORE_COLUMNS, columns=_SCORE_COLUMNS[:1])
    names = [name for name in table.names if name in _SCORE_COLUMNS]
    if len(names) != 1:
        raise UserError(f'{source} needs one column of predictions; name it "score"')
    try:
        batches = [
            b.parsed_values for b in read_batches(table, Parser([Column(names[0], "numeric")]))
        ]
    except UserError as error:
        raise UserError(f'{error}; it needs a column "score" of predictions') from None
    scores = np.concatenate([np.empty((0, 1), np.int64), *batches]).view(np.float64)[:, 0]
    for index in _find_invalid_scores(scores):
        raise table.make_error(index, names[0], "expected a probability, from 0 to 1")
    return scores


def _find_invalid_scores(scores: Scores) -> list[int]:
    return [int(index) for index in np.flatnonzero(~((scores >= 0) & (scores <= 1)))]
