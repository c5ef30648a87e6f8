"""The last step of every reader: completing the rows from the context and from defaults."""

from typing import Any

from ctrserve.features.kernels.intrinsics import get_address, jit_nogil_kernel, load_i64, store_i64
from ctrserve.features.parsed_values import ABSENT, DUPLICATE, REQUIRED
from ctrserve.features.readers.list_ops import store_absent_value


@jit_nogil_kernel
def fill_absent_values(plan: Any, parsed_values: Any, context: Any) -> tuple[int, int, int]:
    """Replace every ABSENT. `context` has one row. Return (error code or 0, row, column)."""
    context_address = get_address(context)
    for row_index in range(len(parsed_values)):
        row_address = get_address(parsed_values) + row_index * parsed_values.strides[0]
        for column_index in range(len(plan)):
            column = plan[column_index]
            in_context = load_i64(context_address + column.offset) != ABSENT
            if load_i64(row_address + column.offset) != ABSENT:
                if in_context:
                    return DUPLICATE, row_index, column_index
            elif in_context:
                for offset in range(column.offset, column.offset + 8 * column.width, 8):
                    store_i64(row_address + offset, load_i64(context_address + offset))
            elif store_absent_value(column, row_address + column.offset):
                return REQUIRED, row_index, column_index
    return 0, 0, 0
