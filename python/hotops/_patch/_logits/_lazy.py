"""Lazy logits in eager mode: a tensor with an ordinary autograd graph and no values yet.

`__torch_function__`, above autograd, follows the normal form and fuses the loss. Autograd then
records each operation as usual. `__torch_dispatch__`, below it, puts off the arithmetic of the
operations that were followed, and computes the values for any other.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from hotops._patch._logits._call import Call, Deferred
from hotops._patch._logits._form import RULES, Form, follow
from hotops._patch._logits._ignored import loss_of_scored
from hotops._patch._logits._loss import can_fuse
from hotops._patch._transfers import Array
from hotops._private_api import (
    has_saved_tensor_hooks,
    is_in_autograd_function,
    make_wrapper_tensor,
    map_only,
    tensor_version,
    unsafe_view,
    without_subclass_dispatch,
    without_subclass_functions,
)
from hotops.nn import functional

aten = torch.ops.aten

# These reach for a tensor's memory without going through the dispatcher.
_NEED_MEMORY = {"numpy", "tolist", "is_shared", "share_memory_", "apply_", "__array__"}
_NEED_MEMORY |= {"__dlpack__", "__cuda_array_interface__", "__reduce_ex__", "__deepcopy__"}
_NEED_MEMORY |= {"__repr__", "__format__"}
_GIVE_MEMORY = {"data_ptr", "const_data_ptr", "storage", "untyped_storage"}
# Whoever calls these wants to keep the values, or changes where the gradient goes.
_END_LAZINESS = {"detach", "detach_", "data", "requires_grad_", "__set__"}
_WATCH_GRADIENT = {"register_hook", "retain_grad"}
_BYPASSED = (
    "The loss was fused with the head, so its gradient does not pass through these logits. "
    "Ask for their gradient before the loss is computed, "
    "or call hotops.patch(model, keep_logits=True)."
)


class LazyLogits(Tensor):
    call: Call
    deferred: Deferred
    form: Form | None = None
    is_connected = False  # Whether the form also has this tensor's gradient.
    result: Form | None = None  # The form of the followed operation that is running on it.

    def __new__(cls, call: Call, deferred: Deferred, device: torch.device) -> "LazyLogits":
        lazy: LazyLogits = make_wrapper_tensor(cls, deferred.layout, device)
        lazy.call, lazy.deferred = call, deferred
        return lazy

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def computed(self) -> Tensor:
        """The values, as a plain tensor outside the autograd graph."""
        if self.deferred.value is None:
            self.call.compute_all()
        value: Tensor = self.deferred.value
        return value

    def unread_form(self) -> Form | None:
        if self.deferred.value is not None or not self.call.is_same_context():
            return None
        return self.form

    def fused_loss(
        self, form: Form, target: Tensor, options: dict[str, Any], on_host: Array | None
    ) -> Tensor:
        self.call.check_weights(wait=False)
        loss = loss_of_scored(form, target, options, on_host, self.call.labels)
        for deferred in self.call.unread() if loss.requires_grad else ():
            deferred.is_bypassed = True
        return loss

    def fusable_form(self) -> Form | None:
        # A custom autograd function can take over the gradient by marking its input as changed.
        with without_subclass_functions():
            is_changed = not self.call.inference and tensor_version(self) != 0
        return self.unread_form() if self.is_connected and not is_changed else None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            if name == "__get__":
                name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
            if name not in _NEED_MEMORY and all(each in (cls, Tensor) for each in types):
                return _run(func, name, args, kwargs)
            args, kwargs = map_only(cls, plain, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            source = next((each for each in args if isinstance(each, cls)), None)
            # Autograd detaches the results that it saves.
            is_followed = source is not None and (source.result or func is aten.detach.default)
            if source is not None and is_followed and source.deferred.value is None:
                return _defer(source, func, args, kwargs)
            values, keywords = map_only(cls, lambda lazy: lazy.computed, (args, kwargs))
            result = func(*values, **keywords)
            if source is not None and torch.Tag.inplace_view in func.tags:  # Such as `squeeze_`.
                with without_subclass_dispatch():
                    source.set_(source.computed)  # type: ignore[call-overload]
            return source if source is not None and result is source.computed else result

    # A compiled function that is given lazy logits sees their values.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *metadata: Any) -> "LazyLogits":
        value = inner["computed"]
        deferred = Deferred(lambda: value, value)
        deferred.run()
        return LazyLogits(Call(defers=True), deferred, value.device)


def lazy_linear(form: Form, call: Call) -> LazyLogits:
    lazy: LazyLogits = _Linear.apply(*form.terms[0], form.bias, form, call)  # type: ignore[no-untyped-call]
    lazy.form, lazy.is_connected = form, True
    return lazy


def plain(lazy: LazyLogits) -> Tensor:
    """A plain tensor with the same memory, whose gradient goes to `lazy`."""
    tensor: Tensor = _Plain.apply(lazy)  # type: ignore[no-untyped-call]
    return tensor


def is_fsdp_hook(hook: object) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(module).startswith("torch.distributed.fsdp.")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, form: Form, call: Call) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)  # DDP passes no gradient for an unused output.
        layout = torch.empty(form.shape, dtype=form.dtype, device="meta")
        return LazyLogits(call, call.defer(form.values, layout), form.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        hidden, weight = ctx.saved_tensors
        rows, needs = grad.reshape(-1, grad.shape[-1]), ctx.needs_input_grad
        return (
            grad @ weight.to(grad.dtype) if needs[0] else None,
            rows.T @ hidden.reshape(-1, hidden.shape[-1]) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            None,
            None,
        )


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return lazy.computed.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _run(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in RULES and (
        func in (getattr(Tensor, name), getattr(torch, name, None)) or func.__name__ == "__get__"
    ):
        return _follow(func, name, args, kwargs)
    if func is nn.functional.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    if name in _GIVE_MEMORY:
        return func(args[0].computed)
    if name in _WATCH_GRADIENT:
        _watch_gradient(args[0], [*args[1:], *kwargs.values()])
    elif name in _END_LAZINESS:
        map_only(LazyLogits, lambda lazy: lazy.computed, (args, kwargs))
    elif func is torch.autograd.grad:
        map_only(LazyLogits, _refuse_if_bypassed, args[1])
    elif name == "backward":
        map_only(LazyLogits, _refuse_if_bypassed, kwargs.get("inputs"))
    return func(*args, **kwargs)


def _follow(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sources = [each for each in args if isinstance(each, LazyLogits)]
    form = None
    if sources and all(each.unread_form() and each.call is sources[0].call for each in sources):
        drops_gradient = not torch.is_grad_enabled() and any(s.requires_grad for s in sources)
        # A copy made under `no_grad` is meant to be kept. DDP makes one in an autograd function.
        if not drops_gradient or is_in_autograd_function():
            forms = tuple(each.form if isinstance(each, LazyLogits) else each for each in args)
            form = follow(name, forms, kwargs)
    if form is None:
        return func(*args, **kwargs)
    is_connected = not drops_gradient and all(each.fusable_form() for each in sources)
    sources[0].result = form
    try:
        with _hidden_from_saved_tensor_hooks():
            result = func(*args, **kwargs)
    finally:
        sources[0].result = None
    if result is not sources[0]:
        result.form, result.is_connected, result.result = form, is_connected, None
    return result


def _hidden_from_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """A hook that offloads activations would read the result that `tanh` saves."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _defer(source: LazyLogits, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    layout, form = source.deferred.layout, source.result
    if func.is_view or func is unsafe_view or func is aten.clone.default:
        layout = func(layout, *args[1:], **kwargs)
    elif form is not None and func is aten.index.Tensor:
        layout = torch.empty(form.shape, dtype=form.dtype, device="meta")
    elif form is not None:
        layout = layout.to(form.dtype, copy=True)

    def compute() -> Tensor:
        value: Tensor = func(*[each() for each in getters], **kwargs)
        return value

    getters = [_getter(each) for each in args]
    lazy = LazyLogits(source.call, source.call.defer(compute, layout), source.device)
    if func is not aten.detach.default:
        lazy.result = form  # One operation may take several steps, as `x[:, 1:, :9]` does.
    return lazy


