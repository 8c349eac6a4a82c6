"""Reads a trainer's code, and makes copies of TRL's functions that call ours."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from hotops._patch._rebound import globals_owner
from hotops._patch._stock import home_of, is_unchanged


class CannotFollow(Exception):
    """Says why TRL keeps its own head."""


def rebound(function: Any, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` in which these globals mean something else.

    The function itself runs while other code has replaced a global that it reads.
    """
    namespace, names = function.__globals__, set(_words([function.__code__]))
    if missing := meanings.keys() - (names & namespace.keys()):
        raise CannotFollow(f"{function.__code__.co_name} does not use {min(missing)}")
    owner = globals_owner(namespace)
    bindings = [(owner, name, namespace[name]) for name in sorted(names & namespace.keys())]
    changed = {**namespace, **meanings}
    changed.pop("__name__")  # Or torch.compile would read the module's globals instead.
    # The compiler caches by code object, so the copy needs its own.
    code = function.__code__.replace()
    copy = FunctionType(code, changed, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        return (copy if is_unchanged(bindings) else function)(*args, **kwargs)

    return call


def words_in_loss(trainer: object) -> set[str]:
    """The names and strings in `compute_loss`, and in each method that it may lead to."""
    found: set[str] = set()
    pending = ["compute_loss"]
    while pending:
        name = pending.pop()
        for cls in type(trainer).__mro__:
            if isinstance(method := vars(cls).get(name), FunctionType):
                words = set(_words([getattr(inspect.unwrap(method), "__code__", None)]))
                pending += words - found
                found |= words
                if name not in words:  # It doesn't call the method that it overrides.
                    break
    return found


def has_own_loss(trainer: object) -> bool:
    """Whether code outside transformers and TRL may get hold of the model's output in training."""
    owners = [vars(trainer), *map(vars, type(trainer).__mro__)]
    for name in ("compute_loss", "training_step"):
        for method in (members[name] for members in owners if name in members):
            if home_of(inspect.unwrap(method)).startswith(("transformers.", "trl.")):
                break
            words = set(_words([getattr(inspect.unwrap(method), "__code__", None)]))
            # A `training_step` that calls the one that it overrides gets only the loss from it.
            if name == "compute_loss" or name not in words or "logits" in words:
                return True
    return False


def _words(constants: Iterable[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple):  # Such as the keywords of a call.
            yield from _words(each)
        elif isinstance(each, CodeType):
            yield from _words(each.co_names + each.co_consts)
