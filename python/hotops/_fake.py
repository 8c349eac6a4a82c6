"""What the fake kernels of all domains share."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)

_Kernel = TypeVar("_Kernel")
# torch's decorator has no annotations, and would erase those of the kernels.
register_fake: Callable[[str], Callable[[_Kernel], _Kernel]] = torch.library.register_fake


def contiguous_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)
