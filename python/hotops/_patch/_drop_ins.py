"""torch's own modules, which become their subclasses in hotops.nn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

import hotops.nn
from hotops._patch._recipe import ModuleClass, Recipe, positional_names
from hotops._patch._stock import Function, torch_function
from hotops.nn._fast_path import is_ordinary

# The function of torch.nn.functional that each module calls.
_FUNCTIONS = {
    "CrossEntropyLoss": "cross_entropy",
    "Dropout": "dropout",
    "GELU": "gelu",
    "LayerNorm": "layer_norm",
    "RMSNorm": "rms_norm",
    "Softmax": "softmax",
}


@dataclass(frozen=True)
class DropIn(Recipe):
    summary = "hotops's kernel"

    def base(self, original: ModuleClass) -> ModuleClass:
        drop_in: ModuleClass = getattr(hotops.nn, original.__name__)
        return drop_in

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [torch_function(_FUNCTIONS[original.__name__])]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        drop_in = self.base(original)
        input_name = positional_names(original)[0]

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            input = args[0] if args else kwargs.get(input_name)
            is_ours = isinstance(input, Tensor) and is_ordinary(input)
            # torch.fx traces into a subclass, and only our Dropout then still follows `eval()`.
            is_ours = is_ours or (original is nn.Dropout and isinstance(input, Proxy))
            # A wrapper may hold on to this function after `unpatch`.
            cls = drop_in if is_ours and isinstance(module, drop_in) else original
            return cls.forward(module, *args, **kwargs)

        return forward
