"""Adam with an L2 penalty on the embedding tables, with sparse updates for large tables."""

import torch
from torch import Tensor

from ctrserve.features.layout import PADDING_ID
from ctrserve.models.layers.embedding import Embedding
from ctrserve.models.network import Network

# If all tables together have more weights, a step updates only the rows that its batch uses.
MAX_DENSE_WEIGHT_COUNT = 2_000_000
_BETA2, _EPSILON = 0.999, 1e-8
_DECAY_CHUNK_ROWS = 2**16


class LazyAdamTable:
    """Adam on the table rows that a batch uses, without momentum, which only delays an update.

    The L2 penalty applies to every row at every step. The decay of the steps that skipped a row is
    applied in one operation, just before the row is next read.
    """

    def __init__(self, table: Tensor, l2: Tensor) -> None:
        self._table = table.detach()
        self._l2 = l2
        self._second_moments = torch.zeros_like(table)
        self._last_update_steps = table.new_zeros(len(table), 1, dtype=torch.int32)

    def gather_rows(
        self, indices: Tensor, step: int, learning_rate: float
    ) -> tuple[Tensor, Tensor]:
        """Return the weights and second moments of the rows at `indices`, decayed up to `step`."""
        weights = self._table.index_select(0, indices)
        second_moments = self._second_moments.index_select(0, indices)
        skipped_steps = (step - self._last_update_steps.index_select(0, indices)).to(weights.dtype)
        moment_decay = _BETA2**skipped_steps
        second_moments *= moment_decay
        if step:
            l2 = self._l2.index_select(0, indices)
            # The penalty's gradient adds to the second moment, by half on average as it decays.
            penalty_moments = (l2 * weights).square_().mul_((1 - moment_decay) / 2)
            corrected_moments = (second_moments + penalty_moments).div_(1 - _BETA2**step)
            step_scale = corrected_moments.sqrt_().add_(_EPSILON).reciprocal_()
            weights *= step_scale.mul_(skipped_steps * l2 * -learning_rate).clamp_(min=-20).exp_()
        return weights, second_moments

    def update_rows(
        self,
        indices: Tensor,
        weights: Tensor,
        second_moments: Tensor,
        step: int,
        learning_rate: float,
    ) -> None:
        """Apply step number `step` to the rows at `indices`, using `weights.grad`."""
        assert weights.grad is not None
        gradient = weights.grad.addcmul_(weights.detach(), self._l2.index_select(0, indices))
        second_moments.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        denominator = (second_moments / (1 - _BETA2**step)).sqrt_().add_(_EPSILON)
        updated_weights = weights.detach().addcdiv_(gradient, denominator, value=-learning_rate)
        self._scatter_rows(indices, updated_weights, second_moments, step)

    def apply_pending_decay(self, step: int, learning_rate: float) -> None:
        if self._l2.any():
            # Unused rows, such as most of a hashed table, soon decay to zero and can be skipped.
            for indices in self._table.any(1).nonzero()[:, 0].split(_DECAY_CHUNK_ROWS):
                self._scatter_rows(indices, *self.gather_rows(indices, step, learning_rate), step)

    def _scatter_rows(
        self, indices: Tensor, weights: Tensor, second_moments: Tensor, step: int
    ) -> None:
        self._table.index_copy_(0, indices, weights)
        self._second_moments.index_copy_(0, indices, second_moments)
        self._last_update_steps.index_fill_(0, indices, step)


class Optimizer:
    """Minimizes a loss plus `l2 / 2` times the squared norm of each table row.

    `embedding_l2` is a scalar, or one value per row of the joint table. `linear_l2` applies to the
    linear term's table. For each step, call `compute_logits` and then `update_weights`.
    """

    def __init__(
        self, network: Network, embedding_l2: float | Tensor, linear_l2: float | Tensor
    ) -> None:
        self.learning_rate = 0.0
        self.step_count = 0
        self._network = network
        tables = {
            f"{name}.table": module.table
            for name, module in network.named_modules()
            if isinstance(module, Embedding) and module.table.requires_grad
        }
        is_lazy = sum(table.numel() for table in tables.values()) > MAX_DENSE_WEIGHT_COUNT
        self._lazy_tables: dict[str, LazyAdamTable] = {}
        self._dense_tables: list[tuple[Tensor, Tensor]] = []
        for name, table in tables.items():
            l2 = torch.as_tensor(linear_l2 if name.startswith("linear.") else embedding_l2)
            per_row_l2 = l2.to(table).expand(len(table))[:, None]
            if is_lazy:
                self._lazy_tables[name] = LazyAdamTable(table, per_row_l2)
            else:
                self._dense_tables.append((table, per_row_l2))
        dense_parameters = [
            parameter
            for name, parameter in network.named_parameters()
            if name not in self._lazy_tables
        ]
        self._adam = torch.optim.Adam(
            dense_parameters, betas=(0.9, _BETA2), eps=_EPSILON, fused=True
        )
        self._row_indices = torch.empty(0)
        self._gathered_rows: dict[str, tuple[Tensor, Tensor]] = {}

    def compute_logits(self, ids: Tensor, numbers: Tensor) -> Tensor:
        """Run the network, with each lazy table replaced by a copy of the rows that `ids` uses."""
        if self._lazy_tables:
            # The result is sorted, so the padding row keeps index 0.
            ids_with_padding = torch.cat([ids.new_tensor([PADDING_ID]), ids.flatten()])
            self._row_indices, local_ids = ids_with_padding.unique(return_inverse=True)
            ids = local_ids[1:].view_as(ids)
            for name, table in self._lazy_tables.items():
                self._gathered_rows[name] = table.gather_rows(
                    self._row_indices, self.step_count, self.learning_rate
                )
        overrides = {
            name: weights.requires_grad_() for name, (weights, _) in self._gathered_rows.items()
        }
        logits: Tensor = torch.func.functional_call(
            self._network, overrides, (ids, numbers), tie_weights=False
        )
        return logits

    def update_weights(self, loss: Tensor) -> None:
        """Backpropagate `loss` and apply one optimizer step."""
        self._adam.zero_grad()
        loss.backward()
        for weights, l2 in self._dense_tables:
            assert weights.grad is not None
            weights.grad.addcmul_(weights.detach(), l2)
        self.step_count += 1
        self._adam.param_groups[0]["lr"] = self.learning_rate
        self._adam.step()
        for name, table in self._lazy_tables.items():
            table.update_rows(
                self._row_indices, *self._gathered_rows[name], self.step_count, self.learning_rate
            )

    def apply_pending_decay(self) -> None:
        """Update all lazy rows. Call it before reading weights other than by `compute_logits`."""
        for table in self._lazy_tables.values():
            table.apply_pending_decay(self.step_count, self.learning_rate)
