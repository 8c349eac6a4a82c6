"""The normal form of lazy logits, and the operations that keep them in it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops.nn._fast_path import autocast_dtype, is_ordinary

_ALIGNED_FEATURES = 8  # cuBLAS is several times slower on other widths.


class Form(NamedTuple):
    """`scale * (bias + the sum of hidden @ weight.T over the terms)`.

    If `cap` is not None, the logits are `cap * tanh(that)`. The hidden states are laid out as the
    logits are, with their features in the dimension `class_dim`, which counts from the end.
    """

    terms: tuple[tuple[Tensor, Tensor], ...]
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    class_dim: int = -1

    @property
    def shape(self) -> torch.Size:
        hidden, weight = self.terms[0]
        sizes = list(hidden.shape)
        sizes[self.class_dim] = weight.shape[0]
        return torch.Size(sizes)

    @property
    def device(self) -> torch.device:
        return self.terms[0][0].device

    def operands(self) -> tuple[Tensor, Tensor]:
        """The terms as one matmul, with the features last."""
        hidden, weight = self.terms[0]
        if len(self.terms) > 1:
            rows = [x.to(hidden.dtype) for x, _ in self.terms]
            weights = [w.to(hidden.dtype) for _, w in self.terms]
            if padding := -sum(w.shape[1] for w in weights) % _ALIGNED_FEATURES:
                sizes = list(hidden.shape)
                sizes[self.class_dim] = padding
                rows.append(hidden.new_zeros(sizes))
                weights.append(hidden.new_zeros(weight.shape[0], padding))
            with without_autocast(hidden):
                hidden, weight = torch.cat(rows, self.class_dim), torch.cat(weights, 1)
        return hidden if self.class_dim == -1 else hidden.movedim(self.class_dim, -1), weight

    def values(self) -> Tensor:
        hidden, weight = self.operands()
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        with without_autocast(hidden):
            logits = nn.functional.linear(hidden, weight.to(hidden.dtype), bias)
        logits = logits.to(self.dtype)
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = logits.tanh() * self.cap
        return logits if self.class_dim == -1 else logits.movedim(-1, self.class_dim)

    def changed(self, **fields: Any) -> "Form":
        """As `_replace`, whose result torch.compile can't return from a graph."""
        return Form(**{**dict(zip(_FIELDS, self, strict=True)), **fields})

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Form":
        return self.changed(terms=tuple((change(hidden), w) for hidden, w in self.terms))


_FIELDS = Form._fields


def without_autocast(hidden: Tensor) -> AbstractContextManager[Any]:
    """The hidden states already have the dtype that autocast chose when the head was called."""
    if autocast_dtype(hidden) in (None, hidden.dtype):
        return nullcontext()
    return torch.autocast(hidden.device.type, enabled=False)


