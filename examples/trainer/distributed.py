"""What the trainer needs to run under torchrun. A `group` of None is a single process."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"


class OtherRankError(RuntimeError):
    """This rank stops because another has failed."""


@contextlib.contextmanager
def process_group(device: str) -> Iterator[Group]:
    """Joins the job, if torchrun has launched one, and makes this rank's GPU the current one."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    # NCCL refuses two ranks on one GPU.
    has_own_gpu = (
        device == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    )
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
        # gloo's threads can't be joined, and need the GIL to free the last call's tensors. One that
        # asks for it while Python is exiting aborts the process.
        time.sleep(0.2)


def all_gather(value: object, group: Group) -> list[Any]:
    if group is None:
        return [value]
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block raises on one rank, all raise. It must make no collective calls itself."""
    try:
        yield
    except Exception as error:
        all_gather(f"{type(error).__name__}: {error}", group)
        raise
    for rank, failure in enumerate(all_gather(None, group)):
        if failure is not None:
            raise OtherRankError(f"rank {rank} failed with {failure}")


def check_agreement(group: Group, settings: dict[str, object]) -> None:
    everyones = all_gather(settings, group)
    for name in settings:
        values = [theirs[name] for theirs in everyones]
        if any(value != values[0] for value in values):
            raise ValueError(f"the ranks disagree on {name}: they have {values}")
