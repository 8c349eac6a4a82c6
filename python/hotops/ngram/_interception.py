"""Support for the tensor subclasses that intercept writes: the hash's constants and host tables."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from hotops._private_api import disable_dynamo

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Subclass = TypeVar("_Subclass", bound=Tensor)

# Parameter's __torch_function__ calls the function with every subclass's handler turned off.
_NO_INTERCEPTION: Any = torch.nn.Parameter.__torch_function__

# What a handler is called with for `tensor.data` and `tensor.data = ...`.
GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def call_unintercepted(
    function: Callable[..., _Result], *arguments: Any, **options: Any
) -> _Result:
    result: _Result = _NO_INTERCEPTION(function, (), arguments, options)
    return result


_call_outside_graph = disable_dynamo(call_unintercepted)


def unintercepted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a hot path, where a handler would add microseconds to each use of a tensor."""

    @functools.wraps(function)
    def wrapper(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        result: _Result = _NO_INTERCEPTION(function, (), arguments, options)
        return result

    return wrapper


def alias_as(subclass: type[_Subclass], tensor: Tensor) -> _Subclass:
    """A detached tensor of this class, with the memory and the version counter of `tensor`."""
    alias: Any = call_unintercepted(Tensor.detach, tensor)
    alias.__class__ = subclass
    return alias  # type: ignore[no-any-return]


def op_name(function: Callable[..., Any]) -> str:
    """The bare name: "add_" for `Tensor.add_`, `torch._foreach_add_` and `aten.add_.Tensor`."""
    return getattr(function, "__name__", "").partition(".")[0].removeprefix("_foreach_")


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class InterceptingTensor(Tensor):
    """Sends each torch function that is called on it through `_intercept`.

    It pickles and copies as a plain tensor, so that `torch.load` needs no class of ours.
    """

    @staticmethod
    def _intercept(
        function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        """Stands in for `function(*arguments, **options)`. Its own calls are not intercepted."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        call = _call_outside_graph if torch.compiler.is_compiling() else call_unintercepted
        return call(cls._intercept, function, arguments, options or {})

    def _plain(self) -> Tensor:
        return alias_as(Tensor, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())
