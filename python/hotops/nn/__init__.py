"""Drop-in replacements for modules of torch.nn."""

from hotops.nn import _fake as _fake
from hotops.nn import functional
from hotops.nn._modules import GELU, CrossEntropyLoss, Dropout, LayerNorm, Softmax

__all__ = ["GELU", "CrossEntropyLoss", "Dropout", "LayerNorm", "Softmax", "functional"]
