"""Runs a function on symbols, with its module and its globals behind proxies.

Each value that the code reads through a proxy becomes a guard. Nothing outside is written to, and
no function runs unless it is traced too, or is pure.
"""

import builtins
import copy
import enum
import functools
import inspect
import math
import numbers
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hotops._patch._rebound import globals_owner
from hotops._patch._stock import home_of
from hotops._patch._tracing.guards import MISSING, Guards, Path, follow
from hotops._patch._tracing.symbol import Recorder, Symbol, Unrecognised, calling_frame
from hotops._private_api import stored_member

_CONSTANTS = (type(None), numbers.Number, str, torch.dtype, enum.Enum, type(...))
_PURE_FUNCTIONS = (torch.finfo, torch.promote_types)
_IMPURE_BUILTINS = ("eval", "exec", "globals", "id", "input", "open", "print", "vars")

# Names of nodes, which also serve in reports.
CHILD_TENSOR = "a part of a child"
CHILD_ASSIGNMENT = "an assignment to a child"


def is_constant(value: Any) -> bool:
    if type(value) is dict:
        return is_constant(list(value.items()))
    if isinstance(value, (tuple, list, set, frozenset)):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


class Sandbox:
    """One run. If `is_exact`, helper functions are traced too. Otherwise they are opaque calls."""

    def __init__(
        self, recorder: Recorder, guards: Guards, is_exact: bool, is_opaque: Callable[[Any], bool]
    ) -> None:
        self.recorder = recorder
        self.guards = guards
        self.is_exact = is_exact
        self.is_opaque = is_opaque
        self._proxies: dict[int, Proxy] = {}
        self._is_unwritten: list[Callable[[], bool]] = []
        self._builtins = {
            **vars(builtins),
            **{name: functools.partial(recorder.record, name) for name in _IMPURE_BUILTINS},
            "__import__": lambda *args: self.proxy(__import__(*args)),
            "isinstance": self._isinstance,
            "len": lambda x: recorder.record("len", x) if isinstance(x, Symbol) else len(x),
            "super": self._super,
            "type": functools.partial(recorder.record, "type"),
        }

    def has_side_effects(self) -> bool:
        return not all(check() for check in self._is_unwritten)

    def proxy(self, value: Any, root: Any = MISSING, path: Path = ()) -> "Proxy":
        """The same object always gets the same proxy, so `is` works on them."""
        if id(value) not in self._proxies:
            is_shared = root is MISSING or isinstance(value, (ModuleType, type))
            source = (value, ()) if is_shared else (root, path)
            self._proxies[id(value)] = Proxy(self, value, *source)
        return self._proxies[id(value)]

    def wrap(self, value: Any, root: Any = MISSING, path: Path = ()) -> Any:
        """What the traced code gets in place of `value`."""
        if isinstance(value, _CONSTANTS):
            return value
        if is_constant(value):
            given = copy.deepcopy(value)
            self._is_unwritten.append(lambda: bool(given == value))
            return given
        if isinstance(value, Tensor):
            return self.recorder.leaf("opaque", "a tensor from outside the module", value.dtype)
        return self.proxy(value, root, path)

    def read(self, owner: "Proxy", step: str | tuple[Any]) -> Any:
        """An attribute or an item, or MISSING."""
        parent, root, path = owner.traced_value, owner.traced_root, (*owner.traced_path, step)
        if isinstance(parent, nn.Module) and isinstance(step, str):
            member = self._member(owner, step)
            if member is not MISSING:
                return member
        if isinstance(step, str) and _would_be_cached(parent, step):
            raise Unrecognised(f"it computes {step} when it first runs")
        value = follow(parent, (step,))
        is_method = getattr(value, "__self__", None) is parent  # Each read makes a new object.
        is_global = root is parent and isinstance(step, str)
        if is_constant(value) and not isinstance(value, _CONSTANTS):  # Its items may change.
            self.guards.read(root, path, copy.deepcopy(value))
        elif is_global and value is not MISSING and not is_method:
            self.guards.bind(parent, str(step), value)
            root = MISSING
        elif value is MISSING or is_constant(value) or _is_compared(value):
            self.guards.read(root, path, value)
        return value if value is MISSING else self.wrap(value, root, path)

    def _member(self, owner: "Proxy", name: str) -> Any:
        """A module's tensor, child, mode or property, none of which is read for its value."""
        module, is_root = owner.traced_value, owner.traced_root is None and not owner.traced_path
        if name == "training" and is_root:
            return self.recorder.case.training
        descriptor = getattr(type(module), name, None)
        if isinstance(descriptor, property):  # A parametrized weight, for one: don't compute it.
            return self.call(self.wrap(descriptor.fget), owner)
        member = stored_member(module, name)
        if not isinstance(member, (Tensor, nn.Module)):
            return MISSING
        if not is_root:
            return self.recorder.leaf("opaque", CHILD_TENSOR, getattr(member, "dtype", None))
        self.guards.require(name)
        if isinstance(member, Tensor):
            return self.recorder.leaf("weight", name, self.recorder.case.weight_dtype)
        if isinstance(member, (nn.ModuleList, nn.ModuleDict)):
            return self.recorder.leaf("opaque", name)
        return Proxy(self, member, None, (name,))

    def call(self, callee: "Proxy", /, *args: Any, **kwargs: Any) -> Any:
        value = callee.traced_value
        if self.is_opaque(value):
            pass
        elif isinstance(value, nn.Module):
            if callee.traced_root is None and len(callee.traced_path) == 1:
                return self.recorder.record("child", callee.traced_path[0], *args, **kwargs)
            # A module from elsewhere, such as a table of activations.
            if callee.traced_root is not None and self.is_exact:
                return callee.forward(*args, **kwargs)
        elif isinstance(value, functools.partial):
            return callee.func(*callee.args, *args, **callee.keywords | kwargs)
        elif isinstance(value, MethodType):
            if _is_users(value.__func__) and (
                self.is_exact or isinstance(value.__self__, nn.Module)
            ):
                owner = self.proxy(
                    value.__self__, callee.traced_root, (*callee.traced_path, "__self__")
                )
                return self.inline(value.__func__)(owner, *args, **kwargs)
        elif value in _PURE_FUNCTIONS or getattr(value, "__self__", None) is math:
            if is_constant((args, kwargs)):
                return self.wrap(value(*args, **kwargs))
        elif name := _torch_name(value):
            return self.recorder.record(name, *args, **kwargs)
        elif self.is_exact and _is_users(value):
            return self.inline(value)(*args, **kwargs)
        return self.recorder.leaf("opaque", value)(*args, **kwargs)

    def inline(self, function: Any) -> Callable[..., Any]:
        """A copy of `function` that reaches everything through this sandbox."""
        self.guards.bind(function, "__code__", function.__code__)  # Some tools edit one in place.
        namespace = _Globals(self, function.__globals__)
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        given = [
            cell.cell_contents if name == "__class__" else self.proxy(cell).cell_contents
            for name, cell in zip(names, cells, strict=True)
        ]
        closure = tuple(map(CellType, given))
        self._is_unwritten.append(
            lambda: (
                len(namespace) == 1
                and all(cell.cell_contents is was for cell, was in zip(closure, given, strict=True))
            )
        )
        defaults = tuple(map(self.wrap, function.__defaults__ or ()))
        inlined = FunctionType(function.__code__, namespace, None, defaults, closure)
        inlined.__kwdefaults__ = {
            k: self.wrap(v) for k, v in (function.__kwdefaults__ or {}).items()
        }
        return inlined

    def _isinstance(self, value: Any, classes: Any) -> Any:
        if isinstance(value, Symbol):
            return self.recorder.record("isinstance", value)
        if isinstance(value, Proxy) and self.is_exact:
            raise Unrecognised("it tests the class of an attribute")
        each = classes if isinstance(classes, tuple) else (classes,)
        return isinstance(_held(value), tuple(map(_held, each)))

    def _super(self, *args: Any) -> Any:
        frame = calling_frame()
        cls, owner = args or (
            frame.f_locals["__class__"],
            frame.f_locals[frame.f_code.co_varnames[0]],
        )
        order = type(owner.traced_value).__mro__
        return _Super(self, order[order.index(_held(cls)) + 1 :], owner)


