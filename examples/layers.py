"""The modules that a model is built from: hotops's, or torch's under the same names."""

from types import ModuleType

import torch
from torch import Tensor

import hotops.nn
from config import Config

# LayerNorm, Dropout and GELU are drop-ins, so a model takes them straight from one of these.
NAMESPACES: dict[str, ModuleType] = {"hotops": hotops.nn, "torch": torch.nn}


class TorchCausalSoftmax(torch.nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, scores: Tensor) -> Tensor:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        return (scores * self.scale).masked_fill(future, -torch.inf).softmax(-1)


def causal_softmax(ops: str, scale: float) -> torch.nn.Module:
    if ops == "torch":
        return TorchCausalSoftmax(scale)
    return hotops.nn.Softmax(-1, is_causal=True, scale=scale)


class CausalAttention(torch.nn.Module):
    """From [batch, heads, seq, dim] to [batch, seq, width]. Several heads of q may share a key."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fused = config.attention == "fused"
        self.softmax = causal_softmax(config.ops, scale=(config.width // config.heads) ** -0.5)
        self.dropout = NAMESPACES[config.ops].Dropout(config.dropout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group = q.shape[1] // k.shape[1]
        if self.fused:
            dropout = self.dropout.p if self.training else 0.0
            mixed = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=group > 1
            )
        else:
            if group > 1:
                k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            mixed = self.dropout(self.softmax(q @ k.mT)) @ v
        return mixed.transpose(1, 2).flatten(2)


def cross_entropy(ops: str) -> torch.nn.Module:
    if ops == "torch":
        return torch.nn.CrossEntropyLoss()
    # Nothing reads the logits after the loss, so their memory can hold their gradient.
    return hotops.nn.CrossEntropyLoss(overwrite_logits=True)
