"""Makes the ranks of a process group fail together, where one would leave the others waiting."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


def gathered(value: _Value, group: "dist.ProcessGroup | None") -> list[_Value]:
    """Each rank's small, picklable value. Without a group, this process is the only rank."""
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def failing_together(group: "dist.ProcessGroup | None") -> Iterator[None]:
    """If the body raises on any rank, all raise. The body must hold no collective call."""
    try:
        yield
    except Exception as error:
        gathered(f"{type(error).__name__}: {error}", group)
        raise
    for rank, failure in enumerate(gathered(None, group)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} failed with {failure}")


def check_agreement(group: "dist.ProcessGroup | None", **settings: object) -> None:
    """Raises on every rank unless all have equal settings."""
    first, *others = gathered(settings, group)
    for rank, theirs in enumerate(others, 1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name)!r}, "
                    f"but rank {rank} has {theirs.get(name)!r}"
                )


@contextlib.contextmanager
def torchrun_group(*, on_gpu: bool) -> Iterator["dist.ProcessGroup | None"]:
    """The group of a job that torchrun has launched, with this rank's GPU current. Else None."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    backend = "gloo"
    if on_gpu:
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        # NCCL refuses two ranks on one GPU.
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
