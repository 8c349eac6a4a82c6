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

from hotops._private_api import PEFT_PRE_INJECTION
from hotops.ngram._engram import Engram
from hotops.ngram._transformers.adapter_notice import (
    ENGRAM_NAME,
    check_layers_fit,
    includes_layers,
    with_layers,
)
from hotops.ngram._transformers.decoder import is_whole
from hotops.ngram._transformers.record import record_of

_IS_NEW = "_made_by_attach"


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model. Any other model as it is."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def mark_untrained_as_new(model: nn.Module) -> None:
    """For layers that were saved before any training."""
    for module in model.modules():
        if isinstance(module, Engram) and _is_untrained(module):
            setattr(module, _IS_NEW, True)


def _is_untrained(engram: Engram) -> bool:
    value = engram.value_proj.weight
    return is_whole(value) and not value.any()


def check_adapters_can_save_layers(model: Any) -> None:
    for config in (getattr(model, "peft_config", None) or {}).values():
        _check_can_save_layers(config)


def adopt_new_layers(model: Any, engrams: Iterable[Engram]) -> None:
    """Marks the layers as new and, if the model has an adapter already, adds them to that."""
    for engram in engrams:
        setattr(engram, _IS_NEW, True)
    base = unwrapped(model)
    if not getattr(base, "peft_config", None):
        return
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    adapted = (module for module in base.modules() if isinstance(module, BaseTunerLayer))
    active = (name for module in adapted for name in module.active_adapters)
    adapter = next(active, next(iter(base.peft_config)))
    config = base.peft_config[adapter] = copy.copy(base.peft_config[adapter])
    config.modules_to_save = with_layers(config.modules_to_save, record_of(base) or {})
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
    if name != "model" or child is None:
        return
    if isinstance(parent, _guard_peft() or ()):
        if record_of(child) is not None:
            _intercept(parent)
    elif type(parent).__module__.startswith("peft.tuners.") and _blocks_with_new_layers(child):
        raise _cannot_save_layers(parent)


def _intercept(tuner: Any) -> None:
    setattr(tuner, PEFT_PRE_INJECTION, functools.partial(_before_injection, tuner))
    tuner.inject_adapter = functools.partial(_inject_adapter, tuner)
    if hasattr(tuner, "add_weighted_adapter"):
        tuner.add_weighted_adapter = functools.partial(_add_weighted_adapter, tuner)


def _guard_peft() -> Any:
    """Returns PEFT's `BaseTuner`, or None if the program has not imported it."""
    if base := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None):
        _check_each_injection(base)
    return base


@functools.cache
def _check_each_injection(base: Any) -> None:
    """It changes the class, so that a model without Engram layers holds nothing of hotops."""
    original = base.inject_adapter

    @functools.wraps(original)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        check_layers_fit(tuner.peft_config[adapter_name], model, record_of(model))
        return original(tuner, model, adapter_name, *args, **kwargs)

    base.inject_adapter = inject_adapter


def _before_injection(tuner: Any, model: Any, config: Any, adapter_name: str) -> Any:
    """Some methods, such as VeRA, read `modules_to_save` before they inject their first adapter."""
    config = _add_layers_to_config(tuner, model, adapter_name)
    return getattr(type(tuner), PEFT_PRE_INJECTION)(tuner, model, config, adapter_name)


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    _add_layers_to_config(tuner, model, adapter_name)
    bare = [block for block in _blocks_with_new_layers(model) if isinstance(block.engram, Engram)]
    result = type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    for block in bare:
        if not isinstance(block.engram, Engram):
            _train_the_original(block.engram, adapter_name)
    for block in _blocks_with_new_layers(model):
        _inherit_hash(block.engram, adapter_name)
    return result


def _inherit_hash(wrapper: Any, adapter: str) -> None:
    """Gives a further adapter's blank layer the hash that was loaded with the first adapter.

    TRL makes its reference by adding an adapter and copying the parameters, but not the buffers.
    """
    layers = getattr(wrapper, "modules_to_save", {})
    if adapter in layers and _is_untrained(layers[adapter]):
        first = layers["default"] if "default" in layers else next(iter(layers.values()))
        if first is not layers[adapter]:
            layers[adapter].embedding.hasher.load_state_dict(first.embedding.hasher.state_dict())


def _add_layers_to_config(tuner: Any, model: Any, adapter_name: str) -> Any:
    """Returns the adapter's config, which then lists the layers if it is to train or load them."""
    config, record = tuner.peft_config[adapter_name], record_of(model) or {}
    check_layers_fit(config, model, record)
    mark_untrained_as_new(model)
    blocks = _blocks_with_new_layers(model)
    # A frozen adapter that is being loaded stays as it was saved.
    if blocks and not config.inference_mode:
        _check_can_save_layers(config)
        _check_no_overlap(config.modules_to_save or (), model, blocks)
    elif not includes_layers(config):
        return config
    # A copy, since the user may give the same config to a model without Engram layers.
    config = tuner.peft_config[adapter_name] = copy.copy(config)
    config.modules_to_save = with_layers(config.modules_to_save, record)
    return config


def _add_weighted_adapter(tuner: Any, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    """PEFT would give the new adapter the base model's layers in place of the trained ones."""
    for name in adapters:
        if includes_layers(tuner.peft_config.get(name)):
            raise ValueError(
                f"add_weighted_adapter can't combine the Engram layers of adapter {name!r}"
            )
    return type(tuner).add_weighted_adapter(tuner, adapters, *args, **kwargs)


def _blocks_with_new_layers(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        for name, child in module.named_children()
        if name == ENGRAM_NAME and hasattr(child, _IS_NEW)
    ]


def _train_the_original(wrapper: Any, adapter: str) -> None:
    """Swaps the layer with PEFT's copy of it, so that what `attach` returned is what trains."""
    original, duplicate = wrapper.original_module, wrapper.modules_to_save[adapter]
    original.requires_grad_(duplicate.query_norm.requires_grad).train(duplicate.training)
    wrapper.modules_to_save[adapter] = original
    wrapper.original_module = duplicate.requires_grad_(False)


def _check_can_save_layers(config: Any) -> None:
    if config.is_prompt_learning or not hasattr(config, "modules_to_save"):
        raise _cannot_save_layers(config)


def _cannot_save_layers(method: object) -> ValueError:
    return ValueError(
        f"PEFT's {type(method).__name__} can't train new Engram layers and save them with the "
        "adapter. Use a method that can, such as LoRA"
    )


def _check_no_overlap(entries: Iterable[str], model: nn.Module, blocks: list[Any]) -> None:
    """PEFT would put one wrapper inside another, and save an adapter that it can't load."""
    layers = [block.engram for block in blocks]
    parts = {part for layer in layers for part in layer.modules()}
    for name, module in model.named_modules():
        for entry in entries:
            is_named = f".{name}".endswith(f".{entry}") and module not in layers
            if is_named and not parts.isdisjoint(module.modules()):
                raise ValueError(
                    f"modules_to_save has {entry!r}, but {name} contains a new Engram layer or is "
                    "part of one. Those layers are saved anyway, so list only other modules"
                )


_guard_peft()  # For the models that exist already.
register_module_module_registration_hook(_intercept_new_tuner)
