"""Low-rank approximation of matrix, low-rank and mixture cross layers by SVD.

Up to a constant, L layers output `x0 * (1 + M_1 + ... + M_L)`, where M_l is layer l's multiplier. Each
M_l is regressed on the layer's input, which recovers W for a matrix layer; to merge all layers, their
sum is regressed on x0. The SVD is applied to the regression's outputs on sample rows, each scaled by
the logit's sensitivity to it. An SVD of W itself would waste rank on W's random initialization.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from ctrserve.export.compression.regression import fit_ridge_regression
from ctrserve.models.layers.cross import LowRankCross
from ctrserve.models.network import Network


class _Factors(NamedTuple):
    """`M ≈ U Vt (x - mean_input) + mean_output`, with U's columns sorted by importance."""

    U: Tensor
    Vt: Tensor
    mean_input: Tensor
    mean_output: Tensor


class CrossFactorizer:
    def __init__(self, teacher: Network, states: list[Tensor]) -> None:
        """`states` is the result of `teacher.compute_cross_states` on sample rows."""
        self._x0 = x0 = states[0]
        ones, zeros = torch.ones_like(x0), torch.zeros_like(x0)
        self._multipliers = [
            layer(ones, x) - layer(zeros, x)
            for layer, x in zip(teacher.cross, states, strict=False)
        ]
        with torch.enable_grad():
            output = states[-1].detach().requires_grad_()
            (gradient,) = torch.autograd.grad(teacher.compute_cross_term(output).sum(), output)
        sensitivities = (gradient * x0).square().mean(0).sqrt()
        self._sensitivities = sensitivities + 1e-3 * sensitivities.mean() + 1e-20
        self.offset = (states[-1] - x0 * (1 + sum(self._multipliers))).mean(0)
        """The output offset due to `cross_bias = outside`. The caller adds it to the next layer."""
        self._factors_by_depth: dict[int, list[_Factors]] = {}

    def initialize_student(self, student: Network) -> None:
        """Set the low-rank layers of `student`, which has either the teacher's depth or one."""
        depth = len(student.cross)
        if depth not in self._factors_by_depth:
            targets = self._multipliers if depth > 1 else [torch.stack(self._multipliers).sum(0)]
            inputs, self._factors_by_depth[depth] = self._x0, []
            for target in targets:
                self._factors_by_depth[depth].append(self._compute_factors(inputs, target))
                inputs = inputs + self._x0 * target
        for layer, factors in zip(student.cross, self._factors_by_depth[depth], strict=True):
            layer = cast(LowRankCross, layer)
            U, Vt = factors.U[:, : len(layer.Vt)], factors.Vt[: len(layer.Vt)]
            # Equal norms give U and Vt the same effective learning rate.
            scales = ((Vt.norm(dim=1) + 1e-12) / U.norm(dim=0)).sqrt()
            layer.U.copy_(U * scales)
            layer.Vt.copy_(Vt / scales[:, None])
            layer.b.copy_(factors.mean_output - U @ (Vt @ factors.mean_input))

    def _compute_factors(self, inputs: Tensor, targets: Tensor) -> _Factors:
        weight, _ = fit_ridge_regression(inputs, targets * self._sensitivities)
        outputs = ((inputs - inputs.mean(0)) @ weight.T).double()
        # The right singular vectors of the outputs, from their Gram matrix, which is much smaller.
        singular_vectors = torch.linalg.eigh(outputs.T @ outputs).eigenvectors.flip(1).float()
        U = singular_vectors / self._sensitivities[:, None]
        return _Factors(U, singular_vectors.T @ weight, inputs.mean(0), targets.mean(0))
