"""Fills the peers' on-disk compiler caches in parallel, since compiling dominates a run."""

import gc
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from nn.cases import Case
from nn.trial import Trial

# What a worker holds on average: its CUDA context and one trial's tensors.
GPU_BYTES_PER_WORKER = 5 << 30


def precompile(entries: Sequence[tuple[Case, str]]) -> None:
    """Runs each (case, peer) once in another process."""
    jobs = {}
    for case, peer in entries:
        if function := {"compile": case.workload.eager, "liger": case.workload.liger}.get(peer):
            jobs[function, case.shape, case.dtype_name] = case, peer
    if not jobs:
        return
    _configure_inductor()
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = max(1, min(len(jobs), os.cpu_count() or 1, free_bytes // GPU_BYTES_PER_WORKER))
    print(f"Compiling {len(jobs)} peers' kernels in {workers} processes", flush=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_configure_inductor) as pool:
        # Errors are ignored here: the timed run hits the same error, and records it.
        for case, peer in jobs.values():
            pool.submit(_run_once, case, peer)


def _configure_inductor() -> None:
    from torch._inductor import config

    config.compile_threads = 1
    # The workers share the GPU, so their autotuning results are unreliable: don't cache them.
    config.autotune_local_cache = False


def _run_once(case: Case, peer: str) -> None:
    Trial(case, peer).backward()
    gc.collect()
    torch.cuda.empty_cache()
