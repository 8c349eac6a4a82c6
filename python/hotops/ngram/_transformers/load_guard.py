"""Keeps transformers' own from_pretrained from dropping a saved model's Engram layers.

It either loads them or raises. Checkpoints without Engram layers are not affected.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hotops.ngram._transformers.lost_weights import guard_weights
from hotops.ngram._transformers.record import RECORD_KEY, STOP_NOTICE, find_record, read_config

# Takes a model class and the options of transformers' from_pretrained, and returns the model.
Loader = Callable[[Any, dict[str, Any]], Any]

# True while hotops itself calls transformers' from_pretrained.
is_loading = ContextVar("is_loading", default=False)
# The options that choose among the models at one path or Hub id, with their defaults.
_CHOICES = {"revision": "main", "subfolder": "", "variant": None}
_loaders: dict[type, dict[str, tuple[Loader, dict[str, Any]]]] = {}


def redirect(model_class: Any, source: str, first_options: dict[str, Any], loader: Loader) -> None:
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
            if str(name) in loaders and not args and not is_loading.get():
                load, choices = loaders[str(name)]
                _check_chooses_too(name, choices, options)
                # The folder may since have been overwritten with a plain model.
                if find_record(read_config(name, options)) is not None:
                    return load(cls, options)
            return inherited(cls, name, *args, **options)

        from_pretrained.__doc__ = inherited.__doc__
        model_class.from_pretrained = classmethod(from_pretrained)
    choices = {
        name: value
        for name, default in _CHOICES.items()
        if (value := first_options.get(name)) and value != default
    }
    _loaders[model_class][source] = loader, choices


def _check_chooses_too(source: object, choices: dict[str, Any], options: dict[str, Any]) -> None:
    """TRL knows only the path, and would take another model for its reference."""
    # PEFT's auto classes pass revision=None when they know of none.
    given = options.keys() - ({"revision"} if options.get("revision") is None else set())
    if omitted := {name: value for name, value in choices.items() if name not in given}:
        defaults = {name: _CHOICES[name] for name in omitted}
        raise ValueError(
            f"{source}: the model with Engram layers was loaded with {omitted}, which this call "
            "lacks. Pass that too (in TRL, as model_init_kwargs), or save that model to a folder "
            f"of its own and load it from there. For the other model, pass {defaults}"
        )


def _guard_transformers() -> Any:
    """Returns `PreTrainedModel`, or None if the program has not imported it: that takes seconds."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if base := getattr(modeling, "PreTrainedModel", None):
        guard_weights(modeling)
    return base


def _refuse_loading_without_layers(parent: Any, name: str, child: nn.Module | None) -> None:
    """A module registration hook of torch's, for callers who override the notice in config.json.

    It recognises from_pretrained by what that does first: it builds a model on the meta device.
    """
    if "config" not in vars(parent) or next(parent.children(), None) is not None:
        return
    if (
        isinstance(parent, _guard_transformers() or ())
        and torch.get_default_device().type == "meta"
        and not is_loading.get()
        and RECORD_KEY in vars(parent.config)
    ):
        raise ValueError(f"{parent.config.name_or_path}: {STOP_NOTICE}")


_guard_transformers()  # For the models that exist already.
register_module_module_registration_hook(_refuse_loading_without_layers)
