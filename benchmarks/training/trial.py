"""One contender training one model, in a process of its own: Liger's patch is global."""

import dataclasses
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from common.kernel_profile import top_kernels
from common.timing import wall_time_us
from training.contenders import CONTENDERS
from training.models import Setup


@dataclasses.dataclass
class StepResult:
    step_ms: float
    peak_gib: float
    first_pass_seconds: float
    first_loss: float
    last_loss: float


class Trial:
    def __init__(self, setup: Setup, contender: str, device: str) -> None:
        self._device = device
        self._model = setup.build(device)
        shape = (setup.batch_size, setup.length)
        self._ids = torch.randint(self._model.config.vocab_size, shape, device=device)
        self._loss_of = CONTENDERS[contender](self._model, self._ids.numel())
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)

    def warm_up(self) -> None:
        """Runs one pass, which compiles what is needed, then frees everything but the weights."""
        start = time.perf_counter()
        self._first_loss = self._forward_and_backward().item()
        self._first_pass_seconds = time.perf_counter() - start
        self.release_memory()

    def measure(self) -> StepResult:
        on_gpu = self._device == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        step_us = wall_time_us(self._step, calls=3, rounds=3)
        return StepResult(
            step_ms=step_us / 1e3,
            peak_gib=torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0,
            first_pass_seconds=self._first_pass_seconds,
            first_loss=self._first_loss,
            last_loss=self._last_loss.item(),
        )

    def profile(self) -> str:
        return top_kernels(self._step, self._device)

    def release_memory(self) -> None:
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        torch.cuda.empty_cache()

    def _forward_and_backward(self) -> Tensor:
        with torch.autocast(self._device, torch.bfloat16):
            loss = self._loss_of(self._ids)
        loss.backward()
        return loss.detach()

    def _step(self) -> None:
        self._last_loss = self._forward_and_backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


class TrialProcess:
    """Runs a Trial's methods in another process, in the order in which they are asked for."""

    def __init__(self, *trial_arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._calls = [self._pool.submit(_create_trial, *trial_arguments)]

    def start(self, method: str) -> None:
        self._calls.append(self._pool.submit(_call_trial, method))

    def wait(self) -> Any:
        """The last call's result. Raises the error of the first call that failed."""
        return [call.result() for call in self._calls][-1]

    def close(self) -> None:
        self._pool.shutdown()


# The one Trial of a TrialProcess's worker.
_trial: Trial


def _create_trial(*arguments: Any) -> None:
    global _trial
    _trial = Trial(*arguments)


def _call_trial(method: str) -> Any:
    return getattr(_trial, method)()
