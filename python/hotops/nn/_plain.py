"""Whether a call is plain enough for the ops that shorten torch's own backward pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def is_ordinary(tensor: Tensor) -> bool:
    """False for DTensors, quantised weights and the like, which know only torch's own ops."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
    )


def is_plain_training(x: Tensor) -> bool:
    """Not compiled, as the compiler fuses these steps itself, and with nobody watching them.

    A checkpoint must save the same tensors when it runs again, even if a hook has come or gone.
    """
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and torch.is_grad_enabled()
        and is_ordinary(x)
        and not torch.overrides.has_torch_function_unary(x)
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def are_trained(parameters: Iterable[Any]) -> bool:
    return all(is_ordinary(parameter) and parameter.requires_grad for parameter in parameters)
