"""Finds out whether a model can do without its padding, by running a copy on the meta device.

The answer depends on the model's code alone. It takes no weights, random numbers or collectives,
so a convolution that starts at zero is found too, and so is a router that is not yet full.
"""

import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy as shallow_copy
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn

from hotops._patch._classes import original_class
from hotops._patch._stock import home_of
from hotops._patch._varlen._layers import Packer, Shape, layers_run_by, token_dim
from hotops._patch._varlen._mask import LazyMask
from hotops._patch._varlen._per_token import MixesTokens, PerToken, tensors_in
from hotops._patch._varlen._request import LabelledCall
from hotops._patch._varlen._side_effects import side_effects_undone
from hotops._private_api import map_only, own_buffers, own_parameters, submodules

_log = logging.getLogger("hotops")
_LONG, _SHORT = (1009, 100_003), (1, 251)


class Stack(NamedTuple):
    """`run(module, args, kwargs)` is its forward, with lazy masks. `layers` names its list."""

    module: nn.Module
    layers: str
    run: Callable[..., Any]


class Verdict(NamedTuple):
    is_per_token: bool
    is_chain: bool = False  # Each layer runs once, in order, on what the one before returned.


def rehearse_stack(stack: Stack, args: Any, kwargs: dict[str, Any], shape: Shape) -> Verdict:
    """`shape` is that of the batch in these arguments."""

    def decide() -> Verdict:
        long, short = _Rehearsal(stack, _LONG), _Rehearsal(stack, _SHORT)
        for each in (long, short):
            each.call(each.copy(stack.module), *each.resized((args, kwargs), shape))
        if long.ops.scalars != short.ops.scalars:
            raise MixesTokens("its layers depend on the length of a row")
        return Verdict(True, long.is_chain() and short.is_chain())

    return _decided(decide, stack.module)


def rehearse_owner(stack: Stack, owner: LabelledCall, shape: Shape) -> Verdict:
    """Whether all that becomes of the layers' result is logits, and their loss on the labels."""

    def decide() -> Verdict:
        rehearsal = _Rehearsal(stack, _LONG, runs_layers=False)
        # Images and sounds are encoded ahead of the layers, by code that reads values.
        kwargs = {name: x for name, x in owner.kwargs.items() if not _is_media(x, shape)}
        args, kwargs = rehearsal.resized((owner.args, kwargs), shape)
        model = rehearsal.copy(owner.model)
        given = inspect.signature(model.forward).bind(*args, **kwargs).arguments | kwargs
        losses = []

        def loss(logits: Tensor, labels: Any, *_: Any, shift_labels: Any = None, **__: Any) -> Any:
            is_given = labels is given.get("labels") and shift_labels is given.get("shift_labels")
            losses.append(is_given and logits.shape[:-1] == _LONG)
            return torch.zeros(())

        model.loss_function = loss
        rehearsal.call(model, args, kwargs)
        if losses != [True]:
            raise MixesTokens("its loss is not that of each token's successor")
        return Verdict(True)

    return _decided(decide, owner.model)


def log_reason(model: nn.Module, reason: str) -> None:
    _log.info("%s keeps its padding: %s", type(model).__name__, reason)


def _decided(decide: Callable[[], Verdict], model: nn.Module) -> Verdict:
    def guarded() -> Verdict:
        try:
            with side_effects_undone(model), torch.no_grad(), torch.device("meta"):
                return decide()
        except (Exception, MixesTokens) as reason:
            log_reason(model, repr(reason))
            return Verdict(False)

    # A new thread has none of the caller's modes, such as autocast or a profiler.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(guarded).result()


