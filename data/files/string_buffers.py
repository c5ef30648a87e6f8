"""Scans of an Arrow string array's data buffer, which skip slower checks of each value."""

import numpy as np
import pyarrow as pa


def get_column_bytes(column: pa.StringArray) -> bytes:
    """Return the concatenated values, which are much faster to search than the array.

    For a slice, the result also has the other values of the original array.
    """
    content: bytes = column.buffers()[2].to_pybytes()
    return content


def is_ascii_above(column: pa.StringArray, character: str) -> bool:
    """Return True if every byte of `column` is ASCII and greater than `character`."""
    signed_bytes = np.frombuffer(column.buffers()[2], np.int8)  # non-ASCII bytes are negative
    return bool(signed_bytes.min(initial=0x7F) > ord(character))
