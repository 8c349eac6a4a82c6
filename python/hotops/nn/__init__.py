"""Drop-in replacements for modules of torch.nn, and the other layers of a transformer."""

from hotops.nn import _fake as _fake
from hotops.nn import functional
from hotops.nn._fp8 import set_fp8_weight_cache
from hotops.nn._modules import (
    GELU,
    CrossEntropyLoss,
    Dropout,
    GeGLU,
    LayerNorm,
    Linear,
    LinearCrossEntropyLoss,
    MoE,
    RMSNorm,
    RotaryEmbedding,
    Softmax,
    SwiGLU,
)

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "GeGLU",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropyLoss",
    "MoE",
    "RMSNorm",
    "RotaryEmbedding",
    "Softmax",
    "SwiGLU",
    "functional",
    "set_fp8_weight_cache",
]
