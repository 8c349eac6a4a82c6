"""Cross-entropy's two passes over a block of logits: every token's, for some of the classes.

The notation is that of csrc/core/nn/cross_entropy.h.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

_ops = torch.ops.hotops
_UNREDUCED = 0
# Targets that the backward kernel finds in no column.
_ELSEWHERE = -1
_IGNORED = -2


class Statistics(NamedTuple):
    """What the loss needs to know of some classes, for each token."""

    top: Tensor  # at least their largest z, and above -inf
    exp_sum: Tensor  # of exp(z - top)
    gap: Tensor  # the sum of q (top - z)
    mass: Tensor  # the sum of q

    def raised_to(self, top: Tensor) -> "Statistics":
        rise = top - self.top
        gap = self.gap + _weighted(self.mass, rise)
        return Statistics(top, self.exp_sum * torch.exp(-rise), gap, self.mass)

    def joined(self, other: "Statistics") -> "Statistics":
        top = torch.maximum(self.top, other.top)
        ours, theirs = self.raised_to(top), other.raised_to(top)
        return Statistics(top, *(a + b for a, b in zip(ours[1:], theirs[1:], strict=True)))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """One call's targets and options. A block is named by its `first` class."""

    target: Tensor
    class_weights: Tensor  # of all classes, in the dtype that sums are made in
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def target_weights(self) -> Tensor:
        weights = self.class_weights[self.target.clamp(0, len(self.class_weights) - 1)]
        return weights.masked_fill(self._ignored(), 0)

    def of_no_classes(self) -> Statistics:
        zeros = self.class_weights.new_zeros(self.target.shape)
        return Statistics(zeros + torch.finfo(zeros.dtype).min, zeros, zeros, zeros)

    def statistics(self, logits: Tensor, first: int) -> Statistics:
        weights = self.class_weights[first : first + logits.shape[1]]
        sums = self._kernel_sums if _on_kernel(logits) else self._torch_sums
        top, exp_sum, weighted_gap = sums(logits, weights)
        column, peak = self._peak(first, len(weights))
        gap = _weighted(peak, top - self._capped(logits.gather(1, column).squeeze(1)))
        if weighted_gap is None:
            return Statistics(top, exp_sum, gap, peak)
        spread = self._spread()
        return Statistics(top, exp_sum, gap + spread * weighted_gap, peak + spread * weights.sum())

    def finish(self, top: Tensor, exp_sum: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """From the statistics of all classes, each token's loss and its softmax factor."""
        weights = self.target_weights()
        mass = (1 - self.label_smoothing) * weights + self._spread() * self.class_weights.sum()
        log_sum = exp_sum.log()
        lse = top + log_sum
        z_weight = self.z_loss * weights * lse
        losses = gap + mass * log_sum + z_weight * lse
        return losses.masked_fill(self._ignored(), 0), (mass + 2 * z_weight) / exp_sum

    def gradient(
        self, logits: Tensor, first: int, top: Tensor, factor: Tensor, upstream: Tensor
    ) -> Tensor:
        """upstream (factor exp(z - top) - q), through the cap, in the logits' dtype."""
        weights = self.class_weights[first : first + logits.shape[1]]
        if _on_kernel(logits):
            return self._kernel_gradient(logits, first, weights, top, factor, upstream)
        z = self._capped(logits)
        column, peak = self._peak(first, len(weights))
        gradient = (z - top[:, None]).exp_().mul_(factor[:, None])
        gradient.scatter_(1, column, gradient.gather(1, column) - peak[:, None])
        if self.label_smoothing:
            gradient -= self._spread() * weights
        if self.softcap:
            gradient *= 1 - (z / self.softcap).square()
        gradient.mul_(upstream[:, None]).masked_fill_(self._ignored()[:, None], 0)
        return gradient.to(logits.dtype)

    def _ignored(self) -> Tensor:
        return self.target == self.ignore_index

    def _spread(self) -> float:
        return self.label_smoothing / len(self.class_weights)

    def _capped(self, logits: Tensor) -> Tensor:
        wide = logits.to(self.class_weights.dtype)
        return self.softcap * torch.tanh(wide * (1 / self.softcap)) if self.softcap else wide

    def _peak(self, first: int, width: int) -> tuple[Tensor, Tensor]:
        """A column of the block for each token, and what its being the target adds to q."""
        column = (self.target - first).clamp(0, width - 1)
        weights = self.target_weights().masked_fill(column + first != self.target, 0)
        return column[:, None], (1 - self.label_smoothing) * weights

    def _torch_sums(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The top, the sum of exp(z - top) and, with smoothing, that of w (top - z)."""
        z = self._capped(logits)
        top = z.amax(1).clamp_min(torch.finfo(z.dtype).min)
        below = z - top[:, None]
        weighted_gap = -_weighted(weights, below).sum(1) if self.label_smoothing else None
        return top, below.exp_().sum(1), weighted_gap

    def _kernel_sums(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        def forward(weights: Tensor | None, smoothing: float) -> tuple[Tensor, Tensor]:
            options = _UNREDUCED, _IGNORED, smoothing, 0.0, self.softcap or 0.0
            any_target = torch.zeros_like(self.target)
            losses, row_terms = _ops._cross_entropy_forward(logits, any_target, weights, *options)
            return losses, row_terms

        top, reciprocal, _ = forward(None, 0.0)[1].unbind(1)
        # The kernel's sums over nothing but -inf are NaN. So are those over NaNs, which must stay.
        vacant = (top == -math.inf) & (logits[:, 0] == -math.inf)
        top = top.clamp_min(torch.finfo(top.dtype).min)
        exp_sum = reciprocal.reciprocal().masked_fill(vacant, 0)
        if not self.label_smoothing:
            return top, exp_sum, None
        # With all of q spread, the loss is the mean of w (lse - z).
        gap = forward(weights, 1.0)[0] * len(weights) - weights.sum() * exp_sum.log()
        return top, exp_sum, _weighted(weights.any(), gap.masked_fill(vacant, math.inf))

    def _kernel_gradient(
        self,
        logits: Tensor,
        first: int,
        weights: Tensor,
        top: Tensor,
        factor: Tensor,
        upstream: Tensor,
    ) -> Tensor:
        column = self.target - first
        column.masked_fill_((column < 0) | (column >= len(weights)), _ELSEWHERE)
        column.masked_fill_(self._ignored(), _IGNORED)
        # The kernel spreads its smoothing over the block alone. This makes its q ours over `share`.
        spread_here = self._spread() * len(weights)
        share = 1 - self.label_smoothing + spread_here
        row_terms = torch.stack([top, factor / share, torch.full_like(top, share)], 1)
        options = _UNREDUCED, _IGNORED, spread_here / share, 0.0, self.softcap or 0.0
        gradient: Tensor = _ops._cross_entropy_backward(
            upstream.contiguous(), logits, column, weights, row_terms, *options
        )
        return gradient


def _on_kernel(logits: Tensor) -> bool:
    return logits.is_cuda and logits.dtype != torch.float64 and logits.numel() > 0


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Their product, in which a weight of 0 also cancels an infinity."""
    return torch.where(weights == 0, 0, weights * values)
