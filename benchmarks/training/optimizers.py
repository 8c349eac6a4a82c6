"""AdamW with the gradient clipped to norm 1, from torch and from hotops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import hotops

# Takes the model and AdamW's options.
MakeOptimizer = Callable[..., torch.optim.Optimizer]


def torch_adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    parameters = _trainable(model)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)

    optimizer = torch.optim.AdamW(parameters, fused=True, **options)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def hotops_adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return hotops.optim.AdamW(_trainable(model), max_grad_norm=1.0, **options)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
