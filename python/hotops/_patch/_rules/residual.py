"""The residual add, in one kernel with the norm that follows it.

The block's own forward runs. It gets its input as a tensor that reports when something is added to
it. The fused kernel then makes the sum, and the norm's result ahead of the norm's call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._patch._ahead import NORM_INPUTS, WRONG_GUESS, Key, drop_results, put_result
from hotops._patch._checkpoints import as_in_first_run
from hotops._patch._classes import active_rule, original_class, rule_of
from hotops._patch._norm_call import NormCall, NormRule
from hotops._patch._rule import Argument, ModuleClass, has_python_forward
from hotops._patch._rules.in_place import is_changed_in_place
from hotops._patch._rules.projections import is_linear
from hotops._patch._rules.transposed_linear import TransposedLinear
from hotops._patch._tracing.symbol import Node, nodes_in
from hotops._patch._tracing.trace import Trace, Tracer, parameters
from hotops._private_api import autograd_modes, has_own_pre_hooks, submodules
from hotops.nn._fast_path import Watched, autocast_dtype, can_bypass, is_eager_training, is_ordinary


class Step(NamedTuple):
    """A norm of the residual stream, by its name in the block."""

    norm: str
    reader: str | None = None  # The child that takes its result, if only linear layers read that.
    is_post_norm: bool = False  # The next add starts from its result, not from its input.


@dataclass(frozen=True)
class Residual:
    input: Argument
    first: Step | None  # A norm of the input itself.
    adds: tuple[Step, ...]
    summary = "residual add fused with the norm"

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]:
        def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            x = self.input.of(args, kwargs)
            # The kernel's sum is contiguous, while torch's has the layout of `x`.
            if torch.compiler.is_compiling() or not (is_ordinary(x) and x.is_contiguous()):
                return inner(block, *args, **kwargs)
            stream = _Stream(block, self.adds, x)
            try:
                args, kwargs = self.input.replaced(args, kwargs, stream.enter(x, self.first))
                return inner(block, *args, **kwargs)
            finally:
                stream.close()

        return forward


class _Stream:
    """The residual stream during one call of a block."""

    __slots__ = ("_adds", "_children", "_dtype", "_keys", "_modes", "_watched")

    def __init__(self, block: nn.Module, adds: tuple[Step, ...], x: Tensor) -> None:
        self._children = submodules(block)
        self._adds = list(adds)
        self._modes = autograd_modes()
        self._dtype = autocast_dtype(x)
        self._watched: Tensor | None = None
        self._keys: list[Key] = []

    def enter(self, x: Tensor, step: Step | None) -> Tensor:
        """The tensor to give the block in place of `x`, which itself is left as it is."""
        is_inference = torch.is_inference_mode_enabled() or x.is_inference()
        forked = None if step is None or is_inference else self._fuse(step, x, None)
        if forked is None and self._adds:
            forked = torch.ops.aten.alias.default(x)
            self.watch(forked)
        return x if forked is None else forked

    def add(self, residual: Tensor, other: Any) -> Tensor | None:
        step = self._adds.pop(0)
        self.watch(None)
        if (
            not is_ordinary(other)
            or other.shape != residual.shape
            or autograd_modes() != self._modes
        ):
            return None
        if not torch.is_inference_mode_enabled():
            return self._fuse(step, other, residual)
        # Tensors made in inference mode don't count their changes, which `take_result` relies on.
        with torch.inference_mode(False), torch.no_grad():
            return self._fuse(step, other, residual)

    def watch(self, tensor: Tensor | None) -> None:
        """Makes this the tensor to which the next add is expected."""
        if self._watched is not None:
            Watched.release(self._watched)
        self._watched = tensor if tensor is None else Watched.watch(tensor, self)

    def close(self) -> None:
        self.watch(None)
        drop_results(self._keys)

    def _fuse(self, step: Step, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """Runs the step's norm on `x + residual`, or on `x`. Returns the norm's input."""
        norm: Any = self._children.get(step.norm)
        rule = active_rule(norm)
        if not isinstance(rule, NormRule):
            return None
        # A hook or a wrapper may prepare the norm's weight, as pruning does.
        if not as_in_first_run(norm, not (has_own_pre_hooks(norm) or "forward" in norm.__dict__)):
            return None
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        call = rule.call_for(norm, x, dtype)
        if call is None:
            return None
        # Linear layers would cast the norm's result, so the kernel writes their dtype.
        reader = self._children.get(step.reader) if step.reader and can_bypass(norm) else None
        out_dtype = None if reader is None else self._dtype
        try:
            normed, x = (
                call.fork(x, out_dtype) if residual is None else call.add(x, residual, out_dtype)
            )
        except WRONG_GUESS:
            return None
        self._keys.append(put_result(norm, x, self._modes, normed))
        if reader is not None and call.weight is not None and _may_repeat_norm(call, x, reader):
            # The repeated norm must give `normed` even if the weight has changed by then. With an
            # offset, the call's weight is a copy already.
            weight = call.weight if call.offset else call.weight.clone()
            source = x, (weight, None, False, call.eps, call.offset)
            self._keys.append(put_result(NORM_INPUTS, normed, self._modes, source))
        if self._adds:
            self.watch(normed if step.is_post_norm else x)
        return x


def _may_repeat_norm(call: NormCall, x: Tensor, reader: nn.Module) -> bool:
    """Whether the reader's projections may repeat the norm in their backward pass, to save memory.

    A hook or a wrapper could change the norm's result unseen. Layer norms sit in narrower models,
    where running one again would take too much of a step's time.
    """
    if call.subtract_mean or call.eps is None or len(call.shape) != 1:
        return False
    return is_eager_training(x) and can_bypass(reader) and rule_of(reader) is not None


def find_residual(tracer: Tracer, outline: Trace) -> Residual | None:
    module = tracer.module
    assert module is not None
    for node in outline.nodes:
        if node.op != "input" or is_changed_in_place(module, outline, node):
            continue
        norm = _norm_of(module, outline, node)
        adds = _adds(module, outline, node)
        first = None if norm is None else _step(module, outline, norm)
        if norm is not None and first is not None and not adds:
            adds = _adds(module, outline, norm)
            first = first._replace(is_post_norm=bool(adds))
        # Without a later add, a fork still saves the sum of the input's two gradients.
        is_forked = first is not None and any(each.op == "add" for each in outline.users(node))
        if adds or is_forked:
            return Residual(Argument.named(tracer.function, node.args[0]), first, adds)
    return None


def _adds(module: nn.Module, trace: Trace, residual: Node) -> tuple[Step, ...]:
    """The chain of adds and norms that starts from `residual`."""
    for user in trace.users(residual):
        if any(is_changed_in_place(module, trace, each) for each in (user, residual)):
            continue
        if user.op == "mul" and len(user.operands) == 1:
            return _adds(module, trace, user)
        norm = _norm_of(module, trace, user) if user.op == "add" else None
        if norm is not None and len(user.operands) == 2:
            step, later = _step(module, trace, norm), _adds(module, trace, user)
            if not later and (later := _adds(module, trace, norm)):
                step = step._replace(is_post_norm=True)
            return (step, *later)
    return ()


def _norm_of(module: nn.Module, trace: Trace, x: Node) -> Node | None:
    for user in trace.users(x):
        is_unary = user.op == "child" and len(user.args) + len(user.kwargs) == 2
        if is_unary and isinstance(rule_of(submodules(module)[user.args[0]]), NormRule):
            return user
    return None


def _step(module: nn.Module, trace: Trace, norm: Node) -> Step:
    readers = _linear_readers(module, trace, norm)
    return Step(norm.args[0], readers[0] if readers else None)


def _linear_readers(module: nn.Module, trace: Trace, x: Node) -> list[str] | None:
    """The children that are given `x`, if its values reach nothing but linear layers."""
    if trace.error is not None or x in nodes_in(trace.result):
        return None
    readers = []
    for user in trace.users(x):
        if user.is_metadata:
            continue
        if user.op != "child" or not _feeds_linears(submodules(module)[user.args[0]], user, x):
            return None
        readers.append(user.args[0])
    return readers


def _feeds_linears(child: nn.Module, call: Node, x: Node) -> bool:
    if is_linear(child) or isinstance(rule_of(child), TransposedLinear):
        return True
    if isinstance(child, nn.Sequential):
        return len(child) > 0 and _feeds_linears(child[0], call, x)
    cls = original_class(child)
    if not has_python_forward(cls):
        return False
    tracer = Tracer(cls.forward, child)
    names = [each.name for each in parameters(tracer.function)]
    arguments = dict(zip(names, call.args[1:], strict=False)) | call.kwargs
    given = [name for name, value in arguments.items() if value is x]
    outline, _ = tracer.outline(given)
    inputs = [node for node in outline.nodes if node.op == "input" and node.args[0] in given]
    return bool(inputs) and all(_linear_readers(child, outline, node) for node in inputs)
