"""Carries a call's ids, mask and cache from a transformers decoder stack to its Engram layers."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hotops._private_api import (
    checkpoint_function,
    disable_dynamo,
    set_checkpoint_function,
    submodules,
)
from hotops.ngram._cache import EngramCache
from hotops.ngram._transformers.linked_cache import (
    LayerCache,
    find_cache,
    given_cache,
    link,
    linked_cache,
)

# A call travels among the keyword arguments, which checkpointing keeps for its second run.
_KEYWORD = "hotops_engram_call"
# It is also kept here while it lasts, for older stacks that don't hand those on to their layers.
_running = threading.local()

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Call:
    """No dataclass, since wrappers such as FSDP look inside those and rebuild them."""

    def __init__(self, input_ids: Tensor, options: dict[str, Any], attention_cache: Any) -> None:
        self.input_ids = input_ids
        self.options = options
        self.attention_cache = attention_cache


class _Checkpoint:
    """A layer's checkpoint function that brings the running call back for the second run."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self._checkpoint = checkpoint

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            layer = functools.partial(_during, getattr(_running, "call", None), layer)
        return self._checkpoint(layer, *args, **kwargs)


def _during(call: _Call | None, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer, _running.call = getattr(_running, "call", None), call
    try:
        return layer(*args, **kwargs)
    finally:
        _running.call = outer


class StackHooks:
    def __init__(self, signature: inspect.Signature) -> None:
        kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
        self._names = tuple(kinds)
        self._takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds.values()

    def before(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        input_ids = given.get("input_ids")
        if input_ids is None:
            raise ValueError("this model's Engram layers need input_ids, not inputs_embeds")
        input_ids = input_ids.flatten(0, -2)
        attention_cache = given_cache(given)
        cache = _cache_for(stack, attention_cache, given.get("use_cache"))
        past = 0 if cache is None else cache.length
        mask = _padding_mask(given.get("attention_mask"), input_ids, past)
        positions = None if past else given.get("position_ids")
        cu_seqlens = _packing(positions, input_ids, mask)
        options = {"mask": mask, "cu_seqlens": cu_seqlens, "cache": cache}
        call = _Call(input_ids, options, attention_cache)
        _running.call = call
        if _is_checkpointing(stack) and not torch.compiler.is_compiling():
            _wrap_checkpoints(stack)
        return args, {**kwargs, _KEYWORD: call} if self._takes_any_keyword else kwargs

    def after(self, stack: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        call, _running.call = getattr(_running, "call", None), None
        if call is None or output is None or call.options["cache"] is None:
            return
        # A layer that is run again for its backward pass must not add to the cache again.
        cache, call.options["cache"] = call.options["cache"], None
        given, call.attention_cache = call.attention_cache, None
        returned = find_cache(output.values() if isinstance(output, dict) else output)
        # Some stacks fill the cache that they are given, and return none.
        attention_cache = given if returned is None else returned
        if attention_cache is not None:
            link(attention_cache, cache, was_given=attention_cache is given)


def add_memory(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    kwargs = dict(kwargs)
    call = kwargs.pop(_KEYWORD, None) or getattr(_running, "call", None)
    if call is None:
        raise RuntimeError(
            f"a {type(block).__name__} with an Engram layer was called without the input_ids that "
            "its model provides. Call the whole model"
        )
    hidden = args[0] if args else kwargs["hidden_states"]
    # A growing cache can't live in the buffers of a CUDA graph, which each replay overwrites.
    add = _add if call.options["cache"] is None else _add_outside_the_graph
    hidden = add(block.engram, hidden, call)
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})


def _add(engram: Any, hidden: Tensor, call: _Call) -> Tensor:
    # With a device map, the block moves its inputs only after this.
    device = engram.embedding.hasher.primes.device
    options: dict[str, Any] = {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in call.options.items()
    }
    if (cache := call.options["cache"]) is not None:
        options["cache"] = LayerCache(cache, engram.embedding.layer_id)
    hidden = hidden.to(device)
    memory: Tensor = engram(hidden, call.input_ids.to(device), **options)
    return hidden + memory.to(hidden.dtype)


_add_outside_the_graph = disable_dynamo(_add)


def _is_checkpointing(stack: nn.Module) -> bool:
    enabled = getattr(stack, "gradient_checkpointing", False)
    return enabled and stack.training and torch.is_grad_enabled()


def _wrap_checkpoints(stack: nn.Module) -> None:
    """At each call, since enabling checkpointing sets these functions anew."""
    blocks: list[Any] = [block for child in stack.children() for block in child.children()]
    for block in blocks:
        checkpoint = checkpoint_function(block)
        if "engram" in submodules(block) and checkpoint and not isinstance(checkpoint, _Checkpoint):
            set_checkpoint_function(block, _Checkpoint(checkpoint))


def _cache_for(stack: Any, attention_cache: Any, use_cache: bool | None) -> EngramCache | None:
    if _is_checkpointing(stack):
        return None
    if attention_cache is not None:
        return linked_cache(attention_cache)
    # The stack may be about to make a cache. Following it would break a compiled training step.
    if use_cache is None:
        use_cache = getattr(stack.config, "use_cache", False)
    return EngramCache() if use_cache and not torch.compiler.is_compiling() else None


def _padding_mask(attention_mask: Any, input_ids: Tensor, past: int) -> Tensor | None:
    """Which of the new positions are tokens."""
    if isinstance(attention_mask, dict):  # One for each kind of layer, with a static cache.
        attention_mask = next((mask for mask in attention_mask.values() if mask is not None), None)
    if attention_mask is None:
        return None
    if not isinstance(attention_mask, Tensor):
        raise TypeError(
            "this model's Engram layers need attention_mask to be a tensor, "
            f"but got {type(attention_mask).__name__}"
        )
    batch, length = input_ids.shape
    first = min(past, attention_mask.shape[-1] - length)
    if attention_mask.dim() < 4:
        return attention_mask.flatten(0, -2)[:, first : first + length].bool()
    # Only padding does not attend to itself.
    own = attention_mask[:, 0].diagonal(first, -2, -1).expand(batch, length)
    return own == 0 if own.is_floating_point() else own.bool()


def _packing(position_ids: Tensor | None, input_ids: Tensor, mask: Tensor | None) -> Tensor | None:
    """cu_seqlens, with a new document wherever a token's position fails to grow.

    Empty documents fill it up to a fixed size, so that nothing waits for the GPU.
    """
    if position_ids is None:
        return None
    positions = position_ids.flatten(0, -2) if position_ids.dim() > 1 else position_ids[None]
    # Multimodal rotary positions come in several sets, of which the first counts the tokens.
    positions = positions[: len(input_ids)].expand_as(input_ids)
    restarts = positions[:, 1:] <= positions[:, :-1]
    if mask is not None:
        restarts = restarts & mask[:, 1:]
    documents = nn.functional.pad(restarts, (1, 0), value=True).flatten().cumsum(0)
    numbers = torch.arange(1, input_ids.numel() + 2, device=documents.device)
    return torch.searchsorted(documents, numbers)
