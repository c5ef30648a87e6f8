"""Row samples for type inference: a log's first rows, or later ones if those are uninformative."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ctrserve.data.files.json_values import format_scalar, to_distinct_json_values, to_json_values
from ctrserve.data.files.loader import make_no_rows_error
from ctrserve.data.files.table import Table
from ctrserve.features.kernels.unicode import normalize_string

INTEGER_PATTERN = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0+)?")
FLOAT_PATTERN = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d[eE][-+]\d+)")
MISSING_TEXTS = ("", "nan", "NaN")
_MAX_SAMPLE_ROWS = 50_000
_MAX_SAMPLE_VALUES = 5_000_000  # each is a Python object


class ColumnSample(NamedTuple):
    """Consecutive values of one column, and the raw labels of the same rows."""

    row_offset: int
    values: list[Any]
    labels: list[Any]


def sample_columns(
    table: Table, names: Sequence[str], label: str, number_names: Collection[str] = ()
) -> dict[str, ColumnSample]:
    """Return a sample of each column in `names`. See `Table.read_chunks` for `number_names`."""
    row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // max(1, len(names)))
    head = _read_head(table, [*names, label], number_names, row_count)
    samples = {name: ColumnSample(0, head[name], head[label]) for name in names}
    if len(head[label]) == row_count:
        del head[label]
        samples |= _resample_constant_columns(table, head, label, number_names, row_count)
    return samples


def format_trimmed_scalar(value: Any) -> str:
    """Format `value` normalized and without surrounding spaces, as the training parser reads it."""
    text = format_scalar(value)
    return (text if text.isascii() else normalize_string(text)).strip(" ")


def _read_head(
    table: Table, names: Sequence[str], number_names: Collection[str], row_count: int
) -> dict[str, list[Any]]:
    head: dict[str, list[Any]] = {name: [] for name in names}
    for chunk in table.read_chunks(names, number_names):
        for name, values in head.items():
            values += to_json_values(chunk[name][: row_count - len(values)])
        if len(head[names[0]]) == row_count:
            break
    if not head[names[0]]:
        raise make_no_rows_error(table)
    return head


def _resample_constant_columns(
    table: Table,
    head: Mapping[str, list[Any]],
    label: str,
    number_names: Collection[str],
    row_count: int,
) -> dict[str, ColumnSample]:
    """Sample each column whose `head` is empty or one integer from the chunk in which it changes."""
    head_values = {name: _find_two_distinct_values(values) for name, values in head.items()}
    pending_columns = {
        name: values
        for name, values in head_values.items()
        if len(values) < 2 and all(map(INTEGER_PATTERN.fullmatch, values))
    }
    samples: dict[str, ColumnSample] = {}
    end_offset = 0
    for chunk in (
        table.read_chunks([*pending_columns, label], number_names) if pending_columns else ()
    ):
        start_offset, end_offset = end_offset, end_offset + len(chunk[label])
        if end_offset <= row_count:
            continue
        for name, values in list(pending_columns.items()):
            if _find_two_distinct_values(to_distinct_json_values(chunk[name])) - values:
                samples[name] = ColumnSample(start_offset, [], [])
                del pending_columns[name]
        incomplete_samples = {
            name: sample for name, sample in samples.items() if len(sample.values) < row_count
        }
        for name, sample in incomplete_samples.items():
            sample.values.extend(to_json_values(chunk[name]))
            sample.labels.extend(to_json_values(chunk[label]))
        if not pending_columns and not incomplete_samples:
            break
    return samples


def _find_two_distinct_values(values: list[Any]) -> set[str]:
    """Return the first two distinct non-missing values as strings, or fewer if there are fewer."""
    distinct_texts: set[str] = set()
    for value in values:
        if value != [] and (text := format_trimmed_scalar(value)) not in MISSING_TEXTS:
            distinct_texts.add(text)
            if len(distinct_texts) == 2:
                break
    return distinct_texts
