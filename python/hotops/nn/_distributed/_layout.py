"""Turns a call on DTensors into a call on each rank's local shards."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._private_api import is_strided_shard
from hotops.nn._distributed import any_dtensor

if TYPE_CHECKING:  # At run time, whoever made a DTensor has imported it.
    import torch.distributed.tensor


class Layout:
    """The placements of an op's result, whose shape is that of its broadcast `inputs`.

    Each mesh dim takes the placement of the first input that it shards on a dim outside
    `whole_dims`, or replicates if there is none. All dims here are negative, counted from the end.
    """

    def __init__(self, inputs: Sequence[Any], whole_dims: Collection[int] = ()) -> None:
        if not all(any_dtensor(tensor) for tensor in inputs):
            raise TypeError(
                "expected every input to be a DTensor when one argument is, but got "
                + " and ".join(type(tensor).__name__ for tensor in inputs)
            )
        self.mesh = inputs[0].device_mesh
        self.shape = inputs[0].shape
        for tensor in inputs[1:]:
            self._check_mesh(tensor)
            if tensor.shape != self.shape:
                self.shape = torch.broadcast_shapes(self.shape, tensor.shape)  # type: ignore[no-untyped-call]
        self.placements = [self._kept(inputs, whole_dims, i) for i in range(self.mesh.ndim)]

    def local(self, tensor: Any, shared_dims: Collection[int] = ()) -> Any:
        """This rank's shard of an optional operand. A plain tensor counts as replicated.

        The operand is not sharded along `shared_dims`, or where it broadcasts.
        """
        if tensor is None:
            return None
        if not any_dtensor(tensor):
            tensor = self.spread(tensor, [dist.tensor.Replicate()] * self.mesh.ndim)
        self._check_mesh(tensor)
        placements, gradient = [], []
        for placement in self.placements:
            dim = _sharded_dim(placement, len(self.shape))
            if dim is not None and dim not in shared_dims and self._spans(tensor, dim):
                placements.append(_moved(placement, tensor.dim() + dim))
                gradient.append(placements[-1])
            else:  # An operand that all shards use gets a partial gradient from each.
                placements.append(dist.tensor.Replicate())
                gradient.append(placement if dim is None else dist.tensor.Partial())
        if tuple(placements) != tensor.placements:
            tensor = tensor.redistribute(self.mesh, placements)
        return ToLocal.apply(tensor, gradient)  # type: ignore[no-untyped-call]

    def result(
        self, local: Tensor, shape: Sequence[int] | None = None, like: Tensor | None = None
    ) -> Tensor:
        """The DTensor of each rank's result: contiguous, or in the memory order of `like`."""
        shape = self.shape if shape is None else shape
        order = list(range(len(shape))) if like is None else _memory_order(like)
        return _joined(local, self.mesh, self.placements, shape, order)

    def spread(self, local: Tensor, placements: Sequence[Any]) -> "dist.tensor.DTensor":
        return dist.tensor.DTensor.from_local(local, self.mesh, placements)

    def shard_number(self) -> int:
        """The same on ranks that hold the same shard, and different on all others."""
        number = 0
        for i, placement in enumerate(self.placements):
            if not placement.is_replicate():
                number = number * self.mesh.size(i) + self.mesh.get_local_rank(i)
        return number

    def shard_end(self, dim: int) -> int:
        """The index after this rank's last along `dim`, which must have no strided shard."""
        start, size = 0, self.shape[dim]
        for i, placement in enumerate(self.placements):
            if _sharded_dim(placement, len(self.shape)) == dim:
                chunk = -(-size // self.mesh.size(i))
                before = min(chunk * self.mesh.get_local_rank(i), size)
                start, size = start + before, min(chunk, size - before)
        return start + size  # type: ignore[no-any-return]

    def _kept(self, inputs: Sequence[Any], whole_dims: Collection[int], mesh_dim: int) -> Any:
        for tensor in inputs:
            placement = tensor.placements[mesh_dim]
            dim = _sharded_dim(placement, tensor.dim())
            if dim is not None and dim not in whole_dims and self._spans(tensor, dim):
                return _moved(placement, len(self.shape) + dim)
        return dist.tensor.Replicate()

    def _spans(self, tensor: Tensor, dim: int) -> bool:
        """Whether the tensor is not broadcast along `dim`."""
        return -dim <= tensor.dim() and bool(tensor.shape[dim] == self.shape[dim])

    def _check_mesh(self, tensor: Any) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"expected DTensors on one mesh, but got {self.mesh} and {tensor.device_mesh}"
            )


class ToLocal(torch.autograd.Function):
    """`to_local`, but with the right strides for the gradient of uneven shards.

    torch infers them from each rank's shard, and then gathers a leaf's gradient to correct them.
    """

    @staticmethod
    def forward(context: Any, tensor: Any, gradient_placements: Sequence[Any]) -> Any:
        context.mesh, context.placements = tensor.device_mesh, gradient_placements
        context.shape, context.order = tensor.shape, _memory_order(tensor)
        local = tensor.to_local()
        return local.view_as(local)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _joined(
            gradient, context.mesh, context.placements, context.shape, context.order
        ), None


def as_meta(tensor: Tensor | None) -> Tensor | None:
    """A meta tensor of the global shape. Checking the arguments with it makes all ranks raise."""
    return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _memory_order(tensor: Tensor) -> list[int]:
    """The dims, outermost first."""
    dims = list(range(tensor.dim()))
    return dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim])


def _joined(
    local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int], order: list[int]
) -> Tensor:
    """The DTensor of these shards, laid out in `order`. A size of 0 or 1 hides a shard's order."""
    if order == sorted(order):
        local = local.contiguous()
    else:
        local = (
            local.permute(order).contiguous().permute([order.index(dim) for dim in sorted(order)])
        )
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * max(shape[dim], 1)
    return dist.tensor.DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def _sharded_dim(placement: Any, dims: int) -> int | None:
    if placement.is_replicate() or placement.is_partial():
        return None
    return int(placement.dim) % dims - dims


def _moved(shard: Any, dim: int) -> Any:
    if shard.dim == dim:
        return shard
    if is_strided_shard(shard):
        return type(shard)(dim, split_factor=shard.split_factor)
    return dist.tensor.Shard(dim)
