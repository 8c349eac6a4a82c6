"""Lets a module finish its own loading inside transformers' from_pretrained."""

from typing import Any

import torch
from torch import Tensor

from hotops._private_api import HF_INITIALIZED, own_buffers, own_parameters


class FinishesLoading(torch.nn.Module):
    """from_pretrained skips load_state_dict, and can initialize only transformers' modules.

    It builds on the meta device, assigns each loaded tensor with a mark, assigns uninitialized
    memory for the others, and then marks each module. That last step calls `_finish_loading`.
    """

    def _finish_loading(self, absent: list[str]) -> None:
        """`absent` names the tensors that the checkpoint did not give."""
        raise NotImplementedError

    def _is_loading(self, name: str, value: Tensor | None) -> bool:
        """Whether from_pretrained is assigning `value`. It or the old value may be uninitialized.

        A shared module gets an assignment for each of its names in the model.
        """
        if hasattr(self, HF_INITIALIZED):
            return False
        old = own_buffers(self).get(name)
        if hasattr(value, HF_INITIALIZED) or hasattr(old, HF_INITIALIZED):
            return True
        if value is None or old is None:
            return False
        return name in self.__dict__.get("_replaced", ()) and value.dtype == old.dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not hasattr(self, HF_INITIALIZED):
            old = own_buffers(self).get(name, own_parameters(self).get(name))
            if old is not None and (old.is_meta or hasattr(old, HF_INITIALIZED)):
                self.__dict__.setdefault("_replaced", {})[name] = old
        elif name == HF_INITIALIZED and (replaced := self.__dict__.pop("_replaced", None)):
            absent = []
            for key, old in replaced.items():
                if hasattr(getattr(self, key), HF_INITIALIZED):
                    continue
                if old.is_meta:
                    absent.append(key)
                else:  # A shared module, which the checkpoint holds under another name.
                    super().__setattr__(key, old)
            self._finish_loading(absent)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.__dict__.pop("_replaced", None)  # With assign=True, these came from a checkpoint.
