"""Applies the rule of `_averaging.py` to writes to a hash's constants.

`buffers()`, `state_dict()` and the hasher's attributes give aliases that intercept writes. The
forward pass reads the plain tensors, so it pays nothing and the compiler sees no subclass.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops._private_api import (
    is_in_func_transform,
    is_registered_op,
    map_only,
    without_subclass_functions,
)
from hotops.ngram._averaging import is_multiple, is_rounded_copy, is_truncated_copy
from hotops.ngram._interception import (
    GET_DATA,
    SET_DATA,
    InterceptingTensor,
    alias_as,
    call_unintercepted,
    op_name,
    tensors_in,
)

_WRITES = {"copy_", "add_", "sub_", "mul_", "div_", "lerp_", "addcdiv_", "addcmul_", "zero_"}
_VIEWS = {"__getitem__", "flatten", "narrow", "ravel", "reshape", "select", "view", "view_as"}


class GuardedBuffers(dict[str, Any]):
    """A module's table of buffers. Indexing gives the tensors, and `items()` their aliases."""

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        super().__init__(buffers)
        self._aliases: dict[str, _ConstantAlias] = {}
        self._is_guarding = True

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __setitem__(self, name: str, tensor: Any) -> None:
        is_alias = isinstance(tensor, _ConstantAlias)
        self._aliases.pop(name, None)
        super().__setitem__(name, alias_as(Tensor, tensor) if is_alias else tensor)

    def items(self) -> Any:
        if torch.compiler.is_compiling():
            return super().items()
        return {name: self.guarded(name) for name in self}.items()

    def accepts(self, name: str, tensor: object) -> bool:
        """Whether `tensor` may replace a constant. An average may not, and a mixture raises."""
        alias = self.guarded(name) if name in self else None
        return not isinstance(alias, _ConstantAlias) or call_unintercepted(
            _is_exact_source, tensor, alias
        )

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Gives out the tensors and no aliases, while the module loads or moves them itself."""
        self._is_guarding = False
        try:
            yield
        finally:
            self._is_guarding = True

    def guarded(self, name: str) -> Any:
        """A constant's alias: the same object each time, as callers match buffers by identity."""
        buffer = self[name]
        if type(buffer) is not Tensor or not self._is_guarding or is_in_func_transform():
            return buffer
        alias = self._aliases.get(name)
        if alias is None or alias.data_ptr() != buffer.data_ptr():
            alias = self._aliases[name] = _alias_of(buffer, buffer)
        return alias


def unshared(entry: Tensor) -> Tensor:
    """A state dict's constant in memory of its own. Loading in place still reaches the module."""
    if isinstance(entry, _ConstantAlias):
        return _alias_of(entry.clone(), entry._buffer)
    return entry.clone()


