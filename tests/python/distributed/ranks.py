"""Runs a function on the ranks of a new process group, on loopback."""

import dataclasses
import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hotops

TIMEOUT_SECONDS = 600

# The ranks are forks of a server that has done the slow imports, and has not touched the GPU.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "hotops",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
    ]
)


@dataclasses.dataclass(frozen=True)
class World:
    size: int
    device: str = "cpu"
    backend: str = "gloo"

    def __str__(self):
        return f"{self.device}-{self.backend}-{self.size}"

    def run(self, function, *arguments):
        """Each rank's result of function(self, *arguments), with its tensors on the CPU."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            processes = [
                _CONTEXT.Process(target=_serve, args=(self, rank, folder, function, arguments))
                for rank in range(self.size)
            ]
            for process in processes:
                process.start()
            exit_codes = _finish(processes)
            errors = [path.read_text() for path in sorted(folder.glob("*.error"))]
            assert exit_codes == [0] * self.size, "\n".join([f"exit codes {exit_codes}", *errors])
            return [
                torch.load(folder / f"{rank}.result", "cpu", weights_only=False)
                for rank in range(self.size)
            ]


def _finish(processes):
    """Waits until all have ended, one has failed or the time is up. None marks one that hung."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(process.exitcode for process in processes):
        running = [process.sentinel for process in processes if process.is_alive()]
        if not running or not multiprocessing.connection.wait(running, deadline - time.monotonic()):
            break
    exit_codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return exit_codes


def _serve(world, rank, folder, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(
            world.backend,
            f"file://{folder / 'store'}",
            datetime.timedelta(seconds=TIMEOUT_SECONDS),
            world.size,
            rank,
        )
        torch.save(function(world, *arguments), folder / f"{rank}.result")
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)


_NEEDS_CUDA = pytest.mark.skipif(
    not (torch.cuda.device_count() and hotops.build_info()["cuda"]),
    reason="needs a GPU and a CUDA build",
)
_GPU_WORLDS = [World(1, "cuda", "nccl"), World(2, "cuda")]

each_world = pytest.mark.parametrize(
    "world",
    [World(2), World(3), *(pytest.param(world, marks=_NEEDS_CUDA) for world in _GPU_WORLDS)],
    ids=str,
)
