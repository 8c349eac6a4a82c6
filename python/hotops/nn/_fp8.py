"""A linear layer whose three matmuls run in FP8. See core/nn/fp8.h for the recipe."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hotops import _C
from hotops.nn._fast_path import is_ordinary

_MIN_CAPABILITY = 8, 9


def fp8_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False
) -> Tensor:
    if not (is_ordinary(input) and is_ordinary(weight) and (bias is None or is_ordinary(bias))):
        return nn.functional.linear(input, weight.t() if transposed else weight, bias)
    output: Tensor = torch.ops.hotops._fp8_linear.default(input, weight, bias, transposed)
    return output


def set_fp8_weight_cache(enabled: bool) -> None:
    """Whether FP8 layers keep their quantised weights, as they do by default, in this process.

    `False` frees one byte for each weight. Every pass then quantises them, to the same bits.
    """
    _C.set_fp8_weight_cache(enabled)


def check_fp8_devices(parameters: Iterable[Tensor]) -> None:
    """The ops check too, for parameters that move to a GPU later."""
    for device in {each.device for each in parameters if each.is_cuda}:
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _MIN_CAPABILITY:
            raise RuntimeError(
                "fp8=True needs a GPU of compute capability 8.9 or newer, "
                f"but {device} has {major}.{minor}"
            )
