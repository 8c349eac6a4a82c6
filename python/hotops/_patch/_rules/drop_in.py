"""torch's own modules, which become their subclasses in hotops.nn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

import hotops.nn
from hotops._patch._ahead import take_result
from hotops._patch._norm_call import NormCall, NormRule, is_better_compiled
from hotops._patch._rule import ModuleClass, Rule, positional_names
from hotops._patch._stock import Function, torch_function
from hotops._private_api import own_parameters
from hotops.nn._fast_path import is_ordinary

# The function of torch.nn.functional that each module calls.
DROP_INS: dict[ModuleClass, str] = {
    nn.CrossEntropyLoss: "cross_entropy",
    nn.Dropout: "dropout",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    nn.Softmax: "softmax",
}


@dataclass(frozen=True)
class DropIn(Rule):
    summary = "hotops's kernel"

    def base(self, original: ModuleClass) -> ModuleClass:
        drop_in: ModuleClass = getattr(hotops.nn, original.__name__)
        return drop_in

    def inlined(self, original: ModuleClass) -> list[Function]:
        forward = Function(original.__module__, f"{original.__name__}.forward")
        return [forward, torch_function(DROP_INS[original])]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        drop_in = self.base(original)
        input_name = positional_names(original)[0]
        is_norm = isinstance(self, NormRule)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            input: Any = args[0] if args else kwargs.get(input_name)
            is_ours = is_ordinary(input)
            if is_ours and is_norm:
                if (result := take_result(module, input)) is not None:
                    return result
                is_ours = not is_better_compiled(input)
            # torch.fx traces into a subclass, and only our Dropout then still follows `eval()`.
            is_ours = is_ours or (original is nn.Dropout and isinstance(input, Proxy))
            # A wrapper may hold on to this function after `unpatch`.
            cls = drop_in if is_ours and isinstance(module, drop_in) else original
            return cls.forward(module, *args, **kwargs)

        return forward


@dataclass(frozen=True)
class TorchNorm(DropIn, NormRule):
    def call_for(self, norm: Any, x: Tensor, dtype: torch.dtype) -> NormCall | None:
        shape, parameters = norm.normalized_shape, own_parameters(norm)
        is_layer_norm = isinstance(norm, nn.LayerNorm)
        # A parametrized weight is not among them, and may be computed only once a call.
        if len(parameters) != 1 + is_layer_norm or x.shape[-len(shape) :] != shape:
            return None
        weight, bias = parameters["weight"], parameters.get("bias")
        if not all(each is None or is_ordinary(each) for each in (weight, bias)):
            return None
        return NormCall(shape, weight, bias, is_layer_norm, norm.eps, 0.0, None)


def drop_in_rule(original: ModuleClass) -> DropIn:
    return TorchNorm() if original in (nn.LayerNorm, nn.RMSNorm) else DropIn()
