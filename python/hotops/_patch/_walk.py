"""Visits each module of a model, and gives it its rule."""

from torch import nn

from hotops._patch._choose import Choice, choose
from hotops._patch._classes import original_class, replaced_function, restore, rule_of, swap
from hotops._patch._logits import logits_rules
from hotops._patch._report import Report
from hotops._patch._rule import Rule
from hotops._patch._varlen._padding import forget_verdicts
from hotops._private_api import submodules


def patch(model: nn.Module, *, keep_logits: bool = False) -> Report:
    """Moves `model` onto hotops's kernels, in place, and returns a printable report.

    Parameters, state-dict keys and hooks stay as they are, and so does code that hotops does not
    recognise. In training, logits are computed only if something reads them, unless `keep_logits`.
    """
    _check_model("patch", model)
    given = logits_rules(model, keep_logits)
    choices: dict[nn.Module, Choice] = {}

    def visit(module: nn.Module) -> None:
        """Children come first, as a block's rule depends on theirs."""
        choices[module] = Choice()
        forget_verdicts(module)
        for child in submodules(module).values():
            if child is not None and child not in choices:
                visit(child)
        choices[module] = patch_module(module, given.get(module))
        for norm in map(module.get_submodule, choices[module].unsafe_norms):
            choices[norm] = patch_module(norm, "its input is later changed in place")

    visit(model)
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


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, but got {type(model).__name__}"
        )
