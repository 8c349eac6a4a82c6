"""Triformer's interface: change `from triformer import ...` to import from this module."""

import torch
from torch import Tensor, nn

from hotops.nn import LayerNorm, RMSNorm, Softmax, SwiGLU, functional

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
    """Half-split rotation of [batch, heads, seq, dim] tensors, into new ones.

    The tables are [positions, dim or dim / 2], after any dims of size 1. Only their first `seq`
    rows and `dim / 2` columns are read.
    """
    seq, pairs = q.shape[-2], q.shape[-1] // 2

    def whole_width(name: str, table: Tensor) -> Tensor:
        if seq == 1 and table.dim() > 2 and table.shape[0] == q.shape[0] > 1:
            # Squeezed, the batch would pass for positions, and all would get the first one's.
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
