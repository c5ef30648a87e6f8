"""Rejection of long ids that a spreadsheet has rounded, which merges distinct categories."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.data.files.string_buffers import get_column_bytes

# Spreadsheets switch to this notation at 12 digits. Programs write a lowercase "e", or no "+".
_ROUNDED_ID_PATTERN = r"^ *\d([.,]\d{1,10})?E\+(1[1-9]|[2-9]\d) *$"


def reject_rounded_ids(name: str, column: Any, alternative_fix: str = "") -> None:
    """Raise on a string such as "6.40218E+11"."""
    if isinstance(column, list) or column.type != pa.string():
        return
    if b"+" not in get_column_bytes(column):
        return
    row_index = pc.index(pc.match_substring_regex(column, _ROUNDED_ID_PATTERN), True).as_py()
    if row_index >= 0:
        reason = (
            f"{format_value(column[row_index].as_py())} is an id that a spreadsheet has rounded,"
            f" which merges different ids; export the column again as text{alternative_fix}"
        )
        raise FeatureError(name, reason, column=name, row=row_index)
