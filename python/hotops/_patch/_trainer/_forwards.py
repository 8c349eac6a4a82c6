"""The forwards that accelerate and TRL put on a model instance.

Each calls the forward that it found there, so they form a chain that ends in the class's forward
of that time. Swapping the class changes none of it. These functions replace links of the chain.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from hotops._patch._classes import original_class
from hotops._patch._stock import home_of

Link = Callable[..., Any]

_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")
_CHAINS = ("forward", "_original_forward")  # accelerate keeps the forward that it wrapped.


def is_trl_head(link: Any) -> bool:
    """Whether it is the forward that TRL's `add_fused_lm_head` makes."""
    is_trl = isinstance(link, FunctionType) and home_of(link).startswith("trl.")
    return is_trl and "fused_lm_head" in (link.__kwdefaults__ or {})


def is_class_forward(module: nn.Module, link: Any) -> bool:
    """Whether it is the forward of the module's class, as built or as ever patched."""
    original = original_class(module)
    patched = [cls for cls in original.__subclasses__() if "_hotops_original" in vars(cls)]
    return any(link is getattr(cls, "forward", None) for cls in (original, *patched))


def current_forward(theirs: Link) -> Link:
    """A link that calls the forward of whichever class the module has by then."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    # Not `functools.wraps`: accelerate unwraps a model by following `__wrapped__` to its end.
    forward.__signature__ = inspect.signature(theirs)  # type: ignore[attr-defined]
    return mark(forward, theirs)


def mark(ours: Any, theirs: Any) -> Link:
    """Records what `ours` replaces. It names itself too, as `functools.wraps` copies attributes."""
    ours._hotops_replaces = ours, theirs
    marked: Link = ours
    return marked


def replaced_by(link: Any) -> Any:
    """What this function of ours replaces. Any other comes back as it is."""
    ours, theirs = getattr(link, "_hotops_replaces", (None, None))
    return theirs if ours is link else link


def links(module: nn.Module) -> Iterator[Any]:
    """From the outside in, up to the first link that is neither accelerate's nor TRL's."""
    link = vars(module).get("forward")
    while link is not None:
        link = replaced_by(_unbound(module, link))
        yield link
        link = _inner(link)


def replace_links(module: nn.Module, replace: Callable[[Link], Link | None]) -> None:
    """`replace` is given each of `links`, and returns its replacement, or None for no change."""

    def visit(given: Any) -> Any:
        present = _unbound(module, given)
        link = replaced_by(present)
        if (inner := _inner(link)) is not None and (new := visit(inner)) is not inner:
            _repoint(link, inner, new)
        replacement = replace(link)
        if replacement is None or replacement is present:
            return given
        return replacement if present is given else MethodType(replacement, module)

    for name in _CHAINS:
        if name in vars(module):
            vars(module)[name] = visit(vars(module)[name])


@contextmanager
def chains_hidden(model: nn.Module) -> Iterator[None]:
    """Hides each chain that ends in its class's forward, so that `patch` swaps the class."""
    hidden = {
        module: vars(module).pop("forward")
        for module in model.modules()
        if any(is_class_forward(module, link) for link in links(module))
    }
    try:
        yield
    finally:
        for module, forward in hidden.items():
            vars(module)["forward"] = forward


def _unbound(module: nn.Module, link: Any) -> Any:
    return link.__func__ if isinstance(link, MethodType) and link.__self__ is module else link


def _inner(link: Any) -> Any:
    if is_trl_head(link):
        return _closure(link).get("original_forward")
    if not isinstance(link, MethodType) and home_of(link) in _MIXED_PRECISION:
        return getattr(link, "__wrapped__", None)
    return None


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _repoint(wrapper: Any, old: Link, new: Link) -> None:
    """Each of these wrappers was made for one model, so it can be changed in place."""
    for cell in getattr(wrapper, "__closure__", None) or ():
        if cell.cell_contents is old:
            cell.cell_contents = new
    vars(wrapper).update({name: new for name, value in vars(wrapper).items() if value is old})
