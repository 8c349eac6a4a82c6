"""The private names of torch and transformers that this package relies on."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch

DispatchMode: Any = _python_dispatch.TorchDispatchMode


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,
    longest: int,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """Causal attention on [rows, tokens, heads, size], or with `bounds` on [tokens, heads, size].

    `torch.nn.attention.varlen` has no dropout, and takes several times the host time.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        *(query, key, value, bounds, bounds, longest, longest, dropout, True, False),
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]
    return output


def own_hooks(module: nn.Module) -> list[Any]:
    """The module's forward and backward hooks, and their pre-hooks."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if not (before or after or module._backward_hooks or module._backward_pre_hooks):
        return []
    tables = before, after, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_compiled_module(module: nn.Module) -> bool:
    """Whether it is the result of `torch.compile`, or has had its `compile` called."""
    return "_compiled_call_impl" in module.__dict__ or "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made it."""
    return "_is_replica" in module.__dict__
