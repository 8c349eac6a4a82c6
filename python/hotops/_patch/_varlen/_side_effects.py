"""Undoes what a user's own layers write to lists and other objects during a rehearsal."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import nn

from hotops._patch._rebound import used_globals
from hotops._patch._stock import home_of

_LIBRARIES = {"torch", "transformers", "peft", "hotops", "numpy", *sys.stdlib_module_names}
_CONTAINERS = (list, deque, set, dict)
_LARGEST_SEARCHED = 1000  # A larger dict is data.


@contextmanager
def side_effects_undone(model: nn.Module) -> Iterator[None]:
    """Restores the containers that the user's code reaches by a global, closure or attribute."""
    saved = [(each, _items(each)) for each in _containers(model)]
    try:
        yield
    finally:
        for container, items in saved:
            if list(map(id, _items(container))) == list(map(id, items)):
                continue
            container.clear()
            if isinstance(container, dict):
                half = len(items) // 2
                container.update(zip(items[:half], items[half:], strict=True))
            else:
                (container.update if isinstance(container, set) else container.extend)(items)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _is_users(home: str) -> bool:
    return home.partition(".")[0] not in _LIBRARIES


def _containers(model: nn.Module) -> list[Any]:
    pending: list[Any] = []
    for module in model.modules():
        if _is_users(type(module).__module__):
            pending += vars(module).values()
    for cls in {base for module in model.modules() for base in type(module).__mro__}:
        pending += [cls, vars(cls).get("forward")]  # A library's forward may have been replaced.
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _reached_from(value)
    return [each for each in seen.values() if isinstance(each, _CONTAINERS)]


def _reached_from(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        found = [*used_globals(value).values()] if _is_users(home_of(value)) else []
        for cell in value.__closure__ or ():  # A library's decorator may hold the user's function.
            with suppress(ValueError):  # The cell is empty.
                if _is_users(home_of(value)) or isinstance(cell.cell_contents, FunctionType):
                    found.append(cell.cell_contents)
        return found
    if isinstance(value, dict):
        return [*value.values()] if len(value) <= _LARGEST_SEARCHED else []
    if isinstance(value, type):
        return [*vars(value).values()] if _is_users(value.__module__) else []
    if isinstance(value, nn.Module):  # The rehearsal runs on copies.
        return []
    is_object = type(value) is SimpleNamespace or _is_users(type(value).__module__)
    return [vars(value)] if is_object and hasattr(value, "__dict__") else []
