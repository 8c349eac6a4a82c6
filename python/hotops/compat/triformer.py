"""Triformer's interface: change `from triformer import ...` to import from this module."""

from typing import Any

import torch
from torch import Tensor, nn

from hotops.compat._logit_reuse import cross_entropy_reusing_logits
from hotops.nn import LayerNorm, RMSNorm, Softmax, SwiGLU, functional
from hotops.nn._fast_path import is_tracing

__all__ = [
    "TritonCrossEntropyLoss",
    "TritonDropout",
    "TritonLayerNorm",
    "TritonRMSNorm",
    "TritonSoftmax",
    "TritonSwiglu",
    "fast_rope_embedding",
]


class TritonLayerNorm(LayerNorm):
    """Takes `torch.nn.LayerNorm`'s arguments."""


class TritonRMSNorm(RMSNorm):
    """RMS norm along the last dim."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__(hidden_size, eps)


class TritonSwiglu(SwiGLU):
    """Called as `TritonSwiglu()(gate, up)`."""


def fast_rope_embedding(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Half-split RoPE of [batch, heads, seq, dim] tensors. The results are new tensors.

    The tables are [positions, dim or dim / 2], after any dims of size 1. Only their first `seq`
    rows and `dim / 2` columns are read.
    """
    seq, pairs = q.shape[-2], q.shape[-1] // 2

    def whole_width(name: str, table: Tensor) -> Tensor:
        if seq == 1 and table.dim() > 2 and table.shape[0] == q.shape[0] > 1:
            # After the squeeze below, the batch dim would be mistaken for positions.
            raise ValueError(
                f"fast_rope_embedding: expected one {name} for the whole batch, but got "
                f"{list(table.shape)}; hotops.nn.functional.apply_rotary takes one for each row"
            )
        rows = table.squeeze(tuple(range(table.dim() - 1)))
        rows = rows[None] if rows.dim() == 1 else rows
        if rows.dim() != 2 or rows.shape[0] < seq or rows.shape[1] not in (pairs, 2 * pairs):
            raise ValueError(
                f"fast_rope_embedding: expected {name} of {seq} or more rows of {pairs} or "
                f"{2 * pairs} columns, but got {list(table.shape)}"
            )
        return rows[:seq, :pairs].repeat(1, 2)

    return functional.apply_rotary(q, k, whole_width("cos", cos), whole_width("sin", sin))


class TritonSoftmax(Softmax):
    """Softmax along the last dim. With `is_causal`, query i sees keys 0 to i."""

    def __init__(self, is_causal: bool = False) -> None:
        super().__init__(-1, is_causal=is_causal)

    def forward(self, input: Tensor) -> Tensor:
        return _causal_softmax(input) if self.is_causal else super().forward(input)


@torch.fx.wrap  # It reads the shape, which a symbolic trace does not know.
def _causal_softmax(scores: Tensor) -> Tensor:
    # The kernel's mask ends at the last key, which is the same mask only for square scores.
    if scores.dim() < 2 or (not is_tracing() and scores.shape[-2] == scores.shape[-1]):
        return functional.softmax(scores, -1, is_causal=True)
    queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return functional.softmax(scores.masked_fill(keys > queries[:, None], -torch.inf), -1)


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
    """The loss of [tokens, vocab] or [batch, seq, vocab] logits.

    The gradient reuses the logits' memory if nothing else holds them by the backward pass. With
    `overwrite_logits` it does so at once, as in Triformer, and the logits are then undefined.
    `n_chunks` bounds Triformer's temporary memory. This loss needs none, so all values act alike.
    """

    overwrite_logits = False  # For a module that was pickled before this option existed.

    def __init__(
        self,
        pad_token_id: int = -100,
        reduction: str = "mean",
        n_chunks: int = 1,
        *,
        overwrite_logits: bool = False,
    ) -> None:
        super().__init__()
        if n_chunks < 1:
            raise ValueError(
                f"TritonCrossEntropyLoss: expected n_chunks of 1 or more, but got {n_chunks}"
            )
        self.pad_token_id = pad_token_id
        self.reduction = reduction
        self.n_chunks = n_chunks
        self.overwrite_logits = overwrite_logits

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.dim() > 1 and logits.dim() > 2 and targets.shape != logits.shape[:-1]:
            raise ValueError(
                f"TritonCrossEntropyLoss: expected targets of shape {list(logits.shape[:-1])}, "
                f"but got {list(targets.shape)}"
            )
        rows, labels = logits.flatten(0, -2), targets.flatten()
        options: dict[str, Any] = {"ignore_index": self.pad_token_id, "reduction": self.reduction}
        if self.overwrite_logits:
            loss = functional.cross_entropy(rows, labels, overwrite_logits=True, **options)
        else:
            loss = cross_entropy_reusing_logits(rows, labels, **options)
        if self.reduction == "none":
            return loss.view(targets.shape)
        return torch.where((targets != self.pad_token_id).any(), loss, 0.0)