class Proxy:
    """An object that the traced code reached from `root` along `path`."""

    # Names that the object itself is unlikely to have.
    __slots__ = ("traced_in", "traced_path", "traced_root", "traced_value")
    traced_in: Sandbox
    traced_path: Path
    traced_root: Any
    traced_value: Any

    def __init__(self, sandbox: Sandbox, value: Any, root: Any, path: Path) -> None:
        for name, given in zip(self.__slots__, (sandbox, path, root, value), strict=True):
            object.__setattr__(self, name, given)

    def __getattr__(self, name: str) -> Any:
        value = self.traced_in.read(self, name)
        if value is MISSING:
            raise AttributeError(name)
        return value

    def __getitem__(self, key: Any) -> Any:
        if not is_constant(key):
            return self._as_symbol()[key]
        value = self.traced_in.read(self, (key,))
        if value is MISSING:
            raise KeyError(key)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_child = isinstance(self.traced_value, nn.Module) and bool(self.traced_path)
        op = CHILD_ASSIGNMENT if is_child else f"an assignment to {name}"
        self.traced_in.recorder.record(op, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.traced_in.call(self, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.traced_value if callable(self.traced_value) else self._as_symbol())

    def __eq__(self, other: object) -> Any:
        cls: Any = type(self.traced_value)
        if self is other or cls.__eq__ is object.__eq__:
            return self is other
        return self._as_symbol() == other

    __hash__ = object.__hash__

    def __contains__(self, item: Any) -> bool:
        return item in self._as_symbol()

    def __iter__(self) -> NoReturn:
        raise Unrecognised(f"it loops over a {type(self.traced_value).__name__}")

    def _as_symbol(self) -> Any:
        return self.traced_in.recorder.leaf("opaque", f"a {type(self.traced_value).__name__}")


class _Super:
    def __init__(self, sandbox: Sandbox, bases: tuple[type, ...], owner: Proxy) -> None:
        self._sandbox, self._bases, self._owner = sandbox, bases, owner

    def __getattr__(self, name: str) -> Any:
        base = next(each for each in self._bases if name in vars(each))
        function = getattr(self._sandbox.proxy(base), name).traced_value
        if not self._sandbox.is_exact:
            function = inspect.unwrap(function)
        return functools.partial(self._sandbox.inline(function), self._owner)


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__=sandbox._builtins)
        self._real = real
        self._owner = sandbox.proxy(globals_owner(real))

    def __missing__(self, name: str) -> Any:
        if name not in self._real:
            raise KeyError(name)
        return self._owner.traced_in.read(self._owner, name)


