"""Ridge regression, used to fit a pruned layer to the outputs of the unpruned layer."""

import torch
from torch import Tensor

_RIDGE_PENALTY = 1e-4  # relative to the column's variance plus the median variance
_MIN_VARIANCE = 1e-20  # a column with a lower variance is treated as constant


def _center_columns(columns: Tensor) -> Tensor:
    return columns.double() - columns.double().mean(0)


def compute_ridge_covariance(inputs: Tensor) -> Tensor:
    """Return the columns' covariance, regularized against duplicate and constant columns."""
    centered = _center_columns(inputs)
    matrix = centered.T @ centered / len(inputs)
    # A column that is almost constant here must not get a large weight: it may vary in production.
    variances = matrix.diagonal()
    median_variance = variances[variances > _MIN_VARIANCE].median().nan_to_num(1)
    return matrix + torch.diag(_RIDGE_PENALTY * (variances + median_variance))


def fit_ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight, [targets, inputs], and the bias that predict `targets` from `inputs`."""
    cross_covariance = _center_columns(inputs).T @ _center_columns(targets) / len(inputs)
    weight = torch.linalg.solve(compute_ridge_covariance(inputs), cross_covariance).T.float()
    return weight, targets.mean(0) - weight @ inputs.mean(0)
