"""The ops on DTensors. torch.distributed.tensor is slow to import, so it is imported lazily."""

import sys

from torch import Tensor
from torch.nn import Parameter


def any_dtensor(*tensors: object) -> bool:
    """Whether one of the arguments is a DTensor. None exists before torch imports the class."""
    for tensor in tensors:
        kind = type(tensor)
        if kind is Tensor or kind is Parameter or tensor is None:
            continue
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor import DTensor

            if isinstance(tensor, DTensor):
                return True
    return False
