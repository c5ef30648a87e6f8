"""Parquet files."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctrserve.common.errors import UserError, truncate_text
from ctrserve.data.files.table import CHUNK_ROW_COUNT, Chunk, Table

_BUFFER_BYTES = 2**20  # without a buffer, Arrow reads an entire row group at once


class ParquetTable(Table):
    def __init__(self, path: Path, requested_names: Sequence[str]) -> None:
        with _open_parquet_file(path) as file:
            self._header = file.schema_arrow.names
        self._file_path = path
        super().__init__(path, self._header, requested_names)

    def read_chunks(
        self, names: Sequence[str], number_names: Collection[str] = ()
    ) -> Iterator[Chunk]:
        stored_names = {name: self._header[self.get_column_index(name)] for name in names}
        with _open_parquet_file(self._file_path) as file:
            columns = list(stored_names.values())
            for batch in file.iter_batches(CHUNK_ROW_COUNT, columns=columns, use_threads=False):
                yield {
                    name: batch.column(stored_name) for name, stored_name in stored_names.items()
                }

    def format_row_location(self, row_index: int) -> str:
        return f"row {row_index + 1}"


@contextmanager
def _open_parquet_file(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as file:
        try:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            reason = truncate_text(str(error).partition("\n")[0], 120)
            raise UserError(f"{path} is not a valid Parquet file: {reason}") from None
