"""Makes a sharded loss fail on every rank of its mesh or on none, without waiting for a GPU."""

import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from hotops._lockstep import gathered
from hotops._private_api import assert_async

_FAULTS = (
    (RuntimeError, "another rank refused its arguments"),
    (ValueError, "the ranks disagree on shapes, dtypes, placements or options"),
    (IndexError, "a target is out of range on some rank"),
    (ValueError, "the ranks' copies of the target or of the class weights differ"),
)


def check_together(
    op: str, anchor: DTensor, arguments: dict[str, object], checked_classes: Callable[[], int]
) -> None:
    """`checked_classes` raises if this rank's arguments are bad, or gives the number of classes.

    This all-reduce has a fixed size, so unlike the loss's own it can't hang if the ranks disagree.
    """
    mesh, device = anchor.device_mesh, anchor.device
    settings = {name: _described(value) for name, value in arguments.items()}
    # Use `fill_` for Python numbers, because a copy to the GPU would synchronize.
    faults = torch.zeros(len(_FAULTS), dtype=torch.int64, device=device)
    digests = faults.new_zeros(mesh.ndim, 2)
    digests[:, 0].fill_(zlib.crc32(repr(settings).encode()))
    failure = None
    try:
        classes = checked_classes()
    except Exception as error:
        failure = error
        faults[0].fill_(1)
    else:
        target = _local(arguments["target"]).long()
        outside = (target < 0) | (target >= classes)
        faults[2] = (outside & (target != arguments["ignore_index"])).any()
        _add_checksum(digests[:, 1], arguments["target"], target)
        if (weight := arguments["weight"]) is not None:
            _add_checksum(digests[:, 1], weight, _local(weight).float().view(torch.int32))

    for group, ours in zip(mesh.get_all_groups(), digests, strict=True):
        message = torch.cat([faults, ours, -ours])
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
        faults, highest, negated_lowest = torch.split(message, [len(_FAULTS), 2, 2])
        faults[1::2] += highest != -negated_lowest

    if device.type == "cpu" and faults.any():
        reports = [(dist.get_rank(), str(failure) if failure else None, settings)]
        for group in mesh.get_all_groups():
            reports = [report for theirs in gathered(reports, group) for report in theirs]
        kind, fault = _FAULTS[int(faults.nonzero()[0])]
        raise failure or kind(f"{op}: {fault}{_details(reports)}")
    if failure:
        raise failure
    if device.type != "cpu":
        for absent, (_, fault) in zip(faults == 0, _FAULTS, strict=True):
            assert_async(absent, f"hotops {op}: {fault}")


def _described(value: object) -> object:
    if not isinstance(value, Tensor):
        return float(value) if isinstance(value, int) else value
    wants_gradient = value.requires_grad and torch.is_grad_enabled()
    placements = value.placements if isinstance(value, DTensor) else "plain"
    return f"{list(value.shape)} {value.dtype} {placements} requires_grad={wants_gradient}"


def _local(tensor: object) -> Tensor:
    assert isinstance(tensor, Tensor)
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _add_checksum(checksums: Tensor, tensor: object, integers: Tensor) -> None:
    """Adds to the checksum of each mesh dimension along which `tensor` should be the same."""
    positions = torch.arange(1, integers.numel() + 1, device=integers.device)
    checksum = (integers.flatten() * positions).sum()
    for dim, total in enumerate(checksums):
        if not isinstance(tensor, DTensor) or tensor.placements[dim].is_replicate():
            total += checksum


def _details(reports: list[tuple[int, str | None, dict[str, object]]]) -> str:
    for rank, failure, _ in reports:
        if failure:
            return f": rank {rank} failed with {failure}"
    first_rank, _, first = reports[0]
    for rank, _, settings in reports:
        for name, value in settings.items():
            if value != first.get(name):
                return (
                    f": {name} is {first.get(name)} on rank {first_rank}, "
                    f"but {value} on rank {rank}"
                )
    return ""
