"""What a norm module would compute for one input, and the kernels that can compute it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.nn import functional
from hotops.nn._fast_path import autocast_dtype, fast_ops
from hotops.nn._sublayer import Norm


class NormCall(NamedTuple):
    shape: Sequence[int]
    weight: Tensor | None
    bias: Tensor | None
    subtract_mean: bool
    eps: Any  # None is allowed for an RMS norm.
    offset: float
    out_dtype: torch.dtype | None
    is_flat: bool = True  # The weight and bias have one entry a column, as the kernels need.

    def kernel_eps(self, dtype: torch.dtype) -> float:
        if self.eps is None:
            return torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        return self.eps  # type: ignore[no-any-return]

    def normalize(self, x: Tensor) -> Tensor:
        shape, weight, bias, subtract_mean, eps, offset, dtype, _ = self
        if subtract_mean:
            return functional.layer_norm(x, shape, weight, bias, eps, out_dtype=dtype)
        y: Tensor = fast_ops(x).rms_norm(x, functional._constant(shape), weight, eps, offset, dtype)
        return y

    def in_groups(self, x: Tensor, size: int) -> Tensor:
        """Normalises each `size` columns. ATen applies the parameters, which may then broadcast."""
        wide = torch.promote_types(x.dtype, torch.float32)
        bare = NormCall((size,), None, None, self.subtract_mean, self.eps, 0.0, wide)
        y = bare.normalize(torch.unflatten(x, -1, (-1, size))).flatten(-2)
        y = y if self.weight is None else y * (self.weight.to(wide) + self.offset)
        return (y if self.bias is None else y + self.bias).to(self.out_dtype)

    def fork(self, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        """The norm, and `x` for a residual add. The backward kernel sums both gradients of `x`."""
        shape, weight, bias, subtract_mean, _, offset, out_dtype, _ = self
        results: tuple[Tensor, Tensor] = fast_ops(x)._forking_norm(
            x,
            functional._constant(shape),
            weight,
            bias,
            subtract_mean,
            self.kernel_eps(x.dtype),
            offset,
            dtype or out_dtype,
        )
        return results

    def add(self, x: Tensor, residual: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        shape, weight, bias, subtract_mean, eps, offset, out_dtype, _ = self
        shape, dtype = functional._constant(shape), dtype or out_dtype
        results: tuple[Tensor, Tensor] = (
            fast_ops(x).add_layer_norm(x, residual, shape, weight, bias, eps, dtype)
            if subtract_mean
            else fast_ops(x).add_rms_norm(x, residual, shape, weight, eps, offset, dtype)
        )
        return results


def is_better_compiled(x: Tensor) -> bool:
    """Whether a norm of `x` has a cast after it, which the compiler can fuse only with its own."""
    return torch.compiler.is_compiling() and autocast_dtype(x) not in (None, x.dtype)


class NormRule(ABC):
    """The rule of a norm that can be fused with its neighbours."""

    @abstractmethod
    def call_for(self, norm: Any, x: Tensor, dtype: torch.dtype) -> NormCall | None:
        """For an input with the shape and device of `x`. None if no fused kernel fits."""

    def operands(self, norm: Any, x: Tensor, dtype: torch.dtype) -> Norm | None:
        """The same for `sublayer`, which gives the result the dtype of the matmuls that read it."""
        call = self.call_for(norm, x, dtype)
        if call is None or len(call.shape) != 1:
            return None
        if call.out_dtype not in (None, dtype) and autocast_dtype(x) is None:
            return None
        return call.weight, call.bias, call.subtract_mean, call.kernel_eps(dtype), call.offset
