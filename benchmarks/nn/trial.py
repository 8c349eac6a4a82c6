"""One contender on one case: its calls, and the check of its results."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from common.records import OURS
from nn.cases import Case
from nn.workloads import Function, Result, Workload

PEERS = ("eager", "compile", "liger", "trl")
TUNED_LIGER = "liger-tuned"
# The error of five roundings to bfloat16.
TOLERANCE = 0.02
# As in training: without it, the gradient of a mean over many tokens underflows.
FLOAT16_LOSS_SCALE = 2**15


class WrongResultError(Exception):
    pass


class Trial:
    def __init__(self, case: Case, contender: str) -> None:
        torch.manual_seed(0)
        self._workload = workload = case.workload
        self._function = _function_of(workload, contender)
        self._original_inputs = case.make_inputs()
        self._inputs = _as_leaves([x.clone() for x in self._original_inputs], workload)
        self._outputs = _as_tuple(self.forward())
        scale = workload.loss_scale
        if scale is not None and case.dtype == torch.float16:
            scale *= FLOAT16_LOSS_SCALE
        self._original_upstream = [
            torch.randn_like(y) if scale is None else torch.full_like(y, scale)
            for y in self._outputs
        ]
        self._upstream = [gradient.clone() for gradient in self._original_upstream]

    def forward(self) -> Result:
        return self._function(*self._inputs)

    def prepare_backward(self) -> None:
        self.restore_inputs()
        # A new graph each time: retain_graph would stop torch.compile from reusing its buffers.
        self._outputs = _as_tuple(self.forward())

    def backward(self) -> tuple[Tensor, ...]:
        return _gradients(self._outputs, self._inputs, self._upstream)

    def forward_and_backward(self) -> tuple[Tensor, ...]:
        return _gradients(self.forward(), self._inputs, self._upstream)

    def restore_inputs(self) -> None:
        """Restores the inputs and the upstream gradients, which a contender may overwrite."""
        originals = self._original_inputs + self._original_upstream
        for tensor, values in zip(self._inputs + self._upstream, originals, strict=True):
            tensor.detach().copy_(values)

    def check(self) -> None:
        """Raises WrongResultError unless the outputs and gradients match eager's in float32."""
        self.prepare_backward()
        results = (*(y.detach().clone() for y in self._outputs), *self.backward())

        reference_for = self._workload.reference_for
        reference = reference_for(results[0]) if reference_for else self._workload.eager
        inputs = _as_leaves(_upcast(self._original_inputs), self._workload)
        with _tf32_matmuls():
            outputs = _as_tuple(reference(*inputs))
            gradients = _gradients(outputs, inputs, _upcast(self._original_upstream))
        expected = (*(y.detach() for y in outputs), *gradients)

        errors = [_relative_error(*pair) for pair in zip(results, expected, strict=True)]
        if not all(error < TOLERANCE for error in errors):
            listed = ", ".join(f"{error:.2g}" for error in errors)
            raise WrongResultError(f"the outputs and the gradients are off by {listed}")


def contenders_of(workload: Workload, peers: Sequence[str]) -> list[str]:
    wanted = [OURS, *peers, *([TUNED_LIGER] if "liger" in peers else [])]
    return [name for name in wanted if _uncompiled_functions(workload)[name]]


def _uncompiled_functions(workload: Workload) -> dict[str, Function | None]:
    return {
        OURS: workload.ours,
        "eager": workload.eager,
        "compile": workload.eager,
        "liger": workload.liger,
        TUNED_LIGER: workload.tuned_liger,
        "trl": workload.trl,
    }


def _function_of(workload: Workload, contender: str) -> Function:
    function = _uncompiled_functions(workload)[contender]
    if contender == "compile":
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)
    return function


def _as_tuple(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _as_leaves(inputs: list[Tensor], workload: Workload) -> list[Tensor]:
    learned = len(inputs) - workload.constant_inputs
    return [x.detach().requires_grad_(index < learned) for index, x in enumerate(inputs)]


def _upcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.float() if x.is_floating_point() else x for x in tensors]


@contextlib.contextmanager
def _tf32_matmuls() -> Iterator[None]:
    """TF32 holds every bfloat16 exactly, and saves about a second on the largest reference."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _gradients(
    outputs: Result, inputs: Sequence[Tensor], upstream: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The error of the whole tensor or of its worst row, so that one bad row can't hide."""
    errors = torch.atleast_2d(actual - expected).norm(dim=-1)
    sizes = torch.atleast_2d(expected).norm(dim=-1)
    return torch.maximum(errors.norm() / sizes.norm(), errors.max() / sizes.max()).item()
