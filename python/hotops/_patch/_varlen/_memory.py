"""Keeps torch's cache of GPU memory from growing as token counts vary."""

import torch

_SLACK = 1.25  # How much memory may be reserved, as a multiple of the most that has been in use.
_largest_counts: dict[torch.device, int] = {}


def release_outgrown_memory(count: int, device: torch.device) -> None:
    """A batch with more tokens than any before needs new blocks, and the old ones would stay.

    Such batches soon become rare, so the cost of allocating anew does not matter.
    """
    if count <= _largest_counts.setdefault(device, count):
        return
    _largest_counts[device] = count
    if torch.cuda.memory_reserved(device) > _SLACK * torch.cuda.max_memory_allocated(device):
        torch.cuda.empty_cache()
