"""A caller's promise that it reads the hidden states of only some padding."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from hotops._patch._transfers import Array, HostCopy, is_recorded, may_read
from hotops._private_api import is_in_autograd_function, saved_tensor_hooks


class LabelledCall(NamedTuple):
    """A call of a language model with labels. It must be shown to read only what they score."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Request:
    """`scored` gives the positions that are read besides the real tokens, or None for none."""

    def __init__(
        self, scored: Callable[[], Array] | None, owner: LabelledCall | None = None
    ) -> None:
        self.scored = scored
        self.owner = owner
        self._modes = _checkpoint_modes()

    def __enter__(self) -> None:
        self._outer, requested.request = requested.request, self

    def __exit__(self, *error: object) -> None:
        requested.request = self._outer

    def holds(self) -> bool:
        """False in a checkpoint that began later: it would run again without the request."""
        return _checkpoint_modes() == self._modes


def _checkpoint_modes() -> object:
    return saved_tensor_hooks(), is_in_autograd_function()


class _Running(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None


requested = _Running()


def skip_padding(scored: Tensor | None = None) -> AbstractContextManager[None]:
    """Lets the patched backbones that are called inside leave padding out of their layers.

    They return hidden states in the padded shape. Those are right where `attention_mask` or
    `scored`, a [batch, tokens] tensor, is not 0. Elsewhere they are finite and mean nothing.
    """
    if is_recorded() or (scored is not None and not may_read(scored)):
        return nullcontext()
    return Request(None if scored is None else HostCopy(scored != 0).read)