def _getter(argument: Any) -> Callable[[], Any]:
    """Holds on to an argument as it is now, but not to its autograd graph."""
    if isinstance(argument, LazyLogits):
        deferred = argument.deferred
        return lambda: deferred.value
    if isinstance(argument, list):
        copy = [each.clone() if isinstance(each, Tensor) else each for each in argument]
    else:
        copy = argument.clone() if isinstance(argument, Tensor) else argument  # type: ignore[assignment]
    return lambda: copy


def _cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    form = input.fusable_form() if isinstance(input, LazyLogits) else None
    if isinstance(input, LazyLogits) and form and can_fuse(form, target, options):
        return input.fused_loss(form, target, options, input.call.on_host(target))
    input, target = map_only(LazyLogits, plain, (input, target))
    return functional.cross_entropy(input, target, **options)


def _watch_gradient(lazy: LazyLogits, hooks: list[Any]) -> None:
    if not (hooks and is_fsdp_hook(hooks[0])):
        _refuse_if_bypassed(lazy)
        lazy.call.compute_all()  # A later loss is then not fused, and so reaches the hook.
    elif form := lazy.unread_form():
        # FSDP needs only to learn that the backward pass has begun, and the operands can tell it.
        for operand in (*form.terms[0], form.bias):
            if operand is not None and operand.requires_grad:
                operand.register_hook(hooks[0])  # type: ignore[no-untyped-call]


def _refuse_if_bypassed(lazy: LazyLogits) -> None:
    if lazy.deferred.is_bypassed:
        raise RuntimeError(_BYPASSED)
