"""Arrow, pandas and Polars tables."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ctrserve.data.files.table import CHUNK_ROW_COUNT, Chunk, Table


class MemoryTable(Table):
    def __init__(self, display_name: str, data: Any, requested_names: Sequence[str]) -> None:
        if hasattr(data, "iloc"):
            if index_names := [name for name in data.index.names if name not in (None, *data)]:
                data = data.reset_index(index_names)
            header = list(map(str, data.columns))
            self._columns = [_convert_series(series) for _, series in data.items()]
        else:
            table = pa.table(data)
            header, self._columns = table.column_names, table.columns
        super().__init__(display_name, header, requested_names)

    def read_chunks(
        self,
        names: Sequence[str],
        number_names: Collection[str] = (),
    ) -> Iterator[Chunk]:
        columns = {name: self._columns[self.get_column_index(name)] for name in names}
        for start in range(0, len(self._columns[0]), CHUNK_ROW_COUNT):
            yield {
                name: _combine_chunks(column[start : start + CHUNK_ROW_COUNT])
                for name, column in columns.items()
            }

    def format_row_location(self, row_index: int) -> str:
        return f"row {row_index + 1}"


def _convert_series(series: Any) -> Any:
    """Convert a pandas column to an Arrow array, or to a list if it has mixed Python types."""
    try:
        array = pa.array(series, from_pandas=True)
        # Among Python objects, one float would make Arrow round large integer ids.
        if series.dtype != object or not pa.types.is_floating(array.type):
            return array
    except pa.ArrowException, OverflowError:
        pass
    values = series.astype(object).where(series.notna(), None)
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _combine_chunks(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, list):
        return column
    return column.cast(_replace_string_views(column.type))


def _replace_string_views(dtype: pa.DataType) -> pa.DataType:
    """Polars exports strings as views, which few of Arrow's compute functions support."""
    if pa.types.is_string_view(dtype):
        return pa.large_string()
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _replace_string_views(dtype.value_type))
    if pa.types.is_large_list(dtype):
        return pa.large_list(_replace_string_views(dtype.value_type))
    return dtype
