"""Visits each module of a model, and gives it its rule."""

from torch import nn

from hotops import _C
from hotops._patch._choose import Choice, choose
from hotops._patch._classes import original_class, replaced_function, restore, rule_of, swap
from hotops._patch._logits import logits_rules
from hotops._patch._report import Report
from hotops._patch._rule import Rule
from hotops._patch._rules.fp8 import fp8_rule, precise_modules
from hotops._patch._varlen._padding import forget_verdicts
from hotops._private_api import submodules
from hotops.nn._fp8 import check_fp8_devices


def patch(model: nn.Module, *, keep_logits: bool = False, fp8: bool = False) -> Report:
    """`hotops.patch` for a module."""
    _check_model("patch", model)
    if fp8:
        check_fp8_devices(model.parameters())
    given = logits_rules(model, keep_logits)
    precise = precise_modules(model) if fp8 else {}
    choices: dict[nn.Module, Choice] = {}

    def visit(module: nn.Module) -> None:
        """Children come first, as a block's rule depends on theirs."""
        choices[module] = Choice()
        forget_verdicts(module)
        for child in submodules(module).values():
            if child is not None and child not in choices:
                visit(child)
        choices[module] = patch_module(module, given.get(module))
        if fp8 and module not in given:
            choices[module] = _with_fp8(module, choices[module], precise)
        for norm in map(module.get_submodule, choices[module].unsafe_norms):
            choices[norm] = patch_module(norm, "its input is later changed in place")

    visit(model)
    _C.clear_fp8_weight_cache()  # Some layers may have left FP8.
    report = Report()
    for name, module in model.named_modules():
        rule, reason, _ = choices[module]
        label = original_class(module).__name__
        if rule is not None:
            remark = rule.summary if reason is None else f"{rule.summary} (not all: {reason})"
            report.swapped[name] = f"{label}: {remark}"
        elif reason is not None:
            report.left_alone[name] = f"{label}: {reason}"
    return report


def _with_fp8(module: nn.Module, choice: Choice, precise: dict[nn.Module, str | None]) -> Choice:
    found = fp8_rule(module, choice.rule)
    if found is not None and module in precise:
        found = precise[module]
    if isinstance(found, Rule):
        return patch_module(module, found)
    return choice._replace(reason=choice.reason or found)


def patch_module(module: nn.Module, given: Rule | str | None = None) -> Choice:
    """Gives one module its rule: the `given` one, else the one that its code matches."""
    try:
        return _patch_module(module, given)
    except Exception as error:  # Users' classes can do anything, such as refuse to be subclassed.
        restore(module)
        return Choice(reason=f"trying to swap it raised {error!r}")


def _patch_module(module: nn.Module, given: Rule | str | None) -> Choice:
    if given is None:
        choice = choose(module)
    else:
        choice = Choice(reason=given) if isinstance(given, str) else Choice(given)
    if choice.rule is not None:
        if replaced := replaced_function(original_class(module), choice.rule):
            choice = Choice(reason=f"other code has replaced {replaced}")
        elif rule_of(module) is None and "forward" in vars(module):
            choice = Choice(reason="the instance has a forward of its own")
    if choice.rule is None:
        restore(module)
    else:
        swap(module, choice.rule)
    return choice


def unpatch(model: nn.Module) -> None:
    """Gives each module of `model` its original class back."""
    _check_model("unpatch", model)
    for module in model.modules():
        restore(module)
    _C.clear_fp8_weight_cache()


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, but got {type(model).__name__}"
        )
