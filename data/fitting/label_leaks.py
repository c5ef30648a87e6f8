"""Detection of columns that determine the label by themselves, such as a rating or a dwell time."""

import numpy as np
from numpy.typing import NDArray

from ctrserve.data.fitting.spill import SpilledLog, Split
from ctrserve.data.metrics import compute_auc
from ctrserve.features.parsed_values import MISSING, PADDING, ParsedValues

_MIN_LEAK_AUC = 0.98
_MIN_CLASS_ROWS = 25  # with fewer, a strong feature can reach that AUC by chance
_MAX_CLASS_ROWS = 2500
_QUANTILES = np.linspace(0, 1, 17)


def find_label_leaks(log: SpilledLog) -> dict[str, float]:
    """Return the cross-validated AUC of each column that alone predicts nearly every label."""
    if min(log.click_count, log.row_count - log.click_count) < _MIN_CLASS_ROWS:
        return {}
    parsed_values, labels = _sample_each_class(log)
    aucs = {}
    for column in log.parser.columns:
        keys = parsed_values[:, log.parser.slots[column.name]]
        if column.value_type == "numeric" or column.is_vector:
            key_sets = (_bucketize_numbers(bits, labels)[:, None] for bits in keys.T)
        else:  # the noise of a list's other items could hide a leak in its first
            key_sets = (keys[:, :width] for width in {1, column.max_length})
        aucs[column.name] = max(_compute_cross_validated_auc(k, labels) for k in key_sets)
    return {name: auc for name, auc in aucs.items() if auc >= _MIN_LEAK_AUC}


def _sample_each_class(log: SpilledLog) -> tuple[ParsedValues, NDArray[np.bool_]]:
    """Return random rows, negatives first. AUC does not depend on the ratio of the classes."""
    samples = [np.empty((0, log.parser.width), np.int64)] * 2
    for parsed_values, labels in Split(log).read_chunks(np.random.default_rng(0)):
        for label, sample in enumerate(samples):
            indices = np.flatnonzero(labels == label)[: _MAX_CLASS_ROWS - len(sample)]
            samples[label] = np.concatenate([sample, parsed_values[indices]])
        if min(map(len, samples)) == _MAX_CLASS_ROWS:
            break
    return np.concatenate(samples), np.repeat([False, True], list(map(len, samples)))


def _bucketize_numbers(bits: NDArray[np.int64], labels: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Bucketize at the quantiles of each class, which include a threshold that separates them."""
    is_present, numbers = (bits != MISSING) & (bits != PADDING), bits.view(np.float64)
    classes = [numbers[is_present & (labels == label)] for label in (False, True)]
    quantiles = [
        np.quantile(values, _QUANTILES, method="nearest") for values in classes if len(values)
    ]
    boundaries = np.unique(np.concatenate([[], *quantiles]))
    return np.where(is_present, boundaries.searchsorted(numbers, "right"), MISSING)


def _compute_cross_validated_auc(keys: NDArray[np.int64], labels: NDArray[np.bool_]) -> float:
    """Score each key by its smoothed click rate in the other one of two folds, and sum by row."""
    is_item = keys != PADDING
    is_item[:, 0] = True  # an empty list is a key of its own
    row_indices, _ = is_item.nonzero()
    _, key_indices = np.unique(keys[is_item], return_inverse=True)
    folds = row_indices % 2
    cells, other_cells = 2 * key_indices + folds, 2 * key_indices + 1 - folds
    cell_count = 2 * (key_indices.max() + 1)
    residuals = labels[row_indices] - labels.mean()
    residual_sums = np.bincount(cells, residuals, cell_count)[other_cells]
    row_counts = np.bincount(cells, minlength=cell_count)[other_cells]
    return compute_auc(labels, np.bincount(row_indices, residual_sums / (row_counts + 1)))
