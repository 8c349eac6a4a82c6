"""Decides, for one call of a stack, whether its layers may leave out the padding."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from hotops._patch._varlen._layers import Shape
from hotops._patch._varlen._misreads import Misreads
from hotops._patch._varlen._rehearsal import (
    Stack,
    Verdict,
    log_reason,
    rehearse_owner,
    rehearse_stack,
)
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


@dataclass
class History:
    """What has been learnt of a stack since it was patched."""

    verdicts: dict[Any, Verdict] = field(default_factory=dict)  # By all that they depended on.
    misreads: Misreads = field(default_factory=Misreads)
    logged: set[str] = field(default_factory=set)


_histories: WeakKeyDictionary[nn.Module, History] = WeakKeyDictionary()


def history(stack: nn.Module) -> History:
    return _histories.get(stack) or _histories.setdefault(stack, History())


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
        if hooks or has_forward:
            is_wrapped = has_forward and module is not model
            if (is_wrapped or not all(map(_is_harmless, hooks))) and not _embeds(module, model):
                found.is_watched = True
                found.is_compiled |= is_wrapped  # For all that can be told.
        if is_compiled_module(module):
            found.is_compiled = True
    found.code = len(modules), frozenset(map(_forwards, set(map(type, modules))))
    return found


def _embeds(module: nn.Module, model: Any) -> bool:
    """Also true of an adapter around the model's embedding, and of its parts."""
    with suppress(AttributeError, NotImplementedError):
        return isinstance(module, nn.Embedding) or module in model.get_input_embeddings().modules()
    return False


def _is_harmless(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_HARMLESS_HOOKS)


def why_padding_is_read(stack: Any, kwargs: dict[str, Any], parts: Survey) -> str | None:
    """None if nothing sees hidden states but the stack's caller, who is known to skip padding."""
    if parts.is_watched or parts.is_compiled:
        return "a module has a hook, has a forward of its own or is compiled"
    config = getattr(stack, "config", None)
    for name in _OUTPUTS:
        wanted = getattr(config, name, None) if kwargs.get(name) is None else kwargs[name]
        if wanted is not None and wanted is not False:  # 0 asks for the first hidden state.
            return f"{name} is set"
    return "a loss reads it" if history(stack).misreads.has_any() else None


def log_once(stack: nn.Module, reason: str) -> None:
    if reason not in history(stack).logged:
        history(stack).logged.add(reason)
        log_reason(stack, reason)


def verdict(
    stack: Stack, args: Any, kwargs: dict[str, Any], shape: Shape, request: Request, parts: Survey
) -> Verdict:
    """Rehearses a call unless one like it has been."""
    model = parts.code, stack.module.training
    known = history(stack.module).verdicts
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
    _histories.pop(stack, None)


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
