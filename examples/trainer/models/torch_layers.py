"""The same layers as in hotops_layers.py, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROPE_BASE = 10_000.0

Dropout = nn.Dropout
GELU = nn.GELU
Linear = nn.Linear


class AddLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x + residual
        return super().forward(total).to(x.dtype), total


class AddRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x + residual
        return super().forward(total).to(x.dtype), total


class RotaryEmbedding(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = ROPE_BASE ** -(torch.arange(0, self.dim, 2, device=q.device) / self.dim)
        angles = torch.arange(q.shape[2], device=q.device)[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        return rotate(q), rotate(k)


class SwiGLU(nn.Module):
    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate) * up


def causal_softmax(scores: Tensor, scale: float) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores * scale).masked_fill(future, -torch.inf).softmax(-1, dtype=scores.dtype)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), targets.flatten())
