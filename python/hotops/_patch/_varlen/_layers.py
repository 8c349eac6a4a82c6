"""Runs a stack's layers on one row of tokens, while its own code sees the padded batch.

Embeddings, positions and rotary tables are thus made as ever, whatever the model does there.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._varlen._layout import Layout
from hotops._patch._varlen._mask import LazyMask
from hotops._patch._varlen._sequences import Sequences
from hotops._private_api import submodules

CACHE_NAMES = ("cache", "past_key_values")


Shape = tuple[int, int]


def token_dim(tensor: Tensor, shape: Shape) -> int | None:
    """Where a batch's two dimensions start. Multimodal positions have another one in front."""
    if tensor.shape[:2] in (shape, (1, shape[1])):
        return 0
    return 1 if tensor.shape[1:3] == shape else None


class _Proxy:
    def __init__(self, target: Any, call: Callable[..., Any]) -> None:
        self._target, self._call = target, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return type(self._target)


class _Layer(_Proxy):
    """A layer, as its stack sees it for one call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._target, args, kwargs)


class _Cache(_Proxy):
    """Has its keys and values stored, and gives attention those that it brought."""

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._call(self._target, key, value, *args, **kwargs)
        return key, value


# By stack, and then by the thread that is calling it.
_runs: dict[nn.Module, dict[int, Callable[..., Any]]] = {}
_runs_lock = threading.Lock()


@contextmanager
def layers_run_by(stack: nn.Module, name: str, run: Callable[..., Any]) -> Iterator[None]:
    """Makes the stack call `run(layer, args, kwargs)` for each layer of its list `name`.

    Other threads that call the stack meanwhile get their own `run`, or the layers as they are.
    """
    with _runs_lock:
        runs = _runs.setdefault(stack, {})
        if not runs:
            dispatch = partial(_dispatch, runs)
            stack.__dict__[name] = [_Layer(layer, dispatch) for layer in submodules(stack)[name]]
        runs[threading.get_ident()] = run
    try:
        yield
    finally:
        with _runs_lock:
            del runs[threading.get_ident()]
            if not runs:
                del _runs[stack], stack.__dict__[name]


def _dispatch(runs: dict[int, Callable[..., Any]], layer: nn.Module, args: Any, kwargs: Any) -> Any:
    run = runs.get(threading.get_ident())
    return layer(*args, **kwargs) if run is None else run(layer, args, kwargs)


class Packer(ABC):
    """Finds the arguments of a layer that have an entry for each token, and converts each once."""

    def __init__(self, shape: Shape) -> None:
        from transformers import DynamicCache

        self.shape = shape
        self._cache_class = DynamicCache
        self._converted: dict[int, tuple[Any, Any]] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """`args` are those after the hidden states."""
        return [*map(self._convert, args)], {k: self._convert(v) for k, v in kwargs.items()}

    def forget(self) -> None:
        """A cache's proxy refers back to this, and so would wait for the garbage collector."""
        self._converted.clear()

    @abstractmethod
    def pack(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """The batch's two dimensions start at `dim`."""

    @abstractmethod
    def mask(self, padded: LazyMask) -> LazyMask: ...

    @abstractmethod
    def store(self, cache: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None: ...

    def _convert(self, value: Any) -> Any:
        if value is None or type(value) is bool:
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = value, self._new(value)
        return self._converted[id(value)][1]

    def _new(self, value: Any) -> Any:
        if type(value) is LazyMask:
            return self.mask(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._convert, value))
        if isinstance(value, Tensor) and (dim := token_dim(value, self.shape)) is not None:
            return self.pack(value, dim)
        return _Cache(value, self.store) if type(value) is self._cache_class else value


class Unpadded(Packer):
    """`places` are the tokens to keep. `last` is the layer after which to restore the padding.

    If that is None, the stack's code looks at the hidden states between layers.
    """

    def __init__(
        self, shape: Shape, layout: Layout, places: Tensor, last: nn.Module | None
    ) -> None:
        super().__init__(shape)
        self._layout, self._places, self._last = layout, places, last
        self._is_packed = False

    def run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if self._is_packed else self.pack(args[0])
        rest, kwargs = self.arguments(args[1:], kwargs)
        output = layer(hidden, *rest, **kwargs)
        self._is_packed = self._last is not None and layer is not self._last
        if self._is_packed:
            return output
        if isinstance(output, Tensor):
            return self._unpack(output)
        return self._unpack(output[0]), *output[1:]

    def pack(self, tensor: Tensor, dim: int = 0) -> Tensor:
        places = self._places.to(tensor.device)
        if tensor.shape[dim] < self.shape[0]:  # All rows share it.
            places = places % self.shape[1]
        return tensor.flatten(dim, dim + 1).index_select(dim, places).unsqueeze(dim)

    def mask(self, padded: LazyMask) -> LazyMask:
        sequences, device = Sequences(self._layout, padded.window), padded.device
        shape = 1, self._layout.length
        return LazyMask(
            shape, device, padded.window, sequences, partial(sequences.dense_mask, device)
        )

    def store(self, cache: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None:
        padded = (self._unpack(x.transpose(1, 2)).transpose(1, 2) for x in (key, value))
        cache.update(*padded, *args, **kwargs)

    def _unpack(self, packed: Tensor) -> Tensor:
        tokens = packed.squeeze(0)
        padded = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
        padded.index_copy_(0, self._places.to(tokens.device), tokens)
        return torch.unflatten(padded, 0, self.shape)
