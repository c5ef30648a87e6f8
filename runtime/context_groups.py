"""Group consecutive rows with equal context features, so that a graph computes each context once.

Groups are derived from the encoded values, not from the request format, so they are also correct for
context features repeated in each row, for merged requests and for files.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import jit_kernel
from ctrserve.features.layout import Layout, Tensors


class ContextGroups:
    def __init__(self, layout: Layout) -> None:
        names = {feature.name for feature in layout.schema.features if feature.context}
        id_slots = [range(s.start, s.stop) for name, s in layout.id_slots.items() if name in names]
        self._id_slots = np.array([slot for slots in id_slots for slot in slots], np.int64)
        number_slots = [slot for name, slot in layout.number_slots.items() if name in names]
        self._number_slots = np.array(number_slots, np.int64)

    def find_groups(self, tensors: Tensors) -> dict[str, NDArray[np.int64]]:
        """Return `first_rows`, each group's first row index, and `group`, each row's group index."""
        first_rows, group = np.empty((2, len(tensors.ids)), np.int64)
        group_count = _fill_groups(*tensors, self._id_slots, self._number_slots, first_rows, group)
        return {"first_rows": first_rows[:group_count], "group": group}


@jit_kernel
def _fill_groups(
    ids: Any, numbers: Any, id_slots: Any, number_slots: Any, first_rows: Any, group: Any
) -> int:
    group_count = 0
    for row in range(len(ids)):
        previous_row = max(row - 1, 0)
        starts_group = row == 0
        for i in range(len(id_slots)):
            starts_group |= ids[row, id_slots[i]] != ids[previous_row, id_slots[i]]
        for i in range(len(number_slots)):
            starts_group |= numbers[row, number_slots[i]] != numbers[previous_row, number_slots[i]]
        if starts_group:
            first_rows[group_count] = row
            group_count += 1
        group[row] = group_count - 1
    return group_count