class _Rehearsal(Packer):
    def __init__(self, stack: Stack, shape: Shape, runs_layers: bool = True) -> None:
        super().__init__(shape)
        self.ops = PerToken(shape)
        self._stack, self._runs_layers = stack, runs_layers
        self._copies: dict[nn.Module, Any] = {}
        self._order: list[nn.Module] = []
        self._result: Tensor | None = None  # That of the latest layer.
        self._earlier: list[ref[Tensor]] = []
        self._outside_ops = 0
        self._is_handed_on = True

    def copy(self, module: nn.Module) -> Any:
        """The module's own code, without weights or hooks."""
        if module in self._copies:
            return self._copies[module]
        cls = original_class(module)
        if cls.__module__.startswith("torch.distributed.fsdp"):  # It would start collectives.
            raise MixesTokens(f"it holds a {cls.__name__}")
        copy = self._copies[module] = object.__new__(cls)
        nn.Module.__init__(copy)
        state = vars(copy)
        for name in vars(module).keys() - {"forward", *state, *submodules(module)}:
            value = vars(module)[name]
            state[name] = shallow_copy(value) if type(value) in (list, dict) else _hollow(value)
        state |= {"training": module.training, "gradient_checkpointing": False}
        for table in (own_parameters, own_buffers):
            table(copy).update({name: _hollow(x) for name, x in table(module).items()})  # type: ignore[attr-defined]
        for name, child in submodules(module).items():
            submodules(copy)[name] = None if child is None else self.copy(child)  # type: ignore[index]
        if module is self._stack.module:
            state["forward"] = partial(self._run_stack, copy)
        elif stand_in := _stand_in(module):
            state["forward"] = stand_in
        return copy

    def resized(self, arguments: Any, shape: Shape) -> Any:
        def resize(tensor: Tensor) -> Tensor:
            if type(tensor) is LazyMask:
                return LazyMask(self.shape, torch.device("meta"), None, None, _refuse_mask)
            sizes = list(tensor.shape)
            if (at := token_dim(tensor, shape)) is not None:
                sizes[at : at + 2] = self.shape[0] if sizes[at] == shape[0] else 1, self.shape[1]
            return _hollow(tensor).new_empty(sizes)  # type: ignore[no-any-return]

        return map_only(Tensor, resize, arguments)

    def call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        with self.ops:
            output = model.forward(*args, **kwargs)
        if not self._order:
            raise MixesTokens("its layers were not called")
        results = {x.untyped_storage() for x in tensors_in(output) if self.ops.is_followed(x)}
        self._result = None
        self.forget()
        # An attribute or a list that holds on to hidden states may feed another loss.
        if len(results) > 1 or set(self.ops.followed) != results:
            raise MixesTokens("it keeps hidden states for other code")

    def is_chain(self) -> bool:
        layers = getattr(self.copy(self._stack.module), self._stack.layers)
        return self._is_handed_on and self._order == list(layers)

    def pack(self, tensor: Tensor, dim: int = 0) -> Tensor:
        shape = *tensor.shape[:dim], *self.shape, *tensor.shape[dim + 2 :]
        return self.ops.follow(tensor.new_empty(shape))

    def mask(self, padded: LazyMask) -> LazyMask:
        return LazyMask(self.shape, padded.device, padded.window, self, _refuse_mask)

    def store(self, cache: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None:
        if not (self._holds_heads(key) and self._holds_heads(value)):
            raise MixesTokens("its cache has an unusual layout")

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor | None:
        if not all(map(self._holds_heads, (query, key, value))):
            return None
        self.ops.scalars.append(scale or 0.0)
        return self.ops.follow(query.new_empty(*self.shape, query.shape[1], value.shape[3]))

    def _holds_heads(self, x: Tensor) -> bool:
        return x.dim() == 4 and x.shape[::2] == self.shape and self.ops.is_followed(x)

    def _run_stack(self, stack: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with layers_run_by(stack, self._stack.layers, self._run_layer):
            return self._stack.run(stack, args, kwargs)

    def _run_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[0].shape[:2] != self.shape:
            raise MixesTokens("its hidden states have an unusual layout")
        if self._result is not None:
            is_untouched = args[0] is self._result and self.ops.outside_ops == self._outside_ops
            # An earlier result that is still alive may be used after the last layer.
            is_only = all(each() is None for each in self._earlier)
            self._is_handed_on &= is_untouched and is_only
            self._earlier.append(ref(self._result))
        self._order.append(layer)
        rest, kwargs = self.arguments(args[1:], kwargs)
        self.ops.in_layer = True
        hidden = self.pack(args[0])
        output = layer(hidden, *rest, **kwargs) if self._runs_layers else hidden
        self.ops.in_layer = False
        self._result, *others = [output] if isinstance(output, Tensor) else output
        if self._result.shape[:2] != self.shape or tensors_in(others):
            raise MixesTokens("its layers return more than hidden states")
        self._outside_ops = self.ops.outside_ops
        return output


def _refuse_mask() -> NoReturn:
    raise MixesTokens("its attention needs a dense mask")


def _is_media(value: Any, shape: Shape) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and token_dim(value, shape) is None


def _hollow(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    return torch.empty(value.shape, dtype=dtype, device="meta")


def _stand_in(module: nn.Module) -> Callable[..., Tensor] | None:
    """For modules that treat each token by itself, in a way that the meta device can't follow."""
    forward = original_class(module).forward
    is_theirs = home_of(inspect.unwrap(forward)).startswith("transformers.")
    if is_theirs and home_of(forward) == "transformers.integrations.moe":
        return lambda hidden, *args, **kwargs: hidden.clone()  # These experts drop no token.
    if (
        isinstance(module, nn.Linear)
        and type(own_parameters(module).get("weight")) is not nn.Parameter
    ):
        weight = torch.empty(module.out_features, module.in_features)  # It may be quantised.
        return partial(nn.functional.linear, weight=weight)
    return None
