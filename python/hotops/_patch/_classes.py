"""Changes the class of one module, and changes it back."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hotops._patch._recipe import ModuleClass, Recipe, bare_forward
from hotops._patch._stock import Binding, is_stock, is_unchanged, snapshot

# These give a module a subclass of their own, which must stay on top of ours.
_TORCH_WRAPPERS = ("torch.distributed.", "torch.nn.utils.parametrize")

# By original class, recipe and the ids of the functions that the subclass stands in for.
_subclasses: dict[tuple[ModuleClass, Recipe, tuple[int, ...]], ModuleClass] = {}


def qualified_name(cls: type) -> str:
    """The same before and after a swap, for transformers' classes."""
    return f"{cls.__module__}.{cls.__name__}"


def recipe_of(module: nn.Module) -> Recipe | None:
    return getattr(type(module), "_hotops_recipe", None)


def active_recipe(module: nn.Module) -> Recipe | None:
    """The module's recipe, unless a call would run code that has replaced part of it."""
    cls: Any = type(module)
    bindings = getattr(cls, "_hotops_bindings", None)
    if bindings is None or cls.forward is not cls._hotops_forward or not is_unchanged(bindings):
        return None
    recipe: Recipe = cls._hotops_recipe
    return recipe


def replaced_function(original: ModuleClass, recipe: Recipe) -> str | None:
    """Names a function that the recipe would bypass, but that other code has replaced."""
    if not is_stock(original.forward, "forward", original.__module__):
        return "the forward of its class"
    return next((each.path for each in recipe.inlined(original) if not each.is_stock()), None)


def original_class(module: nn.Module) -> ModuleClass:
    """The class that the module was built as."""
    cls = type(module)
    while _is_torch_wrapper(cls):
        cls = cls.__bases__[-1]
    original: ModuleClass = vars(cls).get("_hotops_original", cls)
    return original


def swap(module: nn.Module, recipe: Recipe) -> None:
    _set_class(module, _subclass(original_class(module), recipe))


def restore(module: nn.Module) -> None:
    if recipe_of(module) is not None:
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


def _subclass(original: ModuleClass, recipe: Recipe) -> ModuleClass:
    bindings = None
    if replaced_function(original, recipe) is None:  # Unpickling gets here even if one is.
        bindings = ((original, "forward", original.forward), *snapshot(recipe.inlined(original)))
    key = original, recipe, tuple(id(value) for _, _, value in bindings or ())
    if key not in _subclasses:
        _subclasses[key] = _derive(original, recipe, bindings)
    return _subclasses[key]


def _guarded_forward(
    original: ModuleClass, recipe: Recipe, bindings: tuple[Binding, ...] | None
) -> Callable[..., Any]:
    ours = original.forward if bindings is None else recipe.forward(original)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if bindings is not None and is_unchanged(bindings):
            return ours(module, *args, **kwargs)
        return original.forward(module, *args, **kwargs)

    # The compiler caches by code object, and allows each only a few compilations.
    forward.__code__ = forward.__code__.replace()
    return forward


def _derive(
    original: ModuleClass, recipe: Recipe, bindings: tuple[Binding, ...] | None
) -> ModuleClass:
    base = recipe.base(original)
    forward: Any = _guarded_forward(original, recipe, bindings)
    # Trainer and generate read the signature. `functools.wraps` would also set `__wrapped__`,
    # which accelerate follows to its end when it unwraps a model.
    forward.__signature__ = inspect.signature(base.forward)
    forward.__doc__ = base.forward.__doc__
    # transformers knows classes by name and module: for `architectures`, `_no_split_modules`
    # and the recording of hidden states.
    members = {
        "forward": forward,
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_hotops_original": original,
        "_hotops_recipe": recipe,
        "_hotops_bindings": bindings,
    }
    cls: Any = type(base.__name__, (base,), members)
    cls._hotops_forward = cls.forward  # transformers wraps a layer's forward as the class is made.
    subclass: ModuleClass = cls
    return subclass


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would look the subclass up by name, and find the original."""
    return _blank, (module._hotops_original, module._hotops_recipe), module.__getstate__()


def _blank(original: ModuleClass, recipe: Recipe) -> nn.Module:
    return object.__new__(_subclass(original, recipe))
