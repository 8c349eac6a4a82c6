"""One contender on one workload at one shape: its calls, and the check of its results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nn_workloads import Function, Shape, Workload
from report import OURS

PEERS = ("eager", "compile", "liger")
# Five roundings to bfloat16.
TOLERANCE = 0.02


class WrongResultError(Exception):
    pass


class Trial:
    def __init__(self, workload: Workload, shape: Shape, contender: str) -> None:
        torch.manual_seed(0)
        self._workload = workload
        self._function = _function_of(workload, contender)
        self._pristine = workload.make_inputs(shape)
        self._inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in self._pristine]
        self._output = self.forward()
        if workload.loss_scale is None:
            self._upstream = torch.randn_like(self._output)
        else:
            self._upstream = torch.full_like(self._output, workload.loss_scale)

    def forward(self) -> Tensor:
        return self._function(*self._inputs)

    def prepare_backward(self) -> None:
        # A new graph each time: retain_graph would stop torch.compile from reusing its buffers.
        self._output = self.forward()

    def backward(self) -> tuple[Tensor, ...]:
        return _gradients(self._output, self._inputs, self._upstream)

    def forward_and_backward(self) -> tuple[Tensor, ...]:
        return _gradients(self.forward(), self._inputs, self._upstream)

    def refill(self) -> None:
        """Restores the first input, which a loss may have overwritten."""
        self._inputs[0].detach().copy_(self._pristine[0])

    def check(self) -> None:
        """Raises WrongResultError unless the output and gradients match eager's in float32."""
        self.refill()
        self.prepare_backward()
        results = (self._output.detach().clone(), *self.backward())

        reference_for = self._workload.reference_for
        reference = reference_for(results[0]) if reference_for else self._workload.eager
        inputs = [
            x.float().requires_grad_() if x.is_floating_point() else x for x in self._pristine
        ]
        output = reference(*inputs)
        expected = (output.detach(), *_gradients(output, inputs, self._upstream.float()))

        errors = [_relative_error(*pair) for pair in zip(results, expected, strict=True)]
        if not all(error < TOLERANCE for error in errors):
            listed = ", ".join(f"{error:.2g}" for error in errors)
            raise WrongResultError(f"the output and the gradients are off by {listed}")


def _function_of(workload: Workload, contender: str) -> Function:
    if contender == "compile":
        torch.compiler.reset()
        return torch.compile(workload.eager, fullgraph=True, dynamic=False)
    return {OURS: workload.ours, "eager": workload.eager, "liger": workload.liger}[contender]


def _gradients(output: Tensor, inputs: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The error of the whole tensor or of its worst row, so that one bad row can't hide."""
    errors = torch.atleast_2d(actual - expected).norm(dim=-1)
    sizes = torch.atleast_2d(expected).norm(dim=-1)
    return torch.maximum(errors.norm() / sizes.norm(), errors.max() / sizes.max()).item()
