"""The stages of training on a parsed log: validation split, early stopping, refit, calibration."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ctrserve.data.fitting.encoder_builder import fit_encoder
from ctrserve.data.fitting.spill import SpilledLog, Split
from ctrserve.data.metrics import compute_auc, compute_metrics
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.encoder import Encoder
from ctrserve.models.network import Network
from ctrserve.models.run import Run
from ctrserve.models.training.config import TrainingConfig
from ctrserve.models.training.dataloader import DataLoader, predict_split
from ctrserve.models.training.loop import TrainingLoop

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_ROWS = 200_000
_MIN_VALIDATION_ROWS_PER_CLASS = 10  # with fewer, the validation AUC is not meaningful
_RARE_L2_HALF_COUNT = 300  # a value with this count gets half of `rare_l2`
_MAX_EPOCHS_WITHOUT_VALIDATION = 10
_CALIBRATION_ROWS = 100_000


@dataclass
class Trainer:
    """Trains a run. `config` must have its features set and its defaults applied."""

    config: TrainingConfig
    ignored_columns: tuple[str, ...]
    device: torch.device

    def train_model(self, log: SpilledLog, validation_log: SpilledLog | None = None) -> Run:
        """Train on `log`, stopping early on `validation_log` or else on a split of `log`."""
        training = self.config.training
        learning_rate = training.learning_rate
        assert learning_rate is not None
        metrics: dict[str, Any] = {"rows": log.row_count, "click_rate": log.click_rate}
        training_split, validation_split = (
            (Split(log), Split(validation_log)) if validation_log else _split_log(log)
        )
        encoder, loop = self._create_training_loop(training_split)
        if validation_split is None:
            loop.run_schedule(
                [learning_rate] * min(training.epochs, _MAX_EPOCHS_WITHOUT_VALIDATION)
            )
        else:
            history = loop.run_with_early_stopping(
                learning_rate,
                training.epochs,
                lambda network: compute_auc(*predict_split(network, encoder, validation_split)),
            )
            best_epoch = 1 + int(np.argmax([epoch.auc for epoch in history]))
            _calibrate_bias(loop.network, encoder, training_split)
            labels, logits = predict_split(loop.network, encoder, validation_split)
            metrics["validation"] = compute_metrics(labels, compute_probabilities(logits))._asdict()
            metrics |= {"best_epoch": best_epoch, "epochs": [epoch._asdict() for epoch in history]}
            if validation_log is None and training.refit:
                del loop  # frees its weights and optimizer state before the next are allocated
                training_split = Split(log)
                encoder, loop = self._create_training_loop(training_split)
                learning_rates = [epoch.learning_rate for epoch in history[:best_epoch]]
                loop.run_schedule(learning_rates, "refit, epoch")
        network = loop.network
        if training_split == Split(log) and validation_log is None:
            _calibrate_bias(network, encoder, training_split)
        # Downsampling negatives to 1 in k multiplied the odds of a click by k.
        network.bias.data += math.log(training.negative_keep_rate)
        sample = (validation_log or log).sample
        return Run(encoder, network.cpu(), sample, self.config.to_dict(), metrics)

    def _create_training_loop(self, split: Split) -> tuple[Encoder, TrainingLoop]:
        """Fit an encoder to `split`, and return it with a training loop for a new network."""
        config, training = self.config, self.config.training
        assert config.features and training.min_count and training.batch_size  # noqa: PT018
        fitted = fit_encoder(
            split,
            config.features,
            training.min_count,
            label=config.label,
            ignored=self.ignored_columns,
            file_columns=config.columns or (),
            file_options=config.file,
        )
        torch.manual_seed(training.seed)
        network = Network(fitted.encoder.layout, config.model)
        log = split.log
        network.bias.data += math.log(log.click_count / (log.row_count - log.click_count))
        rare_l2_scale = 1 / (1 + (torch.from_numpy(fitted.id_counts) / _RARE_L2_HALF_COUNT) ** 2)
        loader = DataLoader(
            split, fitted, training.batch_size, training.id_dropout, training.seed + 1
        )
        loop = TrainingLoop(
            network.to(self.device),
            loader.generate_batches,
            split.expected_row_count,
            embedding_l2=(training.embedding_l2 or 0.0) + (training.rare_l2 or 0.0) * rare_l2_scale,
            linear_l2=training.linear_l2 or 0.0,
            balance_loss=training.balance_loss,
        )
        return fitted.encoder, loop


def _split_log(log: SpilledLog) -> tuple[Split, Split | None]:
    """Return the training and validation splits. The latter is None if a class has too few rows."""
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_ROWS / log.row_count)
    validation_split = Split(log, max_key=fraction)
    class_counts = np.zeros(2, np.int64)
    for _, labels in validation_split.read_chunks():
        class_counts += np.bincount(labels.astype(np.int64), minlength=2)
    if class_counts.min() < _MIN_VALIDATION_ROWS_PER_CLASS:
        return Split(log), None
    return Split(log, min_key=fraction), validation_split


def _calibrate_bias(network: Network, encoder: Encoder, split: Split) -> None:
    """Shift the bias, by bisection, until the mean score on `split` equals the log's click rate."""
    _, logits = predict_split(network, encoder, split.sample_rows(_CALIBRATION_ROWS))
    low, high = -30.0, 30.0
    while high - low > 1e-6:
        shift = (low + high) / 2
        is_too_high = compute_probabilities(logits + shift).mean() > split.log.click_rate
        low, high = (low, shift) if is_too_high else (shift, high)
    network.bias.data += shift
