"""Detection of the row of totals that a spreadsheet or a report appends to a table."""

import math
import re
from collections.abc import Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.data.files.csv_numbers import parse_numbers

_TOTALS_LABEL_PATTERN = re.compile(
    r"((grand|sub)\W?)?(totals?|sum|summe|gesamt\w*|totale|totaal|somme|suma|итого|合计|总计|合計)"
    r"\b.{0,20}",
    re.IGNORECASE,
)
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.,'\s]*")
_MIN_ROWS_ABOVE = 3  # with fewer, a value can equal their sum by chance


def classify_last_row(
    batches: Sequence[pa.RecordBatch], is_whole_file: bool
) -> Literal["data", "totals", "unverified"]:
    """Classify the last row of `batches`, which are the last batches of a file.

    A row of totals has numbers, empty cells and at most one label. It is "unverified" if the label
    is a word such as "Total" that the column does not otherwise have, but no number is a sum.
    """
    cells = [(column[-1].as_py() or "").strip() for column in batches[-1].columns]
    number_indices = [index for index, cell in enumerate(cells) if _NUMBER_PATTERN.fullmatch(cell)]
    labels = {i: cell for i, cell in enumerate(cells) if cell and i not in number_indices}
    has_totals_label = any(map(_TOTALS_LABEL_PATTERN.fullmatch, labels.values()))
    if len(labels) > 1 or not (labels or "" in cells):
        return "data"
    rows = pa.concat_batches(batches)
    if len(rows) <= _MIN_ROWS_ABOVE or any(
        pc.equal(rows.column(index), label).true_count > 1 for index, label in labels.items()
    ):
        return "data"
    are_sums = (_ends_with_sum(rows.column(index), is_whole_file) for index in number_indices)
    if not has_totals_label:
        return "totals" if len(number_indices) > 1 and all(are_sums) else "data"
    return "totals" if any(are_sums) else "unverified" if "" in cells else "data"


def _ends_with_sum(column: pa.Array, is_whole_file: bool) -> bool:
    for mark in (".", ","):
        numbers = parse_numbers(column, mark)
        total, terms = numbers[-1].as_py(), numbers[:-1]
        if total is None or pc.not_equal(terms, 0).true_count < _MIN_ROWS_ABOVE:
            continue
        partial_sum = pc.sum(terms).as_py()
        # A spreadsheet rounds the values that it displays.
        if math.isclose(total, partial_sum, rel_tol=1e-3) or (
            not is_whole_file and total > partial_sum > 0
        ):
            return True
    return False
