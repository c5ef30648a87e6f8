"""Input rows for compression: a bounded random sample of a file, and data augmentation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.data.files.loader import make_no_rows_error, open_table_for_schema, read_batches
from ctrserve.data.files.source import Data
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import PADDING_ID, Layout, Tensors
from ctrserve.features.schema import NO_ROW

MAX_ROWS = 400_000
_MAX_VALUES = 2**24
_SWAPPED_FRACTION, _UNKNOWN_FRACTION = 0.15, 0.05


class LabeledRows(NamedTuple):
    tensors: Tensors
    labels: NDArray[np.bool_]  # all False if no label column was read

    def select_rows(self, indices: NDArray[np.int64] | slice) -> LabeledRows:
        ids, numbers = self.tensors
        return LabeledRows(Tensors(ids[indices], numbers[indices]), self.labels[indices])


def get_max_rows(layout: Layout) -> int:
    return min(MAX_ROWS, _MAX_VALUES // (layout.id_width + layout.number_width))


def sample_file(
    data: Data, encoder: Encoder, label: str | None, rng: np.random.Generator
) -> LabeledRows:
    """Sample at most `get_max_rows` rows uniformly, in random order, in one pass over `data`."""
    table, max_rows = (
        open_table_for_schema(data, encoder.schema, label),
        get_max_rows(encoder.layout),
    )
    reservoir: list[tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.bool_]]] = []

    def trim_reservoir() -> None:
        columns = [np.concatenate(chunks) for chunks in zip(*reservoir, strict=True)]
        kept_indices = columns[0].argsort()[:max_rows]
        reservoir[:] = [
            (columns[0][kept_indices], columns[1][kept_indices], columns[2][kept_indices])
        ]

    for batch in read_batches(table, encoder.parser, label):
        labels = batch.labels if label else np.zeros(len(batch.parsed_values), np.bool_)
        reservoir.append((rng.random(len(labels)), batch.parsed_values, labels))
        if sum(len(random_keys) for random_keys, _, _ in reservoir) > 1.5 * max_rows:
            trim_reservoir()
    if not reservoir:
        raise make_no_rows_error(table)
    trim_reservoir()
    _, parsed_values, labels = reservoir[0]
    return LabeledRows(encoder.resolve_values(parsed_values), labels)


def augment_rows(
    source: Tensors, layout: Layout, row_count: int, rng: np.random.Generator
) -> Tensors:
    """Return `row_count` shuffled rows, of which at least a quarter are randomly perturbed.

    A perturbation replaces a value with another row's value or with the unknown category. The teacher
    can score any row, so the student also learns its scores outside the log's distribution.
    """
    indices = np.arange(row_count) % len(source.ids)
    ids, numbers = source.ids[indices], source.numbers[indices]
    unperturbed_count = min(len(source.ids), row_count * 3 // 4)

    def sample_indices(fraction: float) -> NDArray[np.int64]:
        return unperturbed_count + np.flatnonzero(
            rng.random(row_count - unperturbed_count) < fraction
        )

    for slot in layout.number_slots.values():
        rows = sample_indices(_SWAPPED_FRACTION)
        numbers[rows, slot] = rng.choice(source.numbers[:, slot], len(rows))
    for feature in (*layout.single_features, *layout.list_features):
        slots, rows = layout.id_slots[feature.name], sample_indices(_SWAPPED_FRACTION)
        ids[rows, slots] = source.ids[rng.integers(len(source.ids), size=len(rows)), slots]
        unknown_id = layout.table_rows[feature.name].start + feature.unknown_row
        ids[sample_indices(_UNKNOWN_FRACTION), slots.start] = (
            PADDING_ID if feature.unknown_row == NO_ROW else unknown_id
        )
    order = rng.permutation(row_count)
    return Tensors(ids[order], numbers[order])
