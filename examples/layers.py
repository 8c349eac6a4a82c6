"""The modules that a model is built from: hotops's, or torch's under the same names."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import hotops.nn
from config import Config

# Dropout and GELU are drop-ins, so a model takes them straight from one of these.
NAMESPACES: dict[str, ModuleType] = {"hotops": hotops.nn, "torch": torch.nn}


class AddLayerNorm(torch.nn.LayerNorm):
    """Gives the norm of `x + residual` in x's dtype, and that sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return hotops.nn.functional.add_layer_norm(
            x, residual, self.normalized_shape, self.weight, self.bias, self.eps, out_dtype=x.dtype
        )


class TorchAddLayerNorm(torch.nn.LayerNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x + residual
        return super().forward(total).to(x.dtype), total


def causal_softmax(scores: Tensor, scale: float) -> Tensor:
    # Without a dtype, autocast gives float32 weights, and dropout moves twice the bytes.
    return hotops.nn.functional.softmax(scores, -1, dtype=scores.dtype, is_causal=True, scale=scale)


def torch_causal_softmax(scores: Tensor, scale: float) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores * scale).masked_fill(future, -torch.inf).softmax(-1, dtype=scores.dtype)


def torch_linear_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


ADD_LAYER_NORMS = {"hotops": AddLayerNorm, "torch": TorchAddLayerNorm}
CAUSAL_SOFTMAXES = {"hotops": causal_softmax, "torch": torch_causal_softmax}
LINEAR_LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "hotops": hotops.nn.functional.linear_cross_entropy,
    "torch": torch_linear_loss,
}


class CausalAttention(torch.nn.Module):
    """From [batch, heads, seq, dim] to [batch, seq, width]. Several heads of q may share a key."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fused = config.attention == "fused"
        self.softmax = CAUSAL_SOFTMAXES[config.ops]
        self.scale = (config.width // config.heads) ** -0.5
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
            mixed = self.dropout(self.softmax(q @ k.mT, self.scale)) @ v
        return mixed.transpose(1, 2).flatten(2)
