"""The two kinds of trace.

An *exact* trace is a proof: it has followed every branch, and fails on anything that it can't see
through. A rule may then skip the code. An *outline* is a guess at the usual path through a larger
forward, which tells a rule what to prepare. The code itself still runs.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from hotops._patch._tracing.guards import Guards
from hotops._patch._tracing.sandbox import Sandbox
from hotops._patch._tracing.symbol import (
    Case,
    Node,
    Recorder,
    Unrecognised,
    nodes_in,
    to_nodes,
    was_raised_on_purpose,
)

_MAX_PATHS = 16
_HALVES = (torch.bfloat16, torch.float16)
_DTYPES = [
    *((dtype, dtype) for dtype in (torch.float32, *_HALVES, torch.float64)),
    *((half, torch.float32) for half in _HALVES),
    *((torch.float32, half) for half in _HALVES),
]
CASES = [Case(*dtypes, training=training) for dtypes in _DTYPES for training in (True, False)]
AUTOCAST_CASES = [replace(case, cuda_autocast=True) for case in CASES if case.training]

# As an argument of a trace, this means a tensor of the case's dtype, and a dtype means one of that.
TENSOR = object()


@dataclass
class Trace:
    case: Case
    nodes: list[Node]
    conditions: list[tuple[Node, bool]]  # What the code tested, and the answer that it got.
    result: Any = None
    error: BaseException | None = None

    def users(self, node: Node) -> list[Node]:
        return [each for each in self.nodes if node in each.operands]


def parameters(function: Any, is_method: bool = True) -> list[inspect.Parameter]:
    """The parameters that have a name, after `self`."""
    found = list(inspect.signature(function).parameters.values())[is_method:]
    return [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def required(function: Any, is_method: bool = True) -> tuple[str, ...]:
    return tuple(
        each.name for each in parameters(function, is_method) if each.default is each.empty
    )


class Tracer:
    """Traces `function`, which is the forward of `module` if there is one, and collects guards.

    Even an exact trace only records a call of what `is_opaque`.
    """

    def __init__(
        self,
        function: Any,
        module: nn.Module | None = None,
        is_opaque: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.function = function
        self.module = module
        self.is_opaque = is_opaque
        self.guards = Guards()
        self.ops: set[str] = set()  # All that were seen, also in traces that failed.

    def exact(self, arguments: Mapping[str, Any], cases: Sequence[Case] = CASES) -> Iterator[Trace]:
        """Each path through the code in each case, but for those that end in the code's `raise`."""
        for case in cases:
            has_result = False
            for count, trace in enumerate(self._paths(arguments, case, is_exact=True)):
                if count == _MAX_PATHS:
                    raise Unrecognised("it has too many branches")
                if not all(each.is_metadata for each, _ in trace.conditions):
                    raise Unrecognised("it branches on a tensor's values")
                if trace.error is None:
                    _check_effects(trace)
                    has_result = True
                    yield trace
                elif isinstance(trace.error, Unrecognised):
                    raise trace.error
                elif not was_raised_on_purpose(trace.error):
                    raise Unrecognised(f"it can't be traced ({type(trace.error).__name__})")
            if not has_result:
                raise Unrecognised("it raises an error")

    def outline(self, given: Sequence[str] = ()) -> tuple[Trace, tuple[str, ...]]:
        """The longest run that can be found, and the arguments that it took to be there.

        An argument whose default is None is often needed all the same, and so is tried in turn.
        """
        given = (*required(self.function), *given)
        best = self.guess(given)
        while best.error is not None:
            tries = [(self.guess((*given, name)), name) for name in self.optional(given)]
            trace, name = max(tries, key=lambda each: _progress(each[0]), default=(best, ""))
            if _progress(trace) <= _progress(best):
                break
            best, given = trace, (*given, name)
        return best, given

    def optional(self, given: Sequence[str]) -> list[str]:
        """The other arguments that may be None."""
        names = (each.name for each in parameters(self.function) if each.default is None)
        return [name for name in names if name not in given]

    def guess(self, given: Sequence[str]) -> Trace:
        """The first path that passes the code's own checks."""
        paths = self._paths(dict.fromkeys(given, TENSOR), Case(), is_exact=False)
        for count, trace in enumerate(paths):
            is_check = isinstance(trace.error, Exception) and was_raised_on_purpose(trace.error)
            if not is_check or count == _MAX_PATHS:
                break
        return trace

    def _paths(self, arguments: Mapping[str, Any], case: Case, is_exact: bool) -> Iterator[Trace]:
        pending: list[tuple[bool, ...]] = [()]
        while pending:
            choices = pending.pop()
            trace = self._run(arguments, Recorder(case, choices), is_exact)
            self.ops.update(node.op for node in trace.nodes)
            yield trace
            further = range(len(trace.conditions) - len(choices))
            pending += [(*choices, *[False] * count, True) for count in further]

    def _run(self, arguments: Mapping[str, Any], recorder: Recorder, is_exact: bool) -> Trace:
        sandbox = Sandbox(recorder, self.guards, is_exact, self.is_opaque)
        trace = Trace(recorder.case, recorder.nodes, recorder.conditions)
        symbols = dict(arguments)
        for name, value in arguments.items():
            dtype = trace.case.input_dtype if value is TENSOR else value
            if isinstance(dtype, torch.dtype):
                symbols[name] = recorder.leaf("input", name, dtype)
        owner = () if self.module is None else (sandbox.proxy(self.module, None),)
        try:
            function: Any = self.function if is_exact else inspect.unwrap(self.function)
            trace.result = to_nodes(sandbox.inline(function)(*owner, **symbols))
            if is_exact and sandbox.has_side_effects():
                raise Unrecognised("it changes a variable outside itself")
        except (Exception, Unrecognised) as error:
            trace.error = error
        return trace


def _progress(trace: Trace) -> tuple[bool, int]:
    return trace.error is None, sum(node.op != "input" for node in trace.nodes)


def _check_effects(trace: Trace) -> None:
    """Raises unless skipping the code loses nothing but its result, and no precision is cut."""
    used = {node for result in nodes_in(trace.result) for node in result.ancestors()}
    case = trace.case
    wide_enough = (torch.float32, torch.float64, case.input_dtype, case.weight_dtype)
    for node in trace.nodes:
        if node.op == "cast" and node.dtype not in wide_enough:
            raise Unrecognised(f"it rounds to {node.dtype}")
        if node.is_overwritten and node.op not in _NEW_TENSORS:
            raise Unrecognised("it may change an input or a weight in place")
        if not (node in used or node.is_metadata or node.op in _HARMLESS):
            raise Unrecognised(f"it also uses {describe(node)}")


_NEW_TENSORS = {"add", "sub", "mul", "div", "pow", "square", "mean", "var", "sqrt", "rsqrt"}
_HARMLESS = {"input", "weight", "getitem", "cast"}


def describe(node: Node) -> str:
    """A name for the step, in a report."""
    if node.op == "call":
        return describe(node.args[0])
    if node.op in ("opaque", "child", "weight", "input"):
        return str(getattr(node.args[0], "__name__", node.args[0]))
    return node.op
