"""Where a call computes, and within what limits."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from hotops import _build_facts
from hotops._arguments import checked_int
from hotops._rebuild import rebuild_command
from hotops.pq._io.source import Source

Device: TypeAlias = str | torch.device

_CPU_BUDGET = 2 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.8


@dataclass(frozen=True)
class Run:
    device: torch.device
    budget: int
    batch_size: int
    verbose: bool

    @property
    def chunk_budget(self) -> int:
        return self.budget // 4

    @property
    def index_budget(self) -> int:
        return self.budget // 4

    @property
    def histogram_budget(self) -> int:
        # The last eighth is for the tables, the centres and the allocator's rounding.
        return self.budget * 3 // 8


def plan_run(
    source: Source, device: Device, memory_budget: int | None, batch_size: int, verbose: int
) -> Run:
    chosen = _chosen_device(device, source.device)
    if memory_budget is None:
        memory_budget = _default_budget(chosen)
    return Run(
        chosen,
        checked_int("memory_budget", memory_budget, 1),
        checked_int("batch_size", batch_size, 0),
        bool(verbose),
    )


def has_gpu() -> bool:
    return bool(_build_facts.CUDA) and torch.cuda.is_available()


def _chosen_device(device: Device, home: torch.device) -> torch.device:
    if device == "auto":
        device = "gpu" if has_gpu() or home.type == "cuda" else "cpu"
    if device == "gpu":
        device = home if home.type == "cuda" else "cuda"
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(
            f"expected device to be 'auto', 'cpu', 'gpu' or a CUDA device, but got {device!r}"
        )
    chosen = torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError("a GPU was asked for, but torch finds no CUDA device")
    if not _build_facts.CUDA:
        raise RuntimeError(
            "a GPU was asked for, but this hotops was built without CUDA. With nvcc on PATH, "
            f"rebuild it: HOTOPS_CUDA=ON {rebuild_command()}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def _default_budget(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((free + cached) * _SHARE_OF_FREE_GPU_MEMORY)
