"""The two cross-entropies of DTensors: which part of each argument a rank works on.

A plain tensor among the arguments is the whole tensor, the same on every rank.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hotops.nn._distributed._layout import ToLocal
from hotops.nn._distributed._loss_agreement import check_together
from hotops.nn._distributed._loss_autograd import ClassShard, OpOptions, SumOverRanks, TokenLosses

_Function = TypeVar("_Function")


def _uncompiled(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Options(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def for_ops(self) -> OpOptions:
        """The ops give a loss for each token, whatever the reduction."""
        return 0, self.ignore_index, self.label_smoothing, self.z_loss, self.softcap or 0.0


@_uncompiled
def cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    op = "cross_entropy"
    tensors = {"input": input, "target": target, "weight": weight}
    anchor = _first_dtensor(tensors)
    mesh = anchor.device_mesh
    class_dim = min(1, input.dim() - 1)

    def checked_classes() -> int:
        _expect(op, input.dim() >= 1, "an input with a class dim", "a scalar")
        _check_sharding(op, "input", input, range(input.dim()))
        tokens = input.shape[:class_dim] + input.shape[class_dim + 1 :]
        return _check_shared(op, anchor, tensors, options, tokens, input.shape[class_dim])

    check_together(op, anchor, {**tensors, **options._asdict()}, checked_classes)
    placements = _placements(input, mesh)
    dims = [_sharded_dim(placement) for placement in placements]
    by_token = [
        Replicate() if dim is None or dim == class_dim else Shard(max(dim - 1, 0)) for dim in dims
    ]
    shard = _class_shard(mesh, [dim == class_dim for dim in dims], input.shape[class_dim])
    local = _part(input, mesh, placements).movedim(class_dim, -1)
    labels, weights = _labels(target, weight, input.shape[class_dim], local, mesh, by_token)
    losses, token_weights = TokenLosses.apply(  # type: ignore[no-untyped-call]
        local.reshape(len(labels), shard.count),
        None,
        None,
        labels,
        weights,
        shard,
        options.for_ops(),
    )
    losses = losses.view(local.shape[:-1])
    return _result(losses, token_weights, input, target, mesh, by_token, options)


@_uncompiled
def linear_cross_entropy(
    input: Tensor,
    head: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    options: Options,
    out_dtype: torch.dtype | None,
) -> Tensor:
    op = "linear_cross_entropy"
    tensors = {
        "linear_weight": head,
        "input": input,
        "linear_bias": bias,
        "target": target,
        "weight": weight,
    }
    anchor = _first_dtensor(tensors)
    mesh = anchor.device_mesh

    def checked_classes() -> int:
        _expect(
            op,
            input.dim() >= 1 and head.dim() == 2 and input.shape[-1] == head.shape[1],
            "an input of shape [..., features] and a linear_weight of shape [classes, features]",
            f"{list(input.shape)} and {list(head.shape)}",
        )
        floats = out_dtype is None or out_dtype.is_floating_point
        _expect(op, floats, "a floating-point out_dtype", out_dtype)
        _check_sharding(op, "linear_weight", head, [0])
        return _check_shared(op, anchor, tensors, options, input.shape[:-1], head.shape[0])

    check_together(op, anchor, {**tensors, **options._asdict()}, checked_classes)
    by_class = _placements(head, mesh)
    # The ranks that divide the classes each need all of their tokens.
    by_token = [
        tokens
        if classes.is_replicate() and _sharded_dim(tokens) in range(input.dim() - 1)
        else Replicate()
        for tokens, classes in zip(_placements(input, mesh), by_class, strict=True)
    ]
    partial = [
        classes if tokens.is_replicate() else Partial()
        for tokens, classes in zip(by_token, by_class, strict=True)
    ]
    shard = _class_shard(mesh, [classes.is_shard() for classes in by_class], head.shape[0])
    local = _part(input, mesh, by_token)
    if _autocasts(local):
        local = local.to(torch.get_autocast_dtype(local.device.type))
    labels, weights = _labels(target, weight, head.shape[0], local, mesh, by_token)
    losses, token_weights = TokenLosses.apply(  # type: ignore[no-untyped-call]
        local.reshape(len(labels), local.shape[-1]),
        _part(head, mesh, by_class, partial),
        None if bias is None else _part(bias, mesh, by_class, partial),
        labels,
        weights,
        shard,
        options.for_ops(),
    )
    losses = losses.view(local.shape[:-1])
    return _result(losses, token_weights, input, target, mesh, by_token, options, out_dtype)


def _expect(op: str, holds: bool, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{op}: expected {expected}, but got {got}")


def _check_sharding(op: str, name: str, tensor: Tensor, dims: Sequence[int]) -> None:
    if not isinstance(tensor, DTensor):
        return
    known = all(each.is_replicate() or _sharded_dim(each) in dims for each in tensor.placements)
    _expect(op, known, f"{name} to be replicated or sharded on {list(dims)}", tensor.placements)
    shape = [
        _class_shard(
            tensor.device_mesh, [each.is_shard(dim) for each in tensor.placements], size
        ).count
        for dim, size in enumerate(tensor.shape)
    ]
    local = list(tensor.to_local().shape)
    _expect(op, local == shape, f"this rank's part of {name} to have shape {shape}", local)


def _check_shared(
    op: str,
    anchor: DTensor,
    tensors: dict[str, Tensor | None],
    options: Options,
    tokens: torch.Size,
    classes: int,
) -> int:
    # The single-process op validates the options.
    no_logits = torch.empty(0, 1, dtype=torch.float32, device="cpu")
    torch.ops.hotops.cross_entropy(no_logits, no_logits[:, 0].long(), None, *options)
    _expect(op, classes >= 1, "at least one class", classes)
    shapes = {"target": list(tokens), "weight": [classes], "linear_bias": [classes]}
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if name == "target":
            indices = not (tensor.is_floating_point() or tensor.is_complex())
            wanted = "a target of class indices beside DTensors"
            _expect(op, indices and tensor.dtype != torch.bool, wanted, tensor.dtype)
        else:
            _expect(op, tensor.is_floating_point(), f"a floating-point {name}", tensor.dtype)
        if name == "weight":
            constant = not (tensor.requires_grad and torch.is_grad_enabled())
            _expect(op, constant, "a constant weight beside DTensors", "one that requires grad")
        shape = list(tensor.shape)
        _expect(op, shapes.get(name, shape) == shape, f"{name} of shape {shapes.get(name)}", shape)
        _expect(op, tensor.device == anchor.device, f"{name} on {anchor.device}", tensor.device)
        if isinstance(tensor, DTensor):
            mesh = anchor.device_mesh
            _expect(op, tensor.device_mesh == mesh, f"{name} on {mesh}", tensor.device_mesh)
    return classes


def _first_dtensor(tensors: dict[str, Tensor | None]) -> DTensor:
    return next(tensor for tensor in tensors.values() if isinstance(tensor, DTensor))


def _sharded_dim(placement: Placement) -> int | None:
    """None also for a strided shard, which some versions of torch derive from Shard."""
    return placement.dim if type(placement) is Shard else None


def _placements(tensor: Tensor, mesh: DeviceMesh) -> Sequence[Placement]:
    return tensor.placements if isinstance(tensor, DTensor) else [Replicate()] * mesh.ndim


def _contiguous_stride(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _part(
    tensor: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    grad_placements: Sequence[Placement] | None = None,
) -> Tensor:
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, _placements(tensor, mesh))
    placed = tensor.redistribute(mesh, placements)
    part: Tensor = ToLocal.apply(placed, grad_placements or placements)  # type: ignore[no-untyped-call]
    return part


def _class_shard(mesh: DeviceMesh, divides: Sequence[bool], classes: int) -> ClassShard:
    """This rank's range. Each mesh dimension that `divides` cuts it as `torch.chunk` does."""
    first, count = 0, classes
    dims = [dim for dim in range(mesh.ndim) if divides[dim]]
    for dim in dims:
        step = -(-count // mesh.size(dim))
        start = min(step * mesh.get_local_rank(dim), count)
        first, count = first + start, min(step, count - start)
    return ClassShard(first, count, [mesh.get_group(dim) for dim in dims])


def _autocasts(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64


def _labels(
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    local: Tensor,
    mesh: DeviceMesh,
    by_token: Sequence[Placement],
) -> tuple[Tensor, Tensor]:
    """The targets of this rank's tokens, and the weights of all classes."""
    wide = torch.promote_types(local.dtype, torch.float32)
    if weight is None:
        weight = local.new_ones(classes, dtype=wide)
    elif isinstance(weight, DTensor):
        weight = weight.full_tensor()
    return _part(target, mesh, by_token).flatten().long(), weight.to(wide)


def _result(
    losses: Tensor,
    token_weights: Tensor,
    input: Tensor,
    target: Tensor,
    mesh: DeviceMesh,
    by_token: Sequence[Placement],
    options: Options,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """This rank's tokens' losses as the caller gets them: a DTensor if the input is one."""
    loss, placements, shape = losses, by_token, target.shape
    if options.reduction != "none":
        groups = [mesh.get_group(dim) for dim, tokens in enumerate(by_token) if tokens.is_shard()]
        ours = torch.stack([losses.sum(), token_weights.sum()])
        total, weight = SumOverRanks.apply(ours, groups)  # type: ignore[no-untyped-call]
        loss = total.clone() if options.reduction == "sum" else total / weight.detach()
        placements, shape = [Replicate()] * mesh.ndim, torch.Size()
    loss = loss.to(out_dtype or (loss if _autocasts(input) else input).dtype)
    if not isinstance(input, DTensor):
        return loss
    return DTensor.from_local(loss, mesh, placements, shape=shape, stride=_contiguous_stride(shape))
