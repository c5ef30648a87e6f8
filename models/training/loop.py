"""The training loop: epochs, weight averaging, learning rate decay and early stopping.

It is independent of files and accepts soft targets, so distillation also uses it for fine-tuning.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from ctrserve.common.errors import UserError
from ctrserve.models.layers.cross import MixCross
from ctrserve.models.network import Network
from ctrserve.models.training.cpu_settings import flush_denormals, limit_threads
from ctrserve.models.training.optimizer import Optimizer
from ctrserve.models.training.progress import open_progress_bar

_AVERAGE_UPDATES_PER_EPOCH = 16
_MIN_AVERAGE_WEIGHT = 0.1
_BATCH_NORM_SAMPLE_ROWS = 16_384
_MIN_AUC_GAIN = 1e-4
_MIN_PLATEAU_STEPS, _MIN_PLATEAU_ROWS = 30, 40_000  # rounded up to a number of epochs
_LEARNING_RATE_DECAY = 0.25
_WEIGHT_ZERO_THRESHOLD = 1e-12


class TrainingBatch(NamedTuple):
    """Network inputs, with `targets` that are labels or probabilities."""

    ids: Tensor
    numbers: Tensor
    targets: Tensor


class EpochMetrics(NamedTuple):
    learning_rate: float
    loss: float
    auc: float


class TrainingLoop:
    """Trains `network` in place on its device, with a moving average of it in `averaged_network`.

    Each call of `generate_batches` yields one epoch of about `row_count` rows.
    `eval_mode` disables dropout and freezes the batch normalization statistics.
    """

    def __init__(
        self,
        network: Network,
        generate_batches: Callable[[], Iterable[TrainingBatch]],
        row_count: int,
        *,
        embedding_l2: float | Tensor = 0.0,
        linear_l2: float | Tensor = 0.0,
        balance_loss: float = 0.0,
        eval_mode: bool = False,
    ) -> None:
        self.network = network
        self.averaged_network = copy.deepcopy(network).eval()
        self._eval_mode = eval_mode
        self._generate_batches, self._row_count = generate_batches, row_count
        self._balance_loss_weight = balance_loss
        self._optimizer = Optimizer(network, embedding_l2, linear_l2)
        self._average_update_count = 0

    def run_with_early_stopping(
        self, learning_rate: float, max_epochs: int, evaluate_auc: Callable[[Network], float]
    ) -> list[EpochMetrics]:
        """Train, and load the averaged weights with the best AUC into `network`.

        A plateau of the AUC decays the learning rate, and a second consecutive one stops training.
        """
        history: list[EpochMetrics] = []
        best_state: dict[str, Tensor] = {}
        best_auc, epochs_without_gain, plateau_epochs = -math.inf, 0, 1
        while len(history) < max_epochs and epochs_without_gain < 2 * plateau_epochs:
            with open_progress_bar(f"epoch {len(history) + 1}", self._row_count) as progress_bar:
                loss = self._train_epoch(learning_rate, progress_bar)
                auc = evaluate_auc(self.averaged_network)
                progress_bar.set_postfix(loss=f"{loss:.4f}", auc=f"{auc:.4f}")
            history.append(EpochMetrics(learning_rate, loss, auc))
            steps_per_epoch = self._optimizer.step_count / len(history)
            plateau_epochs = math.ceil(
                max(_MIN_PLATEAU_STEPS / steps_per_epoch, _MIN_PLATEAU_ROWS / self._row_count)
            )
            epochs_without_gain = 0 if auc > best_auc + _MIN_AUC_GAIN else epochs_without_gain + 1
            if epochs_without_gain == plateau_epochs:
                learning_rate *= _LEARNING_RATE_DECAY
            if auc > best_auc:
                best_auc = auc
                best_state.clear()  # frees the previous copy before allocating the next
                best_state |= {
                    name: tensor.to("cpu", copy=True)
                    for name, tensor in self.averaged_network.state_dict().items()
                }
        self._load_final_weights(best_state)
        return history

    def run_schedule(self, learning_rates: Sequence[float], title: str = "epoch") -> None:
        """Train one epoch per learning rate, and load the averaged weights into `network`."""
        for epoch, learning_rate in enumerate(learning_rates, 1):
            description = f"{title} {epoch} of {len(learning_rates)}"
            with open_progress_bar(description, self._row_count) as progress_bar:
                loss = self._train_epoch(learning_rate, progress_bar)
                progress_bar.set_postfix(loss=f"{loss:.4f}")
        self._load_final_weights(self.averaged_network.state_dict())

    def _train_epoch(self, learning_rate: float, progress_bar: tqdm) -> float:
        """Train for one epoch and return the mean log loss."""
        device = self.network.bias.device
        self.network.train(not self._eval_mode)
        self._optimizer.learning_rate = learning_rate
        total_loss = torch.zeros((), device=device, dtype=torch.float64)
        row_count = last_average_row_count = 0
        batch_norm_batches: list[TrainingBatch] = []
        batches = iter(self._generate_batches())
        first_batch = next(batches)
        with (
            flush_denormals(),
            limit_threads(self.network, len(first_batch.targets)),
            _collect_balance_losses(self.network, self._balance_loss_weight) as balance_losses,
        ):
            for host_batch in chain([first_batch], batches):
                batch = TrainingBatch(*(tensor.to(device) for tensor in host_batch))
                logits = self._optimizer.compute_logits(batch.ids, batch.numbers)
                loss = functional.binary_cross_entropy_with_logits(logits, batch.targets)
                self._optimizer.update_weights(sum(balance_losses, loss))
                balance_losses.clear()
                if row_count < _BATCH_NORM_SAMPLE_ROWS:
                    batch_norm_batches.append(TrainingBatch(*(tensor.clone() for tensor in batch)))
                total_loss += loss.detach() * len(logits)
                row_count += len(logits)
                progress_bar.update(min(len(logits), self._row_count - progress_bar.n))
                if (
                    row_count - last_average_row_count
                    >= self._row_count / _AVERAGE_UPDATES_PER_EPOCH
                ):
                    last_average_row_count = row_count
                    self._update_average(total_loss, learning_rate)
            if last_average_row_count < row_count:
                self._update_average(total_loss, learning_rate)
            if not self._eval_mode:
                _update_batch_norm_statistics(self.averaged_network, batch_norm_batches)
        progress_bar.update(self._row_count - progress_bar.n)
        return float(total_loss) / row_count

    def _update_average(self, total_loss: Tensor, learning_rate: float) -> None:
        """Move `averaged_network` toward `network`. Raise `UserError` if the loss is not finite."""
        if not total_loss.isfinite():
            raise UserError(
                f"training diverged at learning_rate {learning_rate:g}; set a lower one in the config"
            )
        self._optimizer.apply_pending_decay()
        self._average_update_count += 1
        # Early updates have a larger weight, so that the initial parameters decay faster.
        weight = max(_MIN_AVERAGE_WEIGHT, 4 / (self._average_update_count + 3))
        with torch.no_grad():
            for average, parameter in zip(
                self.averaged_network.parameters(), self.network.parameters(), strict=True
            ):
                average.lerp_(parameter, weight)

    def _load_final_weights(self, state_dict: dict[str, Tensor]) -> None:
        self.network.load_state_dict(state_dict)
        self.network.eval()
        with torch.no_grad():  # L2 decay leaves near-denormal weights, which would slow inference
            for parameter in self.network.parameters():
                parameter.copy_(functional.hardshrink(parameter, _WEIGHT_ZERO_THRESHOLD))


def _update_batch_norm_statistics(network: Network, batches: Sequence[TrainingBatch]) -> None:
    """Recompute the batch normalization statistics on `batches`, with dropout disabled."""
    layers = [module for module in network.modules() if isinstance(module, nn.BatchNorm1d)]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
        layer.train()
    with torch.no_grad():
        for batch in batches if layers else ():
            network(batch.ids, batch.numbers)
    network.eval()


@contextmanager
def _collect_balance_losses(network: Network, weight: float) -> Iterator[list[Tensor]]:
    """Yield a list to which each `MixCross` forward pass appends `weight * (K Σ_k load_k² - 1)`.

    `load_k` is expert k's fraction of the gate weights, so the loss is 0 for K equal loads.
    """
    losses: list[Tensor] = []

    def record_loss(layer: MixCross, inputs: tuple[Tensor, ...]) -> None:
        loads = functional.normalize(layer.compute_gates(inputs[1]).mean(0), p=1, dim=0)
        losses.append(weight * (len(loads) * loads.square().sum() - 1))

    layers = [layer for layer in network.cross if weight and isinstance(layer, MixCross)]
    hooks = [layer.register_forward_pre_hook(record_loss) for layer in layers]
    try:
        yield losses
    finally:
        for hook in hooks:
            hook.remove()
