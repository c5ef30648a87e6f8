"""Conversion of a spilled log to tensors: shuffled training batches, and logits for validation."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from ctrserve.data.fitting.encoder_builder import FittedEncoder
from ctrserve.data.fitting.spill import Split
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import PADDING_ID
from ctrserve.models.network import Network
from ctrserve.models.training.loop import TrainingBatch

_INFERENCE_BATCH_SIZE = 1024
_RARE_DROPOUT_SCALE = 0.1  # a value with count n is dropped with a probability of about 0.1 / n


class DataLoader:
    """Generates shuffled batches in which some ids are replaced by their feature's unknown id.

    Rare values are dropped more often than `id_dropout`, because unseen values resemble them most.
    """

    def __init__(
        self, split: Split, fitted: FittedEncoder, batch_size: int, id_dropout: float, seed: int
    ) -> None:
        self._split, self._encoder, self._batch_size = split, fitted.encoder, batch_size
        self._rng = np.random.default_rng(seed)
        layout, counts = fitted.encoder.layout, fitted.id_counts
        rare_dropout = np.where(counts > 0, _RARE_DROPOUT_SCALE / (_RARE_DROPOUT_SCALE + counts), 0)
        self._dropout_rates = (id_dropout + (1 - id_dropout) * rare_dropout).astype(np.float32)
        self._dropout_rates[PADDING_ID] = 0
        self._unknown_ids = np.empty(layout.id_width, np.int64)
        for feature in (*layout.single_features, *layout.list_features):
            id_offset = layout.table_rows[feature.name].start
            self._unknown_ids[layout.id_slots[feature.name]] = id_offset + feature.unknown_row

    def generate_batches(self) -> Iterator[TrainingBatch]:
        """Yield the batches of one epoch."""
        for parsed_values, labels in self._split.read_chunks(self._rng):
            # Near-equal batch sizes avoid a final batch that is too small for batch normalization.
            row_count = len(parsed_values)
            batch_count = min(-(-row_count // self._batch_size), row_count // 2)
            for index in range(batch_count):
                rows = slice(
                    row_count * index // batch_count, row_count * (index + 1) // batch_count
                )
                ids, numbers = self._encoder.resolve_values(parsed_values[rows])
                dropout_mask = self._rng.random(ids.shape, np.float32) < self._dropout_rates[ids]
                ids = np.where(dropout_mask, self._unknown_ids, ids)
                yield TrainingBatch(*map(torch.from_numpy, (ids, numbers, labels[rows])))


def predict_split(
    network: Network, encoder: Encoder, split: Split
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the labels and the predicted logits of the rows of `split`."""
    device = network.bias.device
    labels, logits = [], []
    with torch.inference_mode():
        for parsed_values, chunk_labels in split.read_chunks():
            labels.append(chunk_labels)
            for offset in range(0, len(parsed_values), _INFERENCE_BATCH_SIZE):
                arrays = encoder.resolve_values(
                    parsed_values[offset : offset + _INFERENCE_BATCH_SIZE]
                )
                logits.append(network(*(torch.from_numpy(array).to(device) for array in arrays)))
        return np.concatenate(labels), torch.cat(logits).cpu().numpy()
