"""The modules that a model is built from: hotops's, or torch's under the same names."""

from types import ModuleType

import torch
from torch import Tensor

import hotops.nn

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


def cross_entropy(ops: str) -> torch.nn.Module:
    if ops == "torch":
        return torch.nn.CrossEntropyLoss()
    # Nothing reads the logits after the loss, so their memory can hold their gradient.
    return hotops.nn.CrossEntropyLoss(overwrite_logits=True)
