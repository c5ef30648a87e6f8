"""Load a batch's embedding rows into the CPU cache before the graph gathers them.

ONNX Runtime's Gather copies one row at a time and waits for each cache miss. A loop that reads one
byte of each row overlaps the misses. It reads its own mapping of the file that ONNX Runtime maps.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import jit_kernel

TABLE_EXTENTS_KEY = "table_extents"
"""The graph metadata key for a JSON list of the `TableExtent` of each table to prefetch."""

_CACHE_LINE_BYTES = 64


class TableExtent(NamedTuple):
    """The location of a table in the weights file. The graph input `ids` indexes its rows."""

    byte_offset: int
    row_count: int
    row_bytes: int


def map_table(weights_path: Path, extent: TableExtent) -> NDArray[np.uint8]:
    shape = extent.row_count, extent.row_bytes
    return np.asarray(np.memmap(weights_path, np.uint8, "r", extent.byte_offset, shape))


@jit_kernel
def prefetch_rows(table: Any, ids: Any) -> int:
    """Return the sum of the bytes read, so that the compiler keeps the loads."""
    byte_sum = 0
    row_count, row_bytes = table.shape
    for offset in range(0, row_bytes, _CACHE_LINE_BYTES):
        for row in ids.flat:
            if 0 <= row < row_count:
                byte_sum += table[row, offset]
    return byte_sum
