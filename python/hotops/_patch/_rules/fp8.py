"""Linear layers whose matmuls run in FP8, and which of a model's layers those are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hotops.nn
from hotops._patch._bypass import Bypasses
from hotops._patch._classes import active_rule, original_class
from hotops._patch._logits import logits_rules
from hotops._patch._logits._head import Head
from hotops._patch._rule import ModuleClass, Rule
from hotops._patch._rules.transposed_linear import TransposedLinear
from hotops._patch._stock import Function, torch_function
from hotops._private_api import is_fsdp_managed, own_parameters
from hotops.nn._fast_path import is_ordinary
from hotops.nn._fp8 import fp8_linear

_ALIGNMENT = 16
# The matmuls' gain grows as inputs * outputs, and the cost of quantising as inputs + outputs. They
# meet at about this ratio, which is that of a square layer of 768.
_MIN_RATIO = 384
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HEAD_NAMES = {"lm_head", "head", "embed_out", "classifier", "score"}


@dataclass(frozen=True)
class Fp8Linear(Rule):
    weight: str = "weight"
    bias: str = "bias"
    is_transposed: bool = False
    summary = "matmuls in FP8"

    def inlined(self, original: ModuleClass) -> list[Function]:
        if original is not nn.Linear:
            return []
        return [Function(original.__module__, "Linear.forward"), torch_function("linear")]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            inputs = (*args, *kwargs.values())
            if len(inputs) != 1:
                return original.forward(layer, *args, **kwargs)
            weight: Tensor = getattr(layer, self.weight)
            return fp8_linear(inputs[0], weight, getattr(layer, self.bias), self.is_transposed)

        return forward


def fp8_parameters(layer: Any, bypasses: Bypasses) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of an FP8 layer, if a fused op may read them instead of calling it."""
    rule = active_rule(layer)
    if type(rule) is not Fp8Linear or rule.is_transposed or not bypasses(layer):
        return None
    parameters: Any = own_parameters(layer)
    # A parametrized weight or bias is not among them.
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    return (weight, bias) if is_ordinary(weight) and (bias is None or is_ordinary(bias)) else None


def fp8_rule(module: Any, rule: Rule | None) -> Fp8Linear | str | None:
    """Or why this linear layer stays as it is. `rule` is the one that it has without FP8."""
    if isinstance(module, hotops.nn.Linear) and module.fp8:
        return None  # It needs no rule.
    if isinstance(rule, TransposedLinear):
        ours = Fp8Linear(rule.weight, rule.bias, is_transposed=True)
        widths = getattr(module, rule.weight).shape
    elif original_class(module) in (nn.Linear, hotops.nn.Linear):
        ours, widths = Fp8Linear(), (module.in_features, module.out_features)
    else:
        return "its class has no FP8 form" if isinstance(module, nn.Linear) else None
    weight = own_parameters(module).get(ours.weight)
    if weight is not None and type(weight) is not nn.Parameter and not is_fsdp_managed(module):
        return f"FP8 can't take a {type(weight).__name__} as its weight"
    if weight is not None and weight.dtype not in _DTYPES:
        return f"FP8 can't take a weight of {weight.dtype}"
    if len(widths) != 2 or 0 in widths or widths[0] * widths[1] < _MIN_RATIO * sum(widths):
        return "too small to gain from FP8"
    if any(width % _ALIGNMENT for width in widths):
        return f"FP8 needs widths that are multiples of {_ALIGNMENT}"
    return ours


def precise_modules(model: nn.Module) -> dict[nn.Module, str | None]:
    """Those that stay out of FP8 whatever their size, each with the report's remark, if any."""
    heads = {each for each, rule in logits_rules(model, False).items() if isinstance(rule, Head)}
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    found: dict[nn.Module, str | None] = {}
    for parent in model.modules():
        children = dict(parent.named_children())
        for name, child in children.items():
            is_tied = (
                isinstance(child, nn.Linear) and id(own_parameters(child).get("weight")) in tables
            )
            is_loss = isinstance(child, hotops.nn.LinearCrossEntropyLoss)
            if child in heads or name in _HEAD_NAMES or is_tied or is_loss:
                found |= dict.fromkeys(child.modules(), "a head stays out of FP8")
            elif _is_router(name, child, has_experts="experts" in children):
                found |= dict.fromkeys(child.modules(), "a router stays out of FP8")
            elif "base_layer" in children and name != "base_layer":
                found |= dict.fromkeys(child.modules())  # PEFT's adapters
    return found


def _is_router(name: str, module: nn.Module, has_experts: bool) -> bool:
    # A router's class, such as a top-k gate, may have a linear layer inside.
    is_named = "router" in name or type(module).__name__.endswith(("Router", "Gate", "Gating"))
    return is_named or (has_experts and hasattr(module, "out_features"))
