"""The default `null_values` of a model, which training decides from the first rows of its log."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import format_value
from ctrserve.common.file_options import format_option_hint
from ctrserve.data.files.table import Table

ESCAPED_NULL = "\\N"  # as Hive, MySQL and PostgreSQL write it; never a real value
_NULL_WORDS = ("null", "NULL")
_SAMPLE_ROW_COUNT = 50_000


def infer_null_values(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    """Return the markers that are not values of the columns `names`.

    Raise `UserError` on a word such as "null" in delimited text, where it could be either.
    """
    markers, row_offset = [ESCAPED_NULL, *_NULL_WORDS], 0
    for chunk in table.read_chunks(names):
        for name, column in chunk.items():
            for marker, row_index in _find_markers(column, markers).items():
                if table.has_text_cells and marker in _NULL_WORDS:
                    reason = (
                        f"{format_value(marker)} could be a missing value or a category;"
                        f" {format_option_hint('null_values')}, with {format_value(marker)} if it"
                        ' is missing, or with "" if it is a category'
                    )
                    raise table.make_error(row_offset + row_index, name, reason)
                markers.remove(marker)
        row_offset += len(chunk[names[0]])
        if row_offset >= _SAMPLE_ROW_COUNT:
            break
    return tuple(markers)


def _find_markers(column: pa.Array | list[object], markers: Sequence[str]) -> dict[str, int]:
    """Return the first row index of each of `markers` that `column` contains."""
    if isinstance(column, list):
        return {marker: column.index(marker) for marker in markers if marker in column}
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type not in (pa.string(), pa.large_string()):
        return {}
    row_indices = {marker: pc.index(column, marker).as_py() for marker in markers}
    return {marker: row_index for marker, row_index in row_indices.items() if row_index >= 0}
