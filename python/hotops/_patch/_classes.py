"""Changes the class of one module, and changes it back."""

import inspect
from typing import Any

from torch import nn

from hotops._patch._recipe import ModuleClass, Recipe, bare_forward

# These give a module a subclass of their own, which must stay on top of ours.
_TORCH_WRAPPERS = ("torch.distributed.", "torch.nn.utils.parametrize")

_subclasses: dict[tuple[ModuleClass, Recipe], ModuleClass] = {}


def qualified_name(cls: type) -> str:
    """The same before and after a swap, for transformers' classes."""
    return f"{cls.__module__}.{cls.__name__}"


def recipe_of(module: nn.Module) -> Recipe | None:
    return getattr(type(module), "_hotops_recipe", None)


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
    if (original, recipe) not in _subclasses:
        _subclasses[original, recipe] = _derive(original, recipe)
    return _subclasses[original, recipe]


def _derive(original: ModuleClass, recipe: Recipe) -> ModuleClass:
    base = recipe.base(original)
    members = recipe.members(original)
    # Trainer and generate read the signature. `functools.wraps` would also set `__wrapped__`,
    # which accelerate follows to its end when it unwraps a model.
    members["forward"].__signature__ = inspect.signature(base.forward)
    members["forward"].__doc__ = base.forward.__doc__
    # transformers knows classes by name and module: for `architectures`, `_no_split_modules`
    # and the recording of hidden states.
    members.update(
        __module__=base.__module__,
        __doc__=base.__doc__,
        __reduce_ex__=_reduce,
        _hotops_original=original,
        _hotops_recipe=recipe,
    )
    return type(base.__name__, (base,), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would look the subclass up by name, and find the original."""
    return _blank, (module._hotops_original, module._hotops_recipe), module.__getstate__()


def _blank(original: ModuleClass, recipe: Recipe) -> nn.Module:
    return object.__new__(_subclass(original, recipe))
