"""The hooks that carry a call's ids, mask and cache from a model to its Engram layers."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hotops._private_api import (
    attention_implementation,
    checkpoint_function,
    disable_dynamo,
    own_buffers,
    set_checkpoint_function,
    submodules,
)
from hotops.ngram._engram import Context
from hotops.ngram._layout import Tree
from hotops.ngram._transformers import packing
from hotops.ngram._transformers.history import History, Window, extend
from hotops.ngram._transformers.linked_cache import find_cache, given_cache, link, linked_history
from hotops.ngram._transformers.masks import widest
from hotops.ngram._transformers.vocabulary import ModelHasher

# A call travels among the keyword arguments, which checkpointing keeps for its second run.
_KEYWORD = "hotops_engram_call"
# `call` holds it as well, for stacks that don't hand their keyword arguments on to their layers.
# `outer` holds the arguments of a multimodal model that is about to call its stack.
_running = threading.local()

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Call:
    """One call of the stack. Not a dataclass, since wrappers such as FSDP rebuild those."""

    def __init__(
        self, arguments: dict[str, Any], cache: Any, records: bool, config: Any, window: Window
    ) -> None:
        input_ids = arguments["input_ids"]
        self.input_ids: Tensor = input_ids
        self.cache = cache
        self.implementation = attention_implementation(config)
        self.past = linked_history(cache) if records and cache is not None else None
        history, self.layout = extend(self.past, input_ids, arguments["attention_mask"], window)
        if records and self.past is None:
            # A decoding loop may write its next token into the tensor that it gave us.
            history.tokens = history.tokens.mapped(torch.clone)
        # What the layers add their states to, if a cache is to keep them.
        self.history: History | None = history if records else None
        # The stack's arguments, if they may mark packed documents. Only a decoder layer's own mask
        # shows whether attention honours the marks, so the first layer turns them into cu_seqlens.
        self.cu_seqlens: Tensor | None = None
        self.packing_arguments: dict[str, Any] | None = None
        is_marked = any(arguments.get(name) is not None for name in packing.MARKS)
        may_be_packed = self.past is None and not isinstance(self.layout, Tree)
        if is_marked and may_be_packed and input_ids.shape[1] > 1:
            self.packing_arguments = arguments


# A growing cache can't live in the buffers of a CUDA graph, which each replay overwrites.
@disable_dynamo
def _recorded_call(arguments: dict[str, Any], cache: Any, config: Any, window: Window) -> _Call:
    return _Call(arguments, cache, True, config, window)


class _Signature:
    """Names a module's positional arguments."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters
        self.names = tuple(parameters)
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.names, args, strict=False)), **kwargs}