def _held(value: Any) -> Any:
    return value.traced_value if isinstance(value, Proxy) else value


def _would_be_cached(value: Any, name: str) -> bool:
    """Whether reading the attribute would run code, and keep its result."""
    is_cached = isinstance(getattr(type(value), name, None), functools.cached_property)
    return is_cached and name not in vars(value)


def _is_compared(value: Any) -> bool:
    """Whether a guard can compare it. Of other objects, only what the code reads is guarded."""
    return isinstance(
        value, (FunctionType, BuiltinFunctionType, MethodType, type, ModuleType, Tensor)
    )


def _is_users(function: Any) -> bool:
    """Whether it is Python code from outside torch, or the forward of one of torch's modules."""
    if not isinstance(function, FunctionType):
        return False
    return not home_of(function).startswith("torch.") or function.__name__ == "forward"


def _torch_name(value: Any) -> str | None:
    """The name of a function or class of torch's own. A wrapper has another home."""
    if isinstance(value, FunctionType):
        if value.__code__.co_name != value.__name__:  # One of torch's decorators.
            return None
        home = home_of(value)
    elif isinstance(value, (BuiltinFunctionType, type)):
        home = value.__module__ or ""
    else:
        return None
    is_torchs = home.partition(".")[0] == "torch" and not _is_users(value)
    return value.__name__ if is_torchs else None