def follow(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form | None:
    """The result of the tensor method `name`, if it has a form. Forms stand for lazy arguments."""
    if name not in RULES or not args:
        return None
    if name in _COMMUTATIVE and len(args) == 2 and not isinstance(args[0], Form):
        args = args[1], args[0]
    if not isinstance(args[0], Form) or "out" in kwargs:
        return None
    return RULES[name](args[0], name, args[1:], kwargs)


_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


def _scaled(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    if kwargs or len(args) != 1 or not isinstance(args[0], (int, float)):
        return None
    if not 1e-4 < abs(args[0]) < 1e4:  # The factor goes into hidden states, which may be float16.
        return None
    factor = 1 / args[0] if "div" in name else args[0]
    if form.cap is None:
        return form.changed(scale=form.scale * factor)
    return form.changed(cap=form.cap * factor)


def _capped(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    return form.changed(cap=1.0) if form.cap is None else None


def _added(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    """Adds a bias, or the logits of an adapter."""
    if kwargs or len(args) != 1 or form.cap is not None or form.class_dim != -1:
        return None
    other, terms, shape = args[0], form.terms, form.shape
    if isinstance(other, Form):
        if other.cap is not None or other.class_dim != -1 or other.shape != shape:
            return None
        ratio = other.scale / form.scale
        terms += tuple((hidden * ratio, weight) for hidden, weight in other.terms)
        bias = None if other.bias is None else other.bias * ratio
    elif isinstance(other, Tensor) and is_ordinary(other) and other.is_floating_point():
        if not (0 < other.dim() <= len(shape) and other.numel() == other.shape[-1] == shape[-1]):
            return None
        bias = other.flatten() / form.scale
    else:
        return None
    dtype = torch.promote_types(form.dtype, other.dtype)
    if other.device != form.device or not _can_become(form, dtype):
        return None
    if form.bias is not None:
        bias = form.bias if bias is None else form.bias + bias
    return form.changed(terms=terms, bias=bias, dtype=dtype)


def _cast(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    if "memory_format" in kwargs or any(isinstance(each, Form) for each in args):
        return None
    sample = getattr(torch.empty(0, dtype=form.dtype, device=form.device), name)(*args, **kwargs)
    if sample.device != form.device or not _can_become(form, sample.dtype):
        return None
    return form.changed(dtype=sample.dtype)


def _can_become(form: Form, dtype: torch.dtype) -> bool:
    """The fused loss of narrower operands is no more precise than float32."""
    return dtype == form.dtype or dtype in (torch.float32, torch.bfloat16, torch.float16)


def _copied(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    return form


def _reshaped(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    if form.class_dim != -1:
        return None
    args = tuple(_meta(each.shape) if isinstance(each, Form) else each for each in args)
    result = getattr(_meta(form.shape, form.dtype), name)(*args, **kwargs)
    if result.dtype != form.dtype or result.dim() == 0 or result.shape[-1] != form.shape[-1]:
        return None
    return form.with_rows(lambda hidden: hidden.reshape(*result.shape[:-1], hidden.shape[-1]))


def _transposed(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    def transpose(tensor: Tensor) -> Any:
        member = getattr(tensor, name)
        return member if name in ("T", "mT") else member(*args, **kwargs)

    marked = [1] * len(form.shape)
    marked[form.class_dim] = 2
    class_dim = list(transpose(_meta(marked)).shape).index(2) - len(marked)
    return form.with_rows(transpose).changed(class_dim=class_dim)


def _indexed(form: Form, name: str, args: _Arguments, kwargs: _Keywords) -> Form | None:
    """Takes any rows, and a slice of the classes."""
    items = list(args[0]) if type(args[0]) is tuple else [args[0]]
    if items and items[-1] is Ellipsis:
        items.pop()
    if form.class_dim != -1 or not all(map(_is_plain_index, items)):
        return None
    if any(item is Ellipsis for item in items) or sum(map(_dims_used, items)) >= len(form.shape):
        columns = items[-1]
        if not isinstance(columns, slice):
            return None
        items[-1] = slice(None)
        if columns != slice(None):
            terms = tuple((hidden, weight[columns]) for hidden, weight in form.terms)
            bias = None if form.bias is None else form.bias[columns]
            form = form.changed(terms=terms, bias=bias)
    return form.with_rows(lambda hidden: hidden[tuple(items)]) if form.shape[-1] > 0 else None


def _is_plain_index(item: object) -> bool:
    if isinstance(item, Tensor):
        return is_ordinary(item) and item.dim() > 0
    return item is None or item is Ellipsis or type(item) in (int, slice)


def _dims_used(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None else 1


def _meta(shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


_COMMUTATIVE = ("mul", "__mul__", "__rmul__", "add", "__add__", "__radd__")
RULES = {
    name: rule
    for rule, names in [
        (_scaled, "mul __mul__ __rmul__ div __truediv__ true_divide"),
        (_capped, "tanh"),
        (_added, "add __add__ __radd__"),
        (_cast, "to float bfloat16 half type_as"),
        (_copied, "clone contiguous"),
        (_reshaped, "view view_as reshape flatten unflatten squeeze unsqueeze"),
        (_transposed, "transpose permute movedim swapaxes t T mT"),
        (_indexed, "__getitem__"),
    ]
    for name in names.split()
}