class OuterHooks:
    """On a multimodal model, which embeds the ids itself and gives its stack only the result."""

    def __init__(self, model: nn.Module, is_outermost: bool) -> None:
        self._signature = _Signature(model)
        self._is_outermost = is_outermost

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = self._signature.bind(args, kwargs)
        if self._is_outermost or arguments.get("input_ids") is not None:
            _running.outer = arguments

    def after(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        _running.outer = None


class StackHooks:
    """On the module that calls the decoder layers."""

    def __init__(self, stack: nn.Module, window: Window, id_count: int) -> None:
        self._signature = _Signature(stack)
        self._window = window
        self._id_count = id_count
        self.widen_hashers(stack)

    def before(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments = _with_ids_and_mask(self._signature.bind(args, kwargs))
        if "position_ids" not in self._signature.names:  # Mamba, for one, ignores them.
            arguments["position_ids"] = None
        if getattr(stack.config, "vocab_size", 0) > self._id_count:
            self.widen_hashers(stack)
        cache = given_cache(arguments)
        is_checkpointing = _is_checkpointing(stack)
        if not is_checkpointing and (cache is not None or _will_make_cache(stack, arguments)):
            call = _recorded_call(arguments, cache, stack.config, self._window)
        else:
            call = _Call(arguments, None, False, stack.config, self._window)
        _running.call = call
        if is_checkpointing and not torch.compiler.is_compiling():
            _wrap_checkpoints(stack)
        return args, {**kwargs, _KEYWORD: call} if self._signature.takes_any_keyword else kwargs

    def after(self, stack: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        call, _running.call = getattr(_running, "call", None), None
        if call is None or output is None or call.history is None:
            return
        # A layer that is run again for its backward pass must not add to the history again.
        history, call.history = call.history, None
        given, call.cache = call.cache, None
        returned = find_cache(output.values() if isinstance(output, dict) else output)
        # Some stacks fill the cache that they are given, and return none.
        cache = given if returned is None else returned
        if cache is not None:
            link(cache, history, was_given=cache is given)

    def widen_hashers(self, stack: Any) -> None:
        """Lets them take every id of the model, which `resize_token_embeddings` can add to."""
        self._id_count = max(self._id_count, getattr(stack.config, "vocab_size", 0))
        for module in stack.modules():
            if isinstance(module, ModelHasher):
                module.model_vocab_size = self._id_count


class LayerHook:
    """On a decoder layer: adds the output of its Engram layer to its input."""

    def __init__(self, block: nn.Module, layer_id: int, branch_dim: int) -> None:
        self._signature = _Signature(block)
        self._layer_id = layer_id
        self._branch_dim = branch_dim
        self._has_attention = any(hasattr(module, "is_causal") for module in block.modules())

    def __call__(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        kwargs = dict(kwargs)
        call = kwargs.pop(_KEYWORD, None) or getattr(_running, "call", None)
        if call is None:
            raise RuntimeError(
                f"a {type(block).__name__} with an Engram layer was called without the input_ids "
                "that its model provides. Call the whole model"
            )
        add = LayerHook._add if call.history is None else _add_outside_the_graph
        hidden = add(self, block.engram, call, args, kwargs)
        if args:
            return (hidden, *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": hidden}

    def _add(
        self, engram: Any, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        # With a device map, the decoder layer moves its inputs only after this hook.
        device = own_buffers(engram.embedding.hasher)["primes"].device
        hidden: Tensor = (args[0] if args else kwargs["hidden_states"]).to(device)
        key = self._layer_id, 0
        while call.history is not None and key in call.history.layers:
            key = self._layer_id, key[1] + 1
        if call.past is not None and key not in call.past.layers:
            raise ValueError(
                f"the cache was filled without the Engram layer at decoder layer {self._layer_id}"
            )
        state = None if call.past is None else call.past.layers[key]
        bounds = self._cu_seqlens(call, args, kwargs)
        context = Context(
            call.layout.to(device), None if bounds is None else bounds.to(device), state
        )
        if hidden.dim() == 4:
            branches = hidden.movedim(self._branch_dim, 2)
        else:
            branches = torch.unflatten(hidden, 2, (engram.branches, -1))
        memory = _run_in_dtype_of(branches, engram, call.input_ids, context)
        if call.history is not None and context.state is not None:
            call.history.layers[key] = context.state
        memory = memory.movedim(2, self._branch_dim) if hidden.dim() == 4 else memory.flatten(2)
        return hidden + memory.to(hidden.dtype)

    def _cu_seqlens(
        self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        arguments = call.packing_arguments
        if arguments is None:
            return call.cu_seqlens
        own = self._signature.bind(args, kwargs)
        mask = widest(own.get("attention_mask", own.get("causal_mask")))
        is_4d = len(getattr(mask, "shape", ())) == 4
        if "position_ids" in own and arguments.get("position_ids") is not None and not is_4d:
            # Multimodal RoPE has several sets of positions. Attention goes by the layer's set.
            arguments = {**arguments, "position_ids": own["position_ids"]}
        if self._has_attention or is_4d:
            documents = packing.documents_in_attention(
                call.implementation, arguments, mask, call.layout.new_mask
            )
        else:
            documents = packing.documents_without_attention(arguments, call.history is not None)
        bounds = None if documents is None else call.layout.document_bounds(documents)
        if not torch.compiler.is_compiling():  # Compiled checkpoints allow no side effects.
            call.cu_seqlens, call.packing_arguments = bounds, None
        return bounds


_add_outside_the_graph = disable_dynamo(LayerHook._add)


def _run_in_dtype_of(hidden: Tensor, engram: Any, input_ids: Tensor, context: Context) -> Tensor:
    """In a 16-bit model, a float32 layer's matmuls are 16-bit too, as under autocast."""
    device_type = hidden.device.type
    is_mixed = hidden.dtype.itemsize == 2 and engram.query_norm.dtype == torch.float32
    run: Callable[..., Tensor] = engram
    if is_mixed and device_type != "meta" and not torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, hidden.dtype, cache_enabled=False):
            return run(hidden, input_ids, _context=context)
    return run(hidden, input_ids, _context=context)


def _with_ids_and_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    """The stack's arguments with 2-D `input_ids`, which may come from the model around it."""
    input_ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    outer = getattr(_running, "outer", None)
    if input_ids is None and outer is not None:
        _running.outer = None
        input_ids, outer_mask = outer.get("input_ids"), outer.get("attention_mask")
        embeddings = arguments.get("inputs_embeds")
        if input_ids is not None and embeddings is not None:
            _check_one_id_each(input_ids, embeddings)
        # A 4-D mask that the model made from a padding mask says no more, and costs more to read.
        if _is_padding_mask(outer_mask) and (mask is None or not _is_padding_mask(mask)):
            mask = outer_mask
    if input_ids is None:
        raise ValueError("this model's Engram layers need input_ids, not inputs_embeds")
    if isinstance(mask, Tensor) and mask.dim() == input_ids.dim():
        mask = mask.flatten(0, -2)
    return {**arguments, "input_ids": input_ids.flatten(0, -2), "attention_mask": mask}


def _is_padding_mask(mask: Any) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)


def _check_one_id_each(input_ids: Tensor, embeddings: Tensor) -> None:
    if embeddings.shape[:2] != input_ids.shape:
        raise ValueError(
            "this model's Engram layers need an id for each position, but its decoder got "
            f"{list(embeddings.shape[:2])} positions for input_ids of shape {list(input_ids.shape)}"
        )


def _will_make_cache(stack: Any, arguments: dict[str, Any]) -> bool:
    """False under the compiler, where recording for a cache would break a training step's graph."""
    use_cache = arguments.get("use_cache")
    if use_cache is None:
        use_cache = getattr(stack.config, "use_cache", False)
    return bool(use_cache) and not torch.compiler.is_compiling()


def _is_checkpointing(stack: nn.Module) -> bool:
    enabled = getattr(stack, "gradient_checkpointing", False)
    return enabled and stack.training and torch.is_grad_enabled()


def _wrap_checkpoints(stack: nn.Module) -> None:
    """Runs at each call, since enabling checkpointing sets the layers' functions anew."""
    blocks: list[Any] = [block for child in stack.children() for block in child.children()]
    for block in blocks:
        checkpoint = checkpoint_function(block)
        if "engram" in submodules(block) and checkpoint and not isinstance(checkpoint, _Checkpoint):
            set_checkpoint_function(block, _Checkpoint(checkpoint))


class _Checkpoint:
    """A layer's checkpoint function that brings the running call back for the second run."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self._checkpoint = checkpoint

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            layer = functools.partial(_run_during, getattr(_running, "call", None), layer)
        return self._checkpoint(layer, *args, **kwargs)


def _run_during(call: _Call | None, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    previous, _running.call = getattr(_running, "call", None), call
    try:
        return layer(*args, **kwargs)
    finally:
        _running.call = previous
