"""Lazy logits under torch.compile, which can trace a plain object but not `LazyLogits`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._logits._call import Call
from hotops._patch._logits._form import RULES, Form, follow
from hotops._patch._logits._loss import can_fuse, fused_loss
from hotops._patch._transfers import Array
from hotops._private_api import is_in_autograd_function

_NOT_A_TENSOR = (
    "A compiled model skipped these logits, and an autograd function can't take them as they are. "
    "Pass logits.clone(), or call hotops.patch(model, keep_logits=True)."
)
_NO_GRADIENT = (
    "The loss was fused with the head, so its gradient does not pass through these logits. "
    "Call hotops.patch(model, keep_logits=True)."
)


class TracedLogits:
    """Follows what the model does to its logits. Any other use computes them, once."""

    def __init__(self, form: Form, call: Call) -> None:
        self.form = form
        self.call = call
        self.value: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.form.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def device(self) -> torch.device:
        return self.form.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def computed(self) -> Tensor:
        if not torch.compiler.is_compiling() and is_in_autograd_function():
            raise RuntimeError(_NOT_A_TENSOR)  # The gradient would be lost without a word.
        if self.value is None:
            self.call.check_weights(wait=True)
            with torch.enable_grad():
                self.value = self.form.values()
        return self.value

    def fusable_form(self) -> Form | None:
        return self.form if self.value is None and torch.is_grad_enabled() else None

    def fused_loss(
        self, form: Form, target: Tensor, options: dict[str, Any], on_host: Array | None = None
    ) -> Tensor:
        self.call.check_weights(wait=False)
        return fused_loss(form, target, options)  # A graph can't read a count.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("register_hook", "retain_grad"):
            raise RuntimeError(_NO_GRADIENT)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.cross_entropy and len(args) == 2 and isinstance(args[0], cls):
            form = args[0].fusable_form()
            if form is not None and can_fuse(form, args[1], kwargs):
                return args[0].fused_loss(form, args[1], kwargs)
        result = _follow("tanh", args, kwargs) if func is torch.tanh else None
        return func(*_computed(args), **_computed(kwargs)) if result is None else result


def _follow(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedLogits | None:
    sources = [each for each in args if isinstance(each, TracedLogits)]
    if not sources or any(each.fusable_form() is None for each in sources):
        return None
    first = sources[0]
    # Results share no memory, as views should. So outside the model, follow only accelerate's cast.
    if first.call.has_returned and not (name == "float" and first.dtype != torch.float32):
        return None
    forms = tuple(each.form if isinstance(each, TracedLogits) else each for each in args)
    form = follow(name, forms, kwargs)
    return None if form is None else TracedLogits(form, first.call)


def _computed(tree: Any) -> Any:
    if isinstance(tree, TracedLogits):
        return tree.computed()
    if type(tree) in (list, tuple):
        return type(tree)([_computed(each) for each in tree])
    if type(tree) is dict:
        return {key: _computed(each) for key, each in tree.items()}
    return tree


def _method(name: str) -> Callable[..., Any]:
    def method(self: TracedLogits, *args: Any, **kwargs: Any) -> Any:
        result = _follow(name, (self, *args), kwargs)
        if result is None:
            return getattr(self.computed(), name)(*_computed(args), **_computed(kwargs))
        return result

    return method


# Python looks these up on the class, and never asks `__getattr__`.
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_SPECIAL = [prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")]
_SPECIAL += ["neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "bool", "float", "int"]
_SPECIAL += ["setitem", "len", "iter", "reversed", "contains"]
_SPECIAL += ["array", "dlpack", "dlpack_device", "repr", "reduce_ex", "deepcopy"]
for _name in [*(f"__{name}__" for name in _SPECIAL), *RULES.keys() - {"T", "mT"}]:
    setattr(TracedLogits, _name, _method(_name))