class _ConstantAlias(InterceptingTensor):
    """Lets exact integers be copied into `_buffer`. Other writes are checked, then skipped."""

    _stored: Tensor  # a plain tensor with the memory of the alias
    _buffer: Tensor
    # Set when floats are computed from this alias. The next copy into it is then an average, even
    # if that has been cast back to integers.
    _was_averaged = False

    def __getattr__(self, name: str) -> Any:
        """Loaders mark the tensor that they assign, and look for the mark on the attribute."""
        try:
            return vars(vars(self)["_buffer"])[name]
        except KeyError:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}") from None

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Keeps reads of integers in a compiled graph that was given the alias as an input."""
        if torch.compiler.is_compiling() and not _may_write(function):
            with without_subclass_functions():
                result = function(*arguments, **(options or {}))
            if not (isinstance(result, Tensor) and result.is_floating_point()):
                return result
        return super().__torch_function__(function, types, arguments, options)

    @staticmethod
    def _intercept(
        function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        name = op_name(function)
        first = arguments[0] if arguments else None
        if name in _WRITES and isinstance(first, list | tuple):
            return _write_each(function, arguments, options)
        if not isinstance(first, _ConstantAlias):
            return _read(function, arguments, options)

        operands = [*arguments[1:], *options.values()]
        # No average adds a whole number to a weight, so this is a deliberate change.
        if name in ("add_", "sub_") and isinstance(operands[0], int):
            first.copy_(function(first._buffer, *arguments[1:], **options))
            return first
        if name in _WRITES:
            _write(name, first, operands)
            return first
        if name == "__setitem__":
            return _assign(first, *operands)
        if function == SET_DATA:  # FSDP moves a buffer in this way.
            if _is_exact_source(operands[0], first):
                first.data = first._stored.data = first._buffer.data = operands[0]
            return None

        result = _read(function, arguments, options)
        if name == "detach" or function == GET_DATA:
            return _alias_of(result, first._buffer)
        if isinstance(result, Tensor) and result.is_floating_point():
            first._was_averaged = True
        elif name in _VIEWS and result is not first and _shares_memory(result, first):
            return _alias_of(result, function(first._buffer, *arguments[1:], **options))
        return result


def _may_write(function: Callable[..., Any]) -> bool:
    name = op_name(function)
    return name in _WRITES or name in ("__setitem__", "detach") or function in (GET_DATA, SET_DATA)


def _read(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    # A compiled graph's first run is in a dispatch mode that refuses any subclass.
    if is_registered_op(function):
        arguments = map_only(_ConstantAlias, lambda alias: alias._stored, arguments)
    return function(*arguments, **options)


def _alias_of(tensor: Tensor, buffer: Tensor) -> _ConstantAlias:
    alias = alias_as(_ConstantAlias, tensor)
    alias._stored, alias._buffer = tensor, buffer
    return alias


def _shares_memory(view: Tensor, base: Tensor) -> bool:
    return view.dtype == base.dtype and view.untyped_storage() is base.untyped_storage()


def _assign(target: _ConstantAlias, index: Any, value: Any) -> None:
    """`target[index] = value`. One integer is a deliberate change, even if only by 1."""
    source = torch.as_tensor(value)
    if _selects_all(index):
        _write("copy_", target, [source])
    elif (source.dim() == 0 and not source.is_floating_point()) or _is_exact_source(
        source, _alias_of(target[index], target._buffer)
    ):
        target._buffer[index] = target[index] = value


def _selects_all(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _write(name: str, target: _ConstantAlias, operands: Sequence[Any]) -> None:
    if name != "copy_":
        # Each term of an average of equal constants is a multiple of them.
        if not all(is_multiple(term, target) for term in tensors_in(operands) if term.dim()):
            raise _different_hash_error()
    elif _is_exact_source(operands[0], target):
        target._buffer.copy_(*operands)
        target.copy_(target._buffer)  # An alias from `unshared` has memory of its own.


def _write_each(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """A foreach op: the aliases are handled here, and torch does the other tensors."""
    targets, *operands = arguments
    lists = [operand for operand in operands if isinstance(operand, list | tuple)]
    others = []
    for i, target in enumerate(targets):
        if isinstance(target, _ConstantAlias):
            _write(op_name(function), target, [each[i] for each in lists])
        else:
            others.append(i)

    def rest(value: Any) -> Any:
        return [value[i] for i in others] if isinstance(value, list | tuple) else value

    if others:
        function(*map(rest, arguments), **{key: rest(value) for key, value in options.items()})
    return targets


def _is_exact_source(source: object, target: _ConstantAlias) -> bool:
    """True for real constants, False for a rounded copy of the target. Anything else raises."""
    if not isinstance(source, Tensor) or source.is_meta or target.is_meta:
        return True
    if isinstance(source, _ConstantAlias):
        return True
    was_averaged, target._was_averaged = target._was_averaged, False
    if source.dtype == target.dtype and torch.equal(source.cpu(), target.cpu()):
        return True
    if source.is_floating_point() or was_averaged:
        if not is_rounded_copy(source, target):
            raise _different_hash_error()
        return False
    if is_truncated_copy(source, target):
        raise RuntimeError(
            "these integers differ from the n-gram hash's constants only as a rounded copy would. "
            "Leave integer tensors out of an average, and use load_state_dict for a checkpoint"
        )
    return True


def _different_hash_error() -> RuntimeError:
    return RuntimeError(
        "this would mix an n-gram hash's constants with different or imprecise ones. Only models "
        "with the same hash can be averaged: load one's state dict into the other first"
    )
