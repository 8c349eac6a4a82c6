"""A non-reentrant checkpoint runs its code twice, and both runs must save the same tensors."""

from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_compiling

from hotops._private_api import active_checkpoint, has_saved_tensor_hooks, is_in_backward_pass

# By checkpoint and by the module's id: several forward passes may precede one backward pass.
Choices = WeakKeyDictionary[object, dict[int, bool]]

_first_choices: Choices = WeakKeyDictionary()


def may_run_again() -> bool:
    """Whether such a checkpoint may be active. The compiler handles its own."""
    return not is_compiling() and has_saved_tensor_hooks()


def as_in_first_run(module: nn.Module, fuses: bool, choices: Choices = _first_choices) -> bool:
    """Whether to fuse `module`. A second run repeats the first one's choice, whatever its hooks.

    Another question about the same module needs `choices` of its own.
    """
    if not may_run_again():
        return fuses
    made = choices.setdefault(active_checkpoint() or module, {})
    if is_in_backward_pass():
        return made.get(id(module), fuses)
    made[id(module)] = fuses
    return fuses
