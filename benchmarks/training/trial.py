"""One contender training one model."""

import contextlib
import dataclasses
import statistics

import torch
from torch import Tensor

from common.kernel_profile import Cost, Profile, top_functions, top_kernels
from common.timing import consecutive_times_us
from training.contenders import CONTENDERS
from training.workloads import Workload

# At a higher rate the model learns the batch by heart, and its gradients vanish.
LEARNING_RATE = 2e-5


@dataclasses.dataclass
class StepResult:
    times_ms: list[float]
    peak_gib: float
    first_loss: float
    last_loss: float
    kernels: list[Cost]

    @property
    def step_ms(self) -> float:
        return statistics.median(self.times_ms)


class Trial:
    """Between calls it holds only the weights, which leaves the GPU's memory to the others."""

    def __init__(self, workload: Workload, contender: str, device: str) -> None:
        self._workload, self._contender, self._device = workload, CONTENDERS[contender], device
        self._model = workload.model.build(device)
        self._loss = self._contender.prepare(self._model, workload.batch(device), workload)
        self._losses: list[Tensor] = []
        self._times_us: list[float] = []
        self._peak_bytes = 0

    def warm_up(self) -> None:
        """Compiles what a pass needs, and leaves the weights as they are."""
        # All contenders do this at once, so memory may run out, in torch or in a library under it.
        # The first turn then does the rest, and raises any error that has another cause.
        with contextlib.suppress(RuntimeError):
            self._forward_and_backward()
        self._model.zero_grad()
        torch.cuda.empty_cache()

    def take_turn(self, last: bool) -> None:
        on_gpu = self._device == "cuda"
        self._start_turn()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        steps = self._workload.steps_per_turn
        self._times_us += consecutive_times_us(self._step, self._device, steps)
        if on_gpu:
            self._peak_bytes = max(self._peak_bytes, torch.cuda.max_memory_allocated())
        if last:
            # Straight after the timed steps, so that the GPU's clock is the same.
            self._profile = Profile(self._step, self._device)
        self._end_turn()

    def result(self) -> StepResult:
        return StepResult(
            times_ms=[time / 1e3 for time in self._times_us],
            peak_gib=self._peak_bytes / 2**30,
            first_loss=self._losses[0].item(),
            last_loss=self._losses[-1].item(),
            kernels=self._profile.costs(),
        )

    def host_costs(self) -> str:
        self._start_turn()
        ops, functions = top_kernels(self._step, "cpu"), top_functions(self._step)
        self._end_turn()
        return f"on the host, by op:\n{ops}\non the host, by function:\n{functions}"

    def _start_turn(self) -> None:
        self._optimizer = self._contender.optimizer(self._model, lr=LEARNING_RATE)
        self._step()  # Allocates the memory.

    def _end_turn(self) -> None:
        self._optimizer.state.clear()
        del self._optimizer
        torch.cuda.empty_cache()

    def _forward_and_backward(self) -> Tensor:
        with torch.autocast(self._device, torch.bfloat16):
            loss = self._loss()
        loss.backward()
        return loss.detach()

    def _step(self) -> None:
        self._losses.append(self._forward_and_backward())
        self._optimizer.step()
        self._optimizer.zero_grad()
