"""Results that a fused kernel made ahead of the module call that will ask for them.

The model's own code still makes that call, with whatever input it likes. It gets the result only
if the input and the modes are those that the kernel saw, so a wrong guess costs time and no more.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from hotops._private_api import autograd_modes, tensor_version

Key = tuple[int, int]  # The ids of a module and of its input.

# In place of a module, this asks for what an RMS norm made a tensor from.
NORM_INPUTS = object()

# A kernel raises one of these if the code was going to reshape, cast or move its input first.
# If the input really is bad, the code's own call raises again.
WRONG_GUESS = RuntimeError, TypeError, ValueError

# The input, which keeps its id taken, its version, the modes, and the result. An entry lasts no
# longer than the call of the module's parent.
_results: dict[Key, tuple[Tensor, int, object, Any]] = {}


def put_result(module: object, x: Tensor, modes: object, value: Any) -> Key:
    key = id(module), id(x)
    _results[key] = x, tensor_version(x), modes, value
    return key


def take_result(module: object, x: Any) -> Any:
    entry = None if is_compiling() else _results.pop((id(module), id(x)), None)
    if entry is None or entry[1] != tensor_version(x) or entry[2] != autograd_modes():
        return None
    return entry[3]


def drop_results(keys: list[Key]) -> None:
    for key in keys:
        _results.pop(key, None)
