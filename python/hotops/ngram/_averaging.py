"""Keeps weight averaging from corrupting a hash's constants.

Averaging code treats every tensor in `buffers()` or `state_dict()` as a weight. In float32 a
multiplier loses its low bits, and the hash would then fetch other rows. But the average of equal
constants is those constants, so a rounded copy is only compared with the module's value and never
stored. Different constants have no average, and raise an error.

`buffers()` and `state_dict()` give aliases that apply this rule to in-place writes. The hasher's
attributes stay plain tensors, so ops and the compiler see no subclass.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ngram._interception import (
    GET_DATA,
    SET_DATA,
    InterceptingTensor,
    alias_as,
    op_name,
    tensors_in,
)

# The relative error of a few float32 operations.
_ROUNDING = 1e-6
# That of a long float32 EMA. Its two weights don't sum to exactly 1, which moves a value by up to
# 3e-8 / (1 - decay).
_DRIFT = 3e-4
_MAX_SUMMED_MODELS = 255

_WRITES = {"copy_", "add_", "sub_", "mul_", "div_", "lerp_", "addcdiv_", "addcmul_", "zero_"}


def was_rounded(saved: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint's constants have passed through floats. Exact multipliers are odd."""
    return any(
        value.is_floating_point() or (name == "multipliers" and not (value % 2).all())
        for name, value in saved.items()
        if not value.is_meta
    )


def unmatched_constants(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """The names in `saved` whose values are not a rounded copy of those in `own`."""
    is_plain_cast = all(
        value.is_floating_point() and not value.frac().any() for value in saved.values()
    )

    def matches(value: Tensor, exact: Tensor) -> bool:
        if _is_rounded_copy(value, exact, _ROUNDING if is_plain_cast else _DRIFT):
            return True
        # The settings are bytes, which overflow in `sum(values) / count`.
        return exact.dtype == torch.uint8 and any(
            _is_rounded_copy(value, exact * count / count, _ROUNDING)
            for count in range(2, _MAX_SUMMED_MODELS + 1)
        )

    return [name for name in saved if not matches(saved[name], own[name])]


def is_truncated_copy(value: Tensor, exact: Tensor) -> bool:
    """Whether integers differ from `exact`, but only as an average cast back to integers would."""
    return not torch.equal(value.cpu(), exact.cpu()) and _is_rounded_copy(value, exact)


def _is_rounded_copy(value: Tensor, exact: Tensor, tolerance: float = _DRIFT) -> bool:
    """Whether `value` could have come from averaging `exact` with itself."""
    if value.shape != exact.shape:
        return False
    truncation = 0 if value.is_floating_point() else 1
    value, exact = (tensor.cpu().double().flatten() for tensor in (value, exact))
    error, allowed = value - exact, tolerance * exact
    if not ((-allowed - truncation <= error) & (error <= allowed)).all():
        return False
    # Drift can exceed the gap between two ids. But rounding keeps equal values equal and the others
    # in order, which another token map would not.
    order = exact.argsort()
    steps, noise = value[order].diff(), 2 * _ROUNDING * exact[order][1:]
    return bool(((steps >= -noise) & ((exact[order].diff() > 0) | (steps <= noise))).all())


def _is_multiple(value: Tensor, exact: Tensor) -> bool:
    if value.shape != exact.shape:
        return False
    value, exact = value.cpu().double(), exact.cpu().double()
    scaled = exact * (value.sum() / exact.sum().clamp(min=1))
    return bool(((value - scaled).abs() <= _ROUNDING * scaled.abs()).all())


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
        if not self._is_guarding or torch.compiler.is_compiling():
            return super().items()
        return {name: self._alias(name) for name in self}.items()

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Makes `items()` give the tensors, while the module loads or moves them itself."""
        self._is_guarding = False
        try:
            yield
        finally:
            self._is_guarding = True

    def _alias(self, name: str) -> Any:
        """The same object each time, as callers match buffers by identity."""
        buffer = self[name]
        if type(buffer) is not Tensor:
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

    _buffer: Tensor
    # Set when floats are computed from this alias. The next copy into it is then an average, even
    # if that has been cast back to integers.
    _was_averaged = False

    @staticmethod
    def _intercept(
        function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        name = op_name(function)
        first = arguments[0] if arguments else None
        if name in _WRITES and isinstance(first, list | tuple):
            return _write_each(function, arguments, options)
        if not isinstance(first, _ConstantAlias):
            return function(*arguments, **options)

        operands = [*arguments[1:], *options.values()]
        if name in _WRITES:
            _write(name, first, operands)
            return first
        if name == "__setitem__" and _selects_all(operands[0]):
            return _write("copy_", first, [torch.as_tensor(operands[1])])
        if function == SET_DATA:  # FSDP moves a buffer in this way.
            if _is_exact_source(operands[0], first):
                first.data = first._buffer.data = operands[0]
            return None

        result = function(*arguments, **options)
        if name == "detach" or function == GET_DATA:
            return _alias_of(result, first._buffer)
        if isinstance(result, Tensor) and result.is_floating_point():
            first._was_averaged = True
        return result


def _alias_of(tensor: Tensor, buffer: Tensor) -> _ConstantAlias:
    alias = alias_as(_ConstantAlias, tensor)
    alias._buffer = buffer
    return alias


def _selects_all(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _write(name: str, target: _ConstantAlias, operands: Sequence[Any]) -> None:
    if name != "copy_":
        # Each term of an average of equal constants is a multiple of them.
        if not all(_is_multiple(term, target) for term in tensors_in(operands) if term.dim()):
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
    if source.is_floating_point() or was_averaged:
        if not _is_rounded_copy(source, target):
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
