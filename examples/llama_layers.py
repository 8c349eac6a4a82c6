"""Llama's layers on hotops's ops, and their twins in plain torch."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hotops

EPS = 1e-5
ROTARY_BASE = 10_000.0


class AddRMSNorm(nn.RMSNorm):
    """Gives the norm of `x + residual` in x's dtype, and that sum."""

    def __init__(self, width: int) -> None:
        super().__init__(width, EPS)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return hotops.nn.functional.add_rms_norm(
            x, residual, self.normalized_shape, self.weight, self.eps, out_dtype=x.dtype
        )


class TorchAddRMSNorm(AddRMSNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x + residual
        return F.rms_norm(total, self.normalized_shape, self.weight, self.eps).to(x.dtype), total


class TorchRotaryEmbedding(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = ROTARY_BASE ** -(torch.arange(0, self.dim, 2, device=q.device) / self.dim)
        angles = torch.arange(q.shape[2], device=q.device)[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        return rotate(q), rotate(k)


class TorchSwiGLU(nn.Module):
    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate) * up


@dataclasses.dataclass(frozen=True)
class Layers:
    AddRMSNorm: Callable[[int], nn.Module]
    RotaryEmbedding: Callable[[int], nn.Module]
    SwiGLU: Callable[[], nn.Module]


LAYERS = {
    "hotops": Layers(AddRMSNorm, hotops.nn.RotaryEmbedding, hotops.nn.SwiGLU),
    "torch": Layers(TorchAddRMSNorm, TorchRotaryEmbedding, TorchSwiGLU),
}
