"""The offset of each feature in a model's input tensors and in its embedding table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.schema import Buckets, Categorical, CategoryList, Numeric, Schema

PADDING_ID = 0
"""The index of the joint embedding table's first row, which stays zero and pads short lists."""


class Tensors(NamedTuple):
    """A batch of encoded rows."""

    ids: NDArray[np.int64]  # [row_count, id_width], indices into the joint embedding table
    numbers: NDArray[np.float32]  # [row_count, number_width]

    def iter_batches(self, batch_size: int) -> Iterator[Tensors]:
        for start in range(0, len(self.ids), batch_size):
            end = start + batch_size
            yield Tensors(self.ids[start:end], self.numbers[start:end])


class Layout:
    """Features grouped by how a model consumes them, each group in schema order.

    All features use one joint embedding table; `table_rows` maps each to its slice of the table.
    `ids` holds `single_features`, then `list_features`; `numbers` holds `embedded_numbers`, then
    `scalars`.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.single_features = [f for f in schema.features if isinstance(f, Categorical | Buckets)]
        self.list_features = [f for f in schema.features if isinstance(f, CategoryList)]
        numeric_features = [f for f in schema.features if isinstance(f, Numeric)]
        self.embedded_numbers = [f for f in numeric_features if f.encoding == "embedding"]
        self.scalars = [f for f in numeric_features if f.encoding == "scalar"]

        sizes = {f.name: f.size for f in self.single_features}
        sizes |= {f.name: f.size for f in self.list_features}
        self.table_rows = make_consecutive_slices(sizes, start=PADDING_ID + 1)
        self.table_size = PADDING_ID + 1 + sum(sizes.values())

        widths = {f.name: 1 for f in self.single_features}
        widths |= {f.name: f.max_length for f in self.list_features}
        self.id_slots = make_consecutive_slices(widths)
        self.id_width = sum(widths.values())

        self.number_slots = {f.name: i for i, f in enumerate(self.embedded_numbers + self.scalars)}
        self.number_width = len(numeric_features)


def make_consecutive_slices(widths: dict[str, int], start: int = 0) -> dict[str, slice]:
    """Return contiguous slices of the given `widths`, beginning at `start`."""
    slices = {}
    for name, width in widths.items():
        slices[name] = slice(start, start + width)
        start += width
    return slices
