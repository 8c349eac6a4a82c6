"""Decides, for one call of a stack, whether its layers may leave out the padding."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from hotops._patch._varlen._layers import Shape
from hotops._patch._varlen._rehearsal import Stack, Verdict, rehearse_owner, rehearse_stack
from hotops._patch._varlen._request import Request
from hotops._private_api import (
    has_global_hooks,
    is_compiled_module,
    is_replica,
    own_hooks,
    submodules,
)

# FSDP's hooks read no values. transformers' stay installed, and record only when asked to.
_HARMLESS_HOOKS = ("torch.distributed.fsdp.", "transformers.utils.output_capturing")
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")

# By the model, and then by all that its rehearsal depended on.
_verdicts: WeakKeyDictionary[nn.Module, dict[Any, Verdict]] = WeakKeyDictionary()


@dataclass
class Survey:
    """What a model consists of at present. Hooks and adapters can be added at any time."""

    code: object = None  # It changes when a module is added or a forward is replaced.
    is_watched: bool = False  # Other code sees hidden states, or replaces a module's.
    is_compiled: bool = False  # In part.


def survey(model: nn.Module) -> Survey:
    # DataParallel makes new replicas for each step, and each would need its own rehearsal.
    found = Survey(is_watched=has_global_hooks() or is_replica(model))
    modules = [model]
    for module in modules:  # Several times as fast as `modules()`.
        if module is None:
            continue
        modules += submodules(module).values()
        hooks, has_forward = own_hooks(module), "forward" in module.__dict__
        # Embeddings are computed with their padding. accelerate wraps the outermost forward.
        if (hooks or has_forward) and not isinstance(module, nn.Embedding):
            is_wrapped = has_forward and module is not model
            found.is_watched |= is_wrapped or not all(map(_is_harmless, hooks))
            found.is_compiled |= is_wrapped  # For all that can be told.
        if is_compiled_module(module):
            found.is_compiled = True
    found.code = len(modules), frozenset(map(_forwards, set(map(type, modules))))
    return found


def _is_harmless(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_HARMLESS_HOOKS)


def is_unobserved(stack: Any, kwargs: dict[str, Any], parts: Survey) -> bool:
    """Whether nothing but the stack's caller gets to see hidden states."""
    if parts.is_watched or parts.is_compiled:
        return False
    config = getattr(stack, "config", None)
    for name in _OUTPUTS:
        wanted = getattr(config, name, None) if kwargs.get(name) is None else kwargs[name]
        if wanted is not None and wanted is not False:  # 0 asks for the first hidden state.
            return False
    return True


def verdict(
    stack: Stack, args: Any, kwargs: dict[str, Any], shape: Shape, request: Request, parts: Survey
) -> Verdict:
    """Rehearses a call unless one like it has been."""
    model = parts.code, stack.module.training
    known = _verdicts.setdefault(stack.module, {})
    key: Any = model, _kinds(args, kwargs)
    if key not in known:
        known[key] = rehearse_stack(stack, args, kwargs, shape)
    found, owner = known[key], request.owner
    if owner is None or not found.is_per_token:
        return found
    key = model, type(owner.model), _kinds(owner.args, owner.kwargs)
    if key not in known:
        known[key] = rehearse_owner(stack, owner, shape)
    return found if known[key].is_per_token else known[key]


def forget_verdicts(stack: nn.Module) -> None:
    _verdicts.pop(stack, None)


def _forwards(cls: type) -> tuple[Any, ...]:
    return cls, *[vars(base).get("forward") for base in cls.__mro__]


def _kinds(args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What the path through a forward can be expected to depend on."""
    return tuple(
        (name, value.dim() if isinstance(value, Tensor) else type(value), _is_off(value))
        for name, value in (*enumerate(args), *kwargs.items())
    )


def _is_off(value: Any) -> bool:
    return isinstance(value, int) and not value
