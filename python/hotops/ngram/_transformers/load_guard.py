"""Keeps transformers' own from_pretrained from dropping a saved model's Engram layers.

It either loads them or raises. Checkpoints without Engram layers are not affected.
"""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hotops.ngram._transformers.record import RECORD_KEY, STOP_NOTICE, find_record, read_config

# Takes a model class and the options of transformers' from_pretrained, and returns the model.
Loader = Callable[[Any, dict[str, Any]], Any]

# True while hotops itself calls transformers' from_pretrained.
is_loading = ContextVar("is_loading", default=False)
_loaders: dict[type, dict[str, Loader]] = {}


def redirect(model_class: Any, source: str, loader: Loader) -> None:
    """Makes `model_class.from_pretrained(source)` call `loader`, in this process.

    TRL builds its reference model with that call, and its GRPO trainer takes none from the user.
    """
    if model_class not in _loaders:
        loaders = _loaders[model_class] = {}
        inherited = model_class.from_pretrained.__func__

        def from_pretrained(
            cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
        ) -> Any:
            name = pretrained_model_name_or_path
            is_known = str(name) in loaders and not args and not is_loading.get()
            # The folder may since have been overwritten with a plain model.
            if is_known and find_record(read_config(name, options)) is not None:
                return loaders[str(name)](cls, options)
            return inherited(cls, name, *args, **options)

        from_pretrained.__doc__ = inherited.__doc__
        model_class.from_pretrained = classmethod(from_pretrained)
    _loaders[model_class][source] = loader


def _refuse_loading_without_layers(parent: Any, name: str, child: nn.Module | None) -> None:
    """A module registration hook of torch's, for callers who override the notice in config.json.

    It recognises from_pretrained by what that does first: it builds a model on the meta device.
    """
    if "config" not in vars(parent) or next(parent.children(), None) is not None:
        return
    modeling, config = sys.modules.get("transformers.modeling_utils"), parent.config
    if (
        isinstance(parent, getattr(modeling, "PreTrainedModel", ()))
        and torch.get_default_device().type == "meta"
        and not is_loading.get()
        and _has_layers(config)
    ):
        raise ValueError(f"{config.name_or_path}: {STOP_NOTICE}")


def _has_layers(config: Any) -> bool:
    """The caller may have given a config of their own, so this also looks in the folder's."""
    if RECORD_KEY in vars(config):
        return True
    saved = Path(config.name_or_path, "config.json")
    is_local = bool(config.name_or_path) and os.path.isfile(saved)
    return is_local and f'"{RECORD_KEY}"'.encode() in saved.read_bytes()


register_module_module_registration_hook(_refuse_loading_without_layers)
