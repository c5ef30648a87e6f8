"""The vocabularies of all of a model's features, as one hash table that workers memory-map.

An entry is a pair of int64: a category's key, salted with its feature's index, and its row in the
embedding table. Collisions are resolved by linear probing. Category strings are not stored.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.kernels.intrinsics import get_address, jit_inline, jit_kernel, prefetch
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import NO_ROW, Categorical, CategoryList, Column, Schema

FILE_NAME = "vocabulary.npy"
NOT_FOUND = -2

_EMPTY = -1
_SALT_MULTIPLIER = 0x1E3779B97F4A7C15
_KEY_MASK = 2**63 - 1


class Vocabulary:
    def __init__(self, entries: NDArray[np.int64]) -> None:
        self.entries = entries.view(np.ndarray)
        # Read-only like a memory-mapped array, so that Numba compiles one specialization.
        self.entries.flags.writeable = False

    @classmethod
    def build(
        cls, schema: Schema, keys_and_rows: Mapping[str, tuple[ArrayLike, ArrayLike]]
    ) -> Self:
        """Build the table from each unhashed feature's category keys and their embedding rows.

        Earlier keys need fewer probes, so order each feature's keys by descending frequency.
        """
        names, blocks = {}, [np.empty((3, 0), np.int64)]
        for feature_index, feature in enumerate(schema.features):
            if not isinstance(feature, Categorical | CategoryList) or feature.hashed:
                continue
            keys, rows = (np.array(values, np.int64) for values in keys_and_rows[feature.name])
            name = names[feature_index] = format_value(feature.name)
            if keys.shape != rows.shape or np.any((rows < NO_ROW) | (rows >= feature.size)):
                raise UserError(
                    f"feature {name}: each category needs a row index less than size {feature.size}"
                )
            if np.any(keys < 0):
                raise UserError(f"feature {name}: a missing value cannot be a category")
            blocks.append(np.stack([np.full(len(keys), feature_index), keys, rows]))
        # Insert round-robin, so that the first keys of every feature get their initial slots.
        order = np.concatenate([np.arange(block.shape[1]) for block in blocks]).argsort(
            kind="stable"
        )
        feature_indices, keys, rows = np.hstack(blocks).take(order, axis=1)
        entries = np.full((2 * len(keys) + 1, 2), _EMPTY, np.int64)
        if (inserted_count := _insert_keys(entries, feature_indices, keys, rows)) < len(keys):
            name = names[feature_indices[inserted_count]]
            raise UserError(f"feature {name}: two entries of its vocabulary are the same category")
        return cls(entries)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(np.load(directory / FILE_NAME, mmap_mode="r", allow_pickle=False))

    def save(self, directory: Path) -> None:
        np.save(directory / FILE_NAME, self.entries, allow_pickle=False)

    def has_valid_occupancy(self) -> bool:
        """Return whether the count of empty slots is that of `build`, and no entry is zeroed."""
        salted_keys = self.entries[:, 0]
        empty_count = np.count_nonzero(salted_keys == _EMPTY)
        return bool(empty_count == len(salted_keys) // 2 + 1 and salted_keys.all())

    def list_resolvable_keys(self, feature_index: int, size: int) -> NDArray[np.int64]:
        """Return keys that the feature resolves to rows less than `size`.

        An entry does not record its feature, so most of these are the key of no real category.
        """
        salted_keys, rows = self.entries.T
        salt = feature_index * _SALT_MULTIPLIER & _KEY_MASK
        keys: NDArray[np.int64] = salted_keys[(salted_keys != _EMPTY) & (rows < size)] ^ salt
        return keys


def compute_category_keys(values: Sequence[Any], name: str = "value") -> NDArray[np.int64]:
    """Return the category key of each raw value, or `parsed_values.MISSING`."""
    return Parser([Column(name, "categorical")]).parse_features({name: values})[:, 0]


@jit_inline
def _compute_initial_slot(entries: Any, feature_index: int, key: int) -> tuple[int, int]:
    """Return the slot where probing starts, and the salted key."""
    # Unsigned, because signed overflow is undefined.
    salt: Any = np.uint64(feature_index) * np.uint64(_SALT_MULTIPLIER)
    salted_key = (key ^ int(np.int64(salt))) & _KEY_MASK
    return ((salted_key >> 32) * len(entries)) >> 31, salted_key


@jit_inline
def prefetch_row(entries: Any, feature_index: int, key: int) -> None:
    slot = _compute_initial_slot(entries, feature_index, key)[0]
    prefetch(get_address(entries) + entries.strides[0] * slot)


@jit_inline
def _find_slot(entries: Any, feature_index: int, key: int) -> tuple[int, int]:
    """Return the slot that holds `key`, or else the first empty slot probed, and the salted key."""
    slot, salted_key = _compute_initial_slot(entries, feature_index, key)
    while entries[slot, 0] != salted_key and entries[slot, 0] != _EMPTY:
        slot = slot + 1 if slot + 1 < len(entries) else 0
    return slot, salted_key


@jit_inline
def find_row(entries: Any, feature_index: int, key: int) -> int:
    slot, salted_key = _find_slot(entries, feature_index, key)
    row: int = entries[slot, 1] if entries[slot, 0] == salted_key else NOT_FOUND
    return row


@jit_kernel
def _insert_keys(entries: Any, feature_indices: Any, keys: Any, rows: Any) -> int:
    """Insert `keys` up to the first duplicate, and return the count inserted."""
    for i in range(len(keys)):
        slot, salted_key = _find_slot(entries, feature_indices[i], keys[i])
        if entries[slot, 0] == salted_key:
            return i
        entries[slot, 0], entries[slot, 1] = salted_key, rows[i]
    return len(keys)
