"""The layers that the models are built from, on hotops's ops.

The norms fuse the residual add: they return norm(x + residual) in x's dtype, and x + residual.
"""

from torch import Tensor, nn

import hotops.nn
import hotops.nn.functional as F

Dropout = hotops.nn.Dropout
GELU = hotops.nn.GELU
Linear = hotops.nn.Linear
RotaryEmbedding = hotops.nn.RotaryEmbedding
SwiGLU = hotops.nn.SwiGLU
linear_cross_entropy = F.linear_cross_entropy


class AddLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return F.add_layer_norm(
            x, residual, self.normalized_shape, self.weight, self.bias, self.eps, out_dtype=x.dtype
        )


class AddRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return F.add_rms_norm(
            x, residual, self.normalized_shape, self.weight, self.eps, out_dtype=x.dtype
        )


def causal_softmax(scores: Tensor, scale: float) -> Tensor:
    # Without a dtype, autocast gives float32 weights, and dropout moves twice the bytes.
    return F.softmax(scores, -1, dtype=scores.dtype, is_causal=True, scale=scale)
