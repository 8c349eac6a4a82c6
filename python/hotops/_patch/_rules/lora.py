"""PEFT's LoRA on a linear layer, which the rules of its parents also fuse with its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hotops._patch._bypass import Bypasses, bypass_test
from hotops._patch._classes import active_rule, original_class, rule_of
from hotops._patch._logits._head import Head
from hotops._patch._rule import ModuleClass, Rule
from hotops._patch._rules.fp8 import fp8_parameters
from hotops._patch._stock import Function, torch_function
from hotops._private_api import submodules
from hotops.nn._fast_path import is_ordinary, linear_parameters
from hotops.nn._sublayer import Adapter, Layer, sublayer

# Their linear layers differ only in how they call the base layer, and in what they can merge.
_HOMES = {
    f"peft.tuners.lora.{name}" for name in ("layer", "aqlm", "awq", "bnb", "eetq", "gptq", "hqq")
}


@dataclass(frozen=True)
class Lora(Rule):
    summary = "LoRA fused with its matmul"

    def inlined(self, original: ModuleClass) -> list[Function]:
        owner = _forwards_owner(original)
        return [
            Function(owner.__module__, f"{owner.__name__}.forward"),
            Function(nn.Dropout.__module__, "Dropout.forward"),
            torch_function("dropout"),
        ]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            bypasses = bypass_test(args[0]) if len(args) == 1 and not kwargs else None
            if bypasses is None or (adapter := _adapter(layer, bypasses)) is None:
                return original.forward(layer, *args, **kwargs)
            x, base = args[0], submodules(layer)["base_layer"]
            if (operands := _base_operands(base, adapter, bypasses)) is not None:
                results = sublayer(x, [operands])
                return results[0] if results else original.forward(layer, x)
            return _add_adapter(base(x), x, adapter)

        return forward


def layer_operands(layer: Any, bypasses: Bypasses) -> Layer | None:
    """Those of a linear layer, with or without LoRA. None if it has to be called."""
    if type(layer) is nn.Linear:
        parameters = linear_parameters(layer, bypasses)
        return None if parameters is None else (*parameters, None, False)
    if type(active_rule(layer)) is not Lora:
        return _base_operands(layer, None, bypasses)
    if not bypasses(layer):
        return None
    adapter = _adapter(layer, bypasses)
    is_known = adapter is not None or _adds_nothing(layer)
    return _base_operands(submodules(layer)["base_layer"], adapter, bypasses) if is_known else None


def _adds_nothing(layer: Any) -> bool:
    if layer.disable_adapters:
        return not layer.merged  # Or PEFT's forward has to unmerge it.
    return layer.merged or not any(name in layer.lora_A for name in layer.active_adapters)


def _base_operands(layer: Any, adapter: Adapter | None, bypasses: Bypasses) -> Layer | None:
    if (parameters := linear_parameters(layer, bypasses)) is not None:
        return *parameters, adapter, False
    parameters = fp8_parameters(layer, bypasses)
    return None if parameters is None else (*parameters, adapter, True)


def _adapter(layer: Any, bypasses: Bypasses) -> Adapter | None:
    """None unless one plain adapter is active."""
    if layer.disable_adapters or layer.merged:
        return None
    children = submodules(layer)
    down = submodules(children["lora_A"])
    names = [name for name in layer.active_adapters if name in down]
    if len(names) != 1 or (name := names[0]) in layer.lora_variant:
        return None
    a = linear_parameters(down[name], bypasses)
    b = linear_parameters(submodules(children["lora_B"])[name], bypasses)
    dropout, scale = submodules(children["lora_dropout"])[name], layer.scaling[name]
    if a is None or b is None or a[1] is not None or not isinstance(scale, (int, float)):
        return None
    if not bypasses(dropout):
        return None
    if type(dropout) is nn.Identity:
        return a[0], *b, scale, 0.0
    if original_class(dropout) is not nn.Dropout or dropout.inplace:
        return None
    return a[0], *b, scale, dropout.p if dropout.training else 0.0


def _add_adapter(base_output: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
    """For a base layer with a matmul of its own, such as a quantised one."""
    if is_ordinary(base_output) and (
        results := sublayer(x, [(None, None, adapter, False)], base_output=base_output)
    ):
        return results[0]
    a, b, bias, scale, probability = adapter
    hidden = nn.functional.linear(nn.functional.dropout(x.to(a.dtype), probability), a)
    return (base_output + nn.functional.linear(hidden, b, bias) * scale).to(base_output.dtype)


def _forwards_owner(cls: ModuleClass) -> type:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def is_adapted(module: Any) -> bool:
    """Whether it is one of PEFT's wrappers of a layer."""
    return any(base.__name__ == "BaseTunerLayer" for base in type(module).__mro__)


def recognise_lora(layer: Any) -> tuple[Lora | None, str | None]:
    """The rule of one of PEFT's wrappers, and why PEFT's code runs for all or some adapters."""
    owner = _forwards_owner(original_class(layer))
    if isinstance(rule_of(layer.get_base_layer()), Head):
        return None, None  # The loss takes this adapter in.
    is_linear_lora = owner.__module__ in _HOMES and "Linear" in owner.__name__
    if not (is_linear_lora and hasattr(layer, "lora_variant")):
        return None, "hotops fuses only LoRA on linear layers"
    variants = sorted({type(each).__name__ for each in layer.lora_variant.values()})
    reason = f"PEFT's own code runs its {', '.join(variants)}" if variants else None
    if sum(name in layer.lora_A for name in layer.active_adapters) > 1:
        reason = "PEFT's own code runs while several adapters are active"
    if any(isinstance(scale, Tensor) for scale in layer.scaling.values()):
        reason = "PEFT's own code runs an adapter that is prepared for hot swapping"
    return (Lora() if len(layer.lora_variant) < len(layer.lora_A) else None), reason


def patches_new_adapters(original: ModuleClass) -> dict[str, Any]:
    """Members for a parent's subclass, so that PEFT may also come after the patch."""

    def set_attribute(parent: nn.Module, name: str, value: Any) -> None:
        original.__setattr__(parent, name, value)
        if isinstance(value, nn.Module) and is_adapted(value):
            from hotops._patch._walk import patch_module  # It needs every rule.

            patch_module(value)

    return {"__setattr__": set_attribute}
