"""Optimizers, and gradient clipping that accepts sparse gradients."""

from hotops.optim._adamw import AdamW
from hotops.optim._clip import clip_grad_norm_
from hotops.optim._combined import CombinedOptimizer
from hotops.optim._sparse_row_adam import SparseRowAdam

__all__ = ["AdamW", "CombinedOptimizer", "SparseRowAdam", "clip_grad_norm_"]
