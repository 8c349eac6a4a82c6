"""Runs each contender in a process of its own, since Liger's patch is global."""

import gc
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from common.records import Failure
from training.summary import EAGER, LIGER
from training.trial import StepResult, Trial
from training.workloads import Workload

# Each holds up to 8 GB of GPU memory.
PRECOMPILING_PROCESSES = 8


def process_pool(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


class Workers:
    """The processes serve one workload after another, because each takes seconds to start."""

    def __init__(self, contenders: Iterable[str], device: str) -> None:
        self._device = device
        self._pools = {name: self._start() for name in contenders}
        self._running: list[str] = []
        self._failures: dict[str, Failure] = {}

    def warm_up(self, workload: Workload, contenders: Sequence[str]) -> None:
        self._running, self._failures = list(contenders), {}
        self._at_once(contenders, _create_trial, workload, self._device)
        # Eager has nothing to compile, and its logits would take the others' memory.
        self._at_once([name for name in contenders if name != EAGER], _call_trial, "warm_up")

    def measure(self, rounds: int) -> dict[str, StepResult | Failure]:
        """The contenders take turns, in an order that reverses, so that heat affects all alike."""
        order = list(self._running)
        for index in range(rounds):
            for name in reversed(order) if index % 2 else order:
                self._at_once([name], _call_trial, "take_turn", index == rounds - 1)
        return self._at_once(order, _call_trial, "result") | self._failures

    def host_costs(self, contender: str) -> str:
        return self._at_once([contender], _call_trial, "host_costs").get(contender, "")

    def free_memory(self) -> None:
        self._at_once(self._running, _delete_trial)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> ProcessPoolExecutor:
        pool = process_pool(1)
        pool.submit(_start_up, self._device)
        return pool

    def _at_once(
        self, contenders: Iterable[str], function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """A contender that fails drops out of this workload, and gets a new process."""
        names = [name for name in contenders if name in self._running]
        calls = {name: self._pools[name].submit(function, name, *arguments) for name in names}
        results = {}
        for name, call in calls.items():
            try:
                results[name] = call.result()
            except Exception as error:
                # The cause is the other process's traceback.
                print(f"{name} failed: {str(error.__cause__ or error)[-2000:]}", flush=True)
                self._failures[name] = Failure.of(error)
                self._running.remove(name)
                self._pools[name].shutdown()
                self._pools[name] = self._start()
                # Otherwise it would start while another contender is timed.
                self._pools[name].submit(os.getpid).result()
        return results


def precompile_liger(workloads: Sequence[Workload], device: str) -> ProcessPoolExecutor:
    """Starts to fill Triton's cache on disk for all workloads. Shut the pool down to wait."""
    pool = process_pool(min(len(workloads), PRECOMPILING_PROCESSES))
    for workload in workloads:
        # Errors are ignored here: the timed run hits the same error, and records it.
        pool.submit(_precompile, workload.with_one_layer(), device)
    return pool


# The one Trial of a worker.
_trials: dict[str, Trial] = {}


def _start_up(device: str) -> None:
    for module in "transformers.modeling_utils", "transformers.models.auto.modeling_auto", "peft":
        importlib.import_module(module)
    # Loads the GPU's libraries while Liger's kernels compile.
    x = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(x @ x, x, x).sum().backward()
    # Collecting garbage then takes milliseconds, as it skips the imported modules.
    gc.freeze()


def _create_trial(contender: str, workload: Workload, device: str) -> None:
    _trials[contender] = Trial(workload, contender, device)


def _call_trial(contender: str, method: str, *arguments: object) -> Any:
    return getattr(_trials[contender], method)(*arguments)


def _delete_trial(contender: str) -> None:
    del _trials[contender]
    gc.collect()
    torch.cuda.empty_cache()


def _precompile(workload: Workload, device: str) -> None:
    _create_trial(LIGER, workload, device)
    _call_trial(LIGER, "warm_up")
    _delete_trial(LIGER)
