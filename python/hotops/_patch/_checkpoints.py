"""A non-reentrant checkpoint runs its code twice, and both runs must save the same tensors."""

from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_compiling

from hotops._private_api import has_saved_tensor_hooks, is_in_backward_pass

_last_choice: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def may_run_again() -> bool:
    """Whether such a checkpoint may be active. The compiler handles its own."""
    return not is_compiling() and has_saved_tensor_hooks()


def as_in_first_run(
    module: nn.Module, fuses: bool, choices: WeakKeyDictionary[nn.Module, bool] = _last_choice
) -> bool:
    """Whether to fuse `module`. A second run repeats the first one's choice, whatever its hooks.

    Another question about the same module needs `choices` of its own.
    """
    if not may_run_again():
        return fuses
    if is_in_backward_pass():
        return choices.get(module, fuses)
    choices[module] = fuses
    return fuses
