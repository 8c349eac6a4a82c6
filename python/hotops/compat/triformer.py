"""Triformer's interface: change `from triformer import ...` to import from this module."""

import torch
from torch import Tensor, nn

from hotops.nn import LayerNorm, Softmax, functional

__all__ = ["TritonCrossEntropyLoss", "TritonDropout", "TritonLayerNorm", "TritonSoftmax"]


class TritonLayerNorm(LayerNorm):
    """Takes `torch.nn.LayerNorm`'s arguments."""


class TritonSoftmax(Softmax):
    """Softmax along the last dim."""

    def __init__(self, is_causal: bool = False) -> None:
        super().__init__(-1, is_causal=is_causal)


class TritonDropout:
    """Called as `TritonDropout.apply(x, dropout_prob, seed)`."""

    @staticmethod
    def apply(
        x: Tensor,
        dropout_prob: float | None = None,
        seed: int | Tensor | None = None,
        *,
        p: float | None = None,
    ) -> Tensor:
        probability = dropout_prob if p is None else p
        if probability is None or (dropout_prob is not None and p is not None):
            raise TypeError("TritonDropout.apply: expected exactly one of dropout_prob and p")
        return functional.dropout(x, probability, seed=seed)


class TritonCrossEntropyLoss(nn.Module):
    """The loss of [tokens, vocab] or [batch, seq, vocab] logits, which it overwrites.

    `n_chunks` bounds Triformer's temporary memory. This loss needs none, so all values act alike.
    """

    def __init__(
        self, pad_token_id: int = -100, reduction: str = "mean", n_chunks: int = 1
    ) -> None:
        super().__init__()
        if n_chunks < 1:
            raise ValueError(
                f"TritonCrossEntropyLoss: expected n_chunks of 1 or more, but got {n_chunks}"
            )
        self.pad_token_id = pad_token_id
        self.reduction = reduction
        self.n_chunks = n_chunks

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.dim() > 1 and logits.dim() > 2 and targets.shape != logits.shape[:-1]:
            raise ValueError(
                f"TritonCrossEntropyLoss: expected targets of shape {list(logits.shape[:-1])}, "
                f"but got {list(targets.shape)}"
            )
        loss = functional.cross_entropy(
            logits.flatten(0, -2),
            targets.flatten(),
            ignore_index=self.pad_token_id,
            reduction=self.reduction,
            overwrite_logits=True,
        )
        if self.reduction == "none":
            return loss.view(targets.shape)
        return torch.where((targets != self.pad_token_id).any(), loss, 0.0)
