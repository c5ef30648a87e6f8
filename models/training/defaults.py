"""Default values of the training config that depend on the log's row and feature counts."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from ctrserve.data.fitting.feature_config import VectorConfig
from ctrserve.models.architecture import Architecture
from ctrserve.models.training.config import Hyperparameters, TrainingConfig

_SMALL_LOG_ROWS = 100_000
_LARGE_LOG_ROWS = 1_000_000
_MAX_REFIT_ROWS = 2_000_000  # exclusive
_MAX_FULL_RANK_WIDTH = 1024  # of x0; a full-rank cross layer has its square in weights
_MIN_EMBEDDING_DIM = 2
_MIN_PENALTY_ROWS = 2000  # a smaller log gets the L2 penalties of this row count


def apply_defaults(
    config: TrainingConfig, explicit_model_keys: Collection[str], row_count: int
) -> TrainingConfig:
    """Fill the unset values of `config`. `explicit_model_keys` are the keys set in `[model]`."""
    feature_count = len(config.features or ())
    model = _apply_model_defaults(config, explicit_model_keys, row_count)
    training = _apply_training_defaults(config.training, model, feature_count, row_count)
    return replace(config, model=model, training=training)


def _apply_model_defaults(
    config: TrainingConfig, explicit_keys: Collection[str], row_count: int
) -> Architecture:
    defaults: dict[str, Any] = {}
    # A small log supports little beyond main effects, so it gets a linear term. An explicit model
    # type keeps its published architecture.
    if row_count < _SMALL_LOG_ROWS and "kind" not in explicit_keys:
        defaults["linear"] = True
    if row_count >= _LARGE_LOG_ROWS:
        defaults |= {"embedding_dim": 16, "hidden": (256, 128), "stacked_hidden": (256, 128)}
    model = replace(
        config.model, **{key: value for key, value in defaults.items() if key not in explicit_keys}
    )
    features = (config.features or {}).values()
    vector_sizes = [feature.size for feature in features if isinstance(feature, VectorConfig)]
    field_count = len(features) - len(vector_sizes)
    if field_count * model.embedding_dim + sum(vector_sizes) <= _MAX_FULL_RANK_WIDTH:
        return model
    if "kind" not in explicit_keys:
        return replace(model, kind="dcn-lowrank")
    if (model.kind == "dcn-v2" or model.has_cin) and "embedding_dim" not in explicit_keys:
        embedding_dim = max(_MIN_EMBEDDING_DIM, _MAX_FULL_RANK_WIDTH // len(features))
        return replace(model, embedding_dim=min(embedding_dim, model.embedding_dim))
    return model


def _apply_training_defaults(
    training: Hyperparameters, model: Architecture, feature_count: int, row_count: int
) -> Hyperparameters:
    def compute_l2(precision: float) -> float:
        """Return the L2 weight on the mean loss that equals a normal prior with this precision."""
        return float(f"{precision / max(row_count, _MIN_PENALTY_ROWS):.2g}")

    # In `lr` and `fm` only the linear term models main effects, and no later layer amplifies it.
    # It therefore needs a higher learning rate and a weak prior: a variance of 10 for the sum.
    is_shallow = model.kind in ("lr", "fm")
    linear_precision = feature_count / 10 if is_shallow else 10
    # As in BARS configs, an explicit `embedding_l2` applies to all tables and is the only penalty.
    explicit_l2 = training.embedding_l2
    defaults = {
        "batch_size": min(4096, max(32, 2 ** round(row_count / 200).bit_length())),
        "learning_rate": 0.01 if is_shallow else 0.003,
        "embedding_l2": compute_l2(20),
        "rare_l2": compute_l2(80) if explicit_l2 is None else 0.0,
        "linear_l2": compute_l2(linear_precision) if explicit_l2 is None else explicit_l2,
        "min_count": 1 if row_count < _LARGE_LOG_ROWS else 2,
        "refit": row_count < _MAX_REFIT_ROWS,
    }
    updates = {key: value for key, value in defaults.items() if getattr(training, key) is None}
    return replace(training, **updates)
