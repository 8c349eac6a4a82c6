"""Makes PEFT train new Engram layers in full, and save them with the adapter.

PEFT freezes all that it was not told about, and a layer that is frozen at zero does nothing. So
layers that `attach` made are added to the adapter's `modules_to_save`. Trained layers that were
loaded with the model are in its checkpoint, and PEFT treats them as any other part of it.
"""

import copy
import functools
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hotops.ngram._engram import Engram

_NAME = "engram"
_IS_NEW = "_made_by_attach"


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model. Any other model as it is."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def mark_as_new(engram: Engram) -> None:
    setattr(engram, _IS_NEW, True)


def adopt_new_layers(model: Any, engrams: Iterable[Engram]) -> None:
    """Marks the layers as new and, if the model has an adapter already, adds them to that."""
    for engram in engrams:
        mark_as_new(engram)
    base = unwrapped(model)
    if not getattr(base, "peft_config", None):
        return
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    adapted = (module for module in base.modules() if isinstance(module, BaseTunerLayer))
    active = (name for module in adapted for name in module.active_adapters)
    adapter = next(active, next(iter(base.peft_config)))
    _add_to_modules_to_save(base.peft_config, adapter)
    for block in _blocks_with_new_layers(base):
        wrapper = ModulesToSaveWrapper(block.engram, adapter)  # type: ignore[no-untyped-call]
        wrapper.set_adapter(adapter)
        block.engram = wrapper.train(block.training)
        _train_the_original(wrapper, adapter)
    for module in model.modules():
        if isinstance(module, BaseTuner):
            _intercept(module)


def _intercept_new_tuner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module registration hook of torch's. It sees a PEFT tuner take its model.

    PEFT has no hook of its own, and that moment is the last before it injects the adapter.
    """
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if name == "model" and isinstance(parent, getattr(tuners, "BaseTuner", ())):
        _intercept(parent)


def _intercept(tuner: Any) -> None:
    tuner.inject_adapter = functools.partial(_inject_adapter, tuner)


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    config = tuner.peft_config[adapter_name]
    blocks = _blocks_with_new_layers(model)
    if not blocks:
        del tuner.inject_adapter  # All other models are left with PEFT as it is.
        _check_layers_exist(model, config)
    elif not config.inference_mode:  # A frozen adapter that is being loaded stays as it was saved.
        _add_to_modules_to_save(tuner.peft_config, adapter_name)
    bare = [block for block in blocks if isinstance(block.engram, Engram)]
    result = type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    for block in bare:
        if not isinstance(block.engram, Engram):
            _train_the_original(block.engram, adapter_name)
    return result


def _blocks_with_new_layers(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if any(name == _NAME and hasattr(child, _IS_NEW) for name, child in module.named_children())
    ]


def _add_to_modules_to_save(configs: dict[str, Any], adapter: str) -> None:
    # A copy, since the user may give the same config to a model without Engram layers.
    config = configs[adapter] = copy.copy(configs[adapter])
    listed = list(config.modules_to_save or ())
    config.modules_to_save = listed if _NAME in listed else [*listed, _NAME]


def _train_the_original(wrapper: Any, adapter: str) -> None:
    """Swaps the layer with PEFT's copy of it, so that what `attach` returned is what trains."""
    original, duplicate = wrapper.original_module, wrapper.modules_to_save[adapter]
    original.requires_grad_(duplicate.query_norm.requires_grad).train(duplicate.training)
    wrapper.modules_to_save[adapter] = original
    wrapper.original_module = duplicate.requires_grad_(False)


def _check_layers_exist(model: nn.Module, config: Any) -> None:
    """PEFT would load the rest of the adapter, and drop the weights that have no place."""
    if _NAME in (getattr(config, "modules_to_save", None) or ()) and not any(
        name.endswith(_NAME) for name, _ in model.named_modules()
    ):
        raise ValueError(
            "this adapter includes Engram layers, but the model has none. First call "
            "hotops.ngram.attach on the model, with the arguments that it had in training"
        )


register_module_module_registration_hook(_intercept_new_tuner)
