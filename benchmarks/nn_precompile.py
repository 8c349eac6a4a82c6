"""Fills the peers' on-disk compiler caches in parallel, since compiling dominates a run."""

import gc
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from nn_trial import Trial
from nn_workloads import WORKLOADS, Shape, Workload

# What a worker holds on average: its context and one trial's tensors.
GPU_BYTES_PER_WORKER = 5 << 30


def precompile(cases: Sequence[tuple[Workload, Shape, str]]) -> None:
    """Runs each (workload, shape, peer) once in another process."""
    jobs = {
        (workload.liger if peer == "liger" else workload.eager, peer, shape): workload.name
        for workload, shape, peer in cases
        if peer in ("compile", "liger")
    }
    if not jobs:
        return
    _configure_inductor()
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = max(1, min(len(jobs), os.cpu_count() or 1, free_bytes // GPU_BYTES_PER_WORKER))
    print(f"Compiling {len(jobs)} peers' kernels in {workers} processes", flush=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_configure_inductor) as pool:
        # A job that fails leaves a cold cache. The timed run meets its error again and records it.
        for (_, peer, shape), name in jobs.items():
            pool.submit(_run_once, name, shape, peer)


def _configure_inductor() -> None:
    from torch._inductor import config

    config.compile_threads = 1
    # The workers share the GPU, so the launch shapes that they find fastest must not be kept.
    config.autotune_local_cache = False


def _run_once(name: str, shape: Shape, peer: str) -> None:
    Trial(WORKLOADS[name], shape, peer).backward()
    gc.collect()
    torch.cuda.empty_cache()
