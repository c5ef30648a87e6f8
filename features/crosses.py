"""Hashed crosses: the hash of several columns' texts, joined by a separator.

The columns of one row may arrive separately, as in a row and its context. So each retains its text
after its parsed value, as a length byte and the UTF-8 bytes, until the values are resolved.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import (
    call_callback,
    get_address,
    jit_inline,
    jit_kernel,
    load_u8,
    make_stack_allocator,
    store_u8,
)
from ctrserve.features.layout import PADDING_ID, Layout
from ctrserve.features.parse_plan import make_parse_plan
from ctrserve.features.parsed_values import MISSING, ParsedValues
from ctrserve.features.schema import (
    MAX_CROSSED_BYTES,
    MAX_CROSSED_COLUMNS,
    NO_ROW,
    Categorical,
    Column,
)

_allocate_text_buffer = make_stack_allocator(2 * MAX_CROSSED_COLUMNS * MAX_CROSSED_BYTES)


class CrossEncoder:
    """Computes the ids of `feature`, which has a `cross`. `slots` are those of the parser."""

    def __init__(self, feature: Categorical, slots: Mapping[str, slice], layout: Layout) -> None:
        if feature.cross is None or feature.hash is None:
            raise ValueError(f"feature {feature.name} must have a cross and a hash")
        column = Column(feature.name, "categorical", hash=feature.hash, lowercase=feature.lowercase)
        first_id = layout.table_rows[feature.name].start
        self._id_offset = layout.id_slots[feature.name].start
        self._arguments: tuple[Any, ...] = (
            make_parse_plan([column]),
            np.array([slots[name].start for name in feature.columns]),
            _pack_text(feature.cross.separator),
            _pack_text(feature.cross.fill or ""),
            feature.cross.fill is not None,
            first_id + feature.hash.first_row,
            *(
                PADDING_ID if row == NO_ROW else first_id + row
                for row in (feature.missing_row, feature.unknown_row)
            ),
        )

    def fill_ids(self, parsed_values: ParsedValues, ids: NDArray[np.int64]) -> None:
        _hash_crosses(np.ascontiguousarray(parsed_values), ids, self._id_offset, *self._arguments)


def _pack_text(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


@jit_inline
def _append_text(cursor: int, packed_text: int) -> int:
    length = min(load_u8(packed_text), MAX_CROSSED_BYTES)
    for index in range(length):
        store_u8(cursor + index, load_u8(packed_text + 1 + index))
    return cursor + length


@jit_kernel
def _hash_crosses(
    parsed_values: Any,
    ids: Any,
    id_offset: int,
    plan: Any,
    offsets: Any,
    separator: bytes,
    fill: bytes,
    has_fill: bool,
    first_id: int,
    missing_id: int,
    unknown_id: int,
) -> None:
    buffer, column = _allocate_text_buffer(), plan[0]
    for row_index in range(len(parsed_values)):
        row_address = get_address(parsed_values) + row_index * parsed_values.strides[0]
        cursor, is_complete = buffer, True
        for index in range(len(offsets)):
            if index:
                cursor = _append_text(cursor, get_address(separator))
            is_missing = parsed_values[row_index, offsets[index]] == MISSING
            is_complete &= has_fill or not is_missing
            text = get_address(fill) if is_missing else row_address + 8 * (offsets[index] + 1)
            cursor = _append_text(cursor, text)
        bucket = call_callback(column.special_text_callback, column, buffer, cursor - buffer)
        row_id = first_id + bucket if 0 <= bucket < column.bucket_count else unknown_id
        ids[row_index, id_offset] = row_id if is_complete else missing_id
