"""Lets stored pickles, such as those of `torch.save(model)`, find what has moved since."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

# Each module that no longer exists, and the new home of each of its names that a pickle may hold.
# A class whose attributes have changed also needs a `__setstate__` or defaults on the class.
MOVED_MODULES = {
    "hotops.ngram._combined": {"CombinedOptimizer": "hotops.optim:CombinedOptimizer"},
    "hotops.ngram._optimizer": {"SparseRowAdam": "hotops.optim:SparseRowAdam"},
    "hotops.ngram._hooks": {
        "StackHooks": "hotops.ngram._transformers.pickled_hooks:PickledStackHooks",
        "add_memory": "hotops.ngram._transformers.pickled_hooks:pickled_layer_hook",
        "_Checkpoint": "hotops.ngram._transformers.hooks:_Checkpoint",
    },
    "hotops._patch._causal_lm": {"CausalLM": "hotops._patch._unpickling:PatchAgain"},
    **{
        f"hotops._patch._{module}": dict.fromkeys(rules, "hotops._patch._unpickling:TraceAgain")
        for module, *rules in [
            ("activations", "GELU"),
            ("attention", "RotaryAttention"),
            ("decoder", "Decoder"),
            ("drop_ins", "DropIn"),
            ("head", "Head"),
            ("layer", "DecoderLayer"),
            ("linears", "Conv1D"),
            ("mlp", "GatedMLP"),
            ("norms", "LayerNorm", "RMSNorm"),
        ]
    },
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home = MOVED_MODULES[self.__name__].get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(home)


sys.modules.update({name: _MovedModule(name) for name in MOVED_MODULES})
