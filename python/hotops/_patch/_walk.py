"""Visits each module of a model, and decides what becomes of it."""

from dataclasses import replace

from torch import nn

from hotops._patch._causal_lm import CausalLM
from hotops._patch._classes import (
    original_class,
    qualified_name,
    recipe_of,
    replaced_function,
    restore,
    swap,
)
from hotops._patch._families import RECIPES
from hotops._patch._head import Head
from hotops._patch._recipe import ModuleClass, Recipe
from hotops._patch._report import Report
from hotops._private_api import submodules


def patch(model: nn.Module, *, keep_logits: bool = False) -> Report:
    """Moves `model` onto hotops's kernels, in place, and returns a printable report.

    Parameters, state-dict keys and hooks stay as they are, and so do modules that hotops does not
    know. A transformers model that trains with labels then skips its logits, unless `keep_logits`.
    """
    _check_model("patch", model)
    report = Report()
    heads: set[nn.Module | None] = set()
    for name, module in model.named_modules():
        original = original_class(module)
        if module not in heads:
            recipe = RECIPES.get(qualified_name(original))
        else:
            recipe = Head() if original is nn.Linear else None
        if recipe is None:
            reason = "not a plain linear head" if module in heads else _near_miss(module, original)
        else:
            reason = _skip_reason(module, original, recipe)
        if reason is not None:
            report.left_alone[name] = f"{original.__name__}: {reason}"
        elif recipe is not None:
            if isinstance(recipe, CausalLM):
                recipe = replace(recipe, keep_logits=keep_logits)
                if not keep_logits:
                    heads.add(submodules(module).get("lm_head"))
            swap(module, recipe)
            report.swapped[name] = f"{original.__name__}: {recipe.summary}"
    return report


def unpatch(model: nn.Module) -> None:
    """Gives each module of `model` its original class back."""
    _check_model("unpatch", model)
    for module in model.modules():
        restore(module)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, but got {type(model).__name__}"
        )


def _skip_reason(module: nn.Module, original: ModuleClass, recipe: Recipe) -> str | None:
    if replaced := replaced_function(original, recipe):
        return f"other code has replaced {replaced}"
    if recipe_of(module) is not None:
        return None
    if "forward" in vars(module):
        return "the instance has a forward of its own"
    return recipe.skip_reason(module, original)


def _near_miss(module: nn.Module, original: ModuleClass) -> str | None:
    """Why a module that its owner may expect to be swapped is not."""
    if original.__module__.startswith("hotops."):
        return None
    for base in original.__mro__:
        if qualified_name(base) in RECIPES:
            return f"a subclass of {base.__name__}"
    return "not a model whose loss hotops knows" if "lm_head" in submodules(module) else None
