"""Joins the process group of a job that torchrun has launched."""

import contextlib
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist


@contextlib.contextmanager
def torchrun_group(*, on_gpu: bool) -> Iterator["dist.ProcessGroup | None"]:
    """Yields the job's process group and selects this rank's GPU. Without torchrun, yields None."""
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
        # gloo's threads can't be joined, and need the GIL to free the last call's tensors. One that
        # asks for it while Python is exiting aborts the process.
        time.sleep(0.2)
