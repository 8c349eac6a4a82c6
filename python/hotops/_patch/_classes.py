"""Changes the class of one module, and changes it back."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hotops._patch._rule import ModuleClass, Rule, bare_forward
from hotops._patch._stock import Binding, is_unchanged, snapshot

# These give a module a subclass of their own, which must stay on top of ours.
_TORCH_WRAPPERS = ("torch.distributed.", "torch.nn.utils.parametrize")

# By original class, rule and the ids of the functions that the subclass stands in for.
_subclasses: dict[tuple[ModuleClass, Rule, tuple[int, ...]], ModuleClass] = {}


def rule_of(module: nn.Module) -> Rule | None:
    return getattr(type(module), "_hotops_rule", None)


def active_rule(module: nn.Module) -> Rule | None:
    """The module's rule, unless a call would run code that has replaced part of it."""
    cls: Any = type(module)
    check = getattr(cls, "_hotops_check", None)
    if check is None or cls.forward is not cls._hotops_forward or not check(module):
        return None
    rule: Rule = cls._hotops_rule
    return rule


def replaced_function(original: ModuleClass, rule: Rule) -> str | None:
    """Names a function that the rule would bypass, but that other code has replaced."""
    return next((each.path for each in rule.inlined(original) if not each.is_stock()), None)


def original_class(module: nn.Module) -> ModuleClass:
    """The class that the module was built as."""
    cls = type(module)
    while _is_torch_wrapper(cls):
        cls = cls.__bases__[-1]
    original: ModuleClass = vars(cls).get("_hotops_original", cls)
    return original


def swap(module: nn.Module, rule: Rule) -> None:
    _set_class(module, _subclass(original_class(module), rule))


def restore(module: nn.Module) -> None:
    if rule_of(module) is not None:
        _set_class(module, original_class(module))


def _is_torch_wrapper(cls: ModuleClass) -> bool:
    return (
        cls.__module__.startswith(_TORCH_WRAPPERS)
        and cls.__name__.endswith(cls.__bases__[-1].__name__)
        and bare_forward(cls) is bare_forward(cls.__bases__[-1])
    )


def _set_class(module: nn.Module, cls: ModuleClass) -> None:
    module.__class__ = _rewrap(type(module), cls)


def _rewrap(current: ModuleClass, cls: ModuleClass) -> ModuleClass:
    if not _is_torch_wrapper(current):
        return cls
    *mixins, inner = current.__bases__
    # transformers gives each subclass of a layer a forward, which is tied to the old base.
    members = {name: value for name, value in vars(current).items() if name != "forward"}
    return type(current.__name__, (*mixins, _rewrap(inner, cls)), members)


def _subclass(original: ModuleClass, rule: Rule) -> ModuleClass:
    bindings: tuple[Binding, ...] | None = None
    if rule.calls_original:
        bindings = ()
    elif replaced_function(original, rule) is None:  # Unpickling gets here even if one is.
        bindings = ((original, "forward", original.forward), *snapshot(rule.inlined(original)))
    key = original, rule, tuple(id(value) for _, _, value in bindings or ())
    if key not in _subclasses:
        _subclasses[key] = _derive(original, rule, bindings)
    return _subclasses[key]


def _check(rule: Rule, bindings: tuple[Binding, ...] | None) -> Callable[[nn.Module], bool]:
    if bindings is None:
        return lambda module: False
    return rule.check() or (lambda module: is_unchanged(bindings))


def _guarded_forward(
    original: ModuleClass, rule: Rule, check: Callable[[nn.Module], bool]
) -> Callable[..., Any]:
    ours = rule.forward(original)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if check(module):
            return ours(module, *args, **kwargs)
        return original.forward(module, *args, **kwargs)

    # The compiler caches by code object, and allows each only a few compilations.
    forward.__code__ = forward.__code__.replace()
    return forward


def _derive(original: ModuleClass, rule: Rule, bindings: tuple[Binding, ...] | None) -> ModuleClass:
    base = rule.base(original)
    check = _check(rule, bindings)
    forward: Any = _guarded_forward(original, rule, check)
    # Trainer and generate read the signature. `functools.wraps` would also set `__wrapped__`,
    # which accelerate follows to its end when it unwraps a model.
    forward.__signature__ = inspect.signature(base.forward)
    forward.__doc__ = base.forward.__doc__
    # transformers knows classes by name and module: for `architectures`, `_no_split_modules`
    # and the recording of hidden states.
    members = {
        **rule.members(original),
        "forward": forward,
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_hotops_original": original,
        "_hotops_rule": rule,
        "_hotops_check": staticmethod(check),
    }
    cls: Any = type(base.__name__, (base,), members)
    cls._hotops_forward = cls.forward  # transformers wraps a layer's forward as the class is made.
    subclass: ModuleClass = cls
    return subclass


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would look the subclass up by name, and find the original."""
    return _blank, (module._hotops_original, module._hotops_rule), module.__getstate__()


def _blank(original: ModuleClass, rule: Rule) -> nn.Module:
    return object.__new__(_subclass(original, rule))
