"""Refuses weights of Engram layers for which a transformers model has no place.

transformers, PEFT and accelerate skip such weights with at most a warning. These checks look at
the weights themselves, so it doesn't matter where they, or the model's config, came from.
"""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hotops._private_api import HF_DISTRIBUTED_LOADER, HF_WEIGHT_LOADERS
from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._transformers.record import STOP_NOTICE

# Each saved layer has one such key, and no other library's layer has.
_LAYER_MARK = "engram.embedding.hasher.multipliers"
_LAYER_KEY = re.compile(
    r"(?:^|\.)engram\.(?:modules_to_save\.[^.]+\.)?"
    r"(?:(?:embedding|key_proj|value_proj)\.|conv_weight$|(?:query|key|conv)_norm$)"
)


@functools.cache
def guard_weights(modeling: Any) -> None:
    """Adds the checks to `transformers.modeling_utils`."""
    base = modeling.PreTrainedModel
    base._load_from_state_dict = _checked(base._load_from_state_dict, _check_places)
    # from_pretrained doesn't use load_state_dict, but one of these. Not every version has the last.
    for owner, name, check in (
        *((modeling, name, _check_layer_count) for name in HF_WEIGHT_LOADERS),
        (base, HF_DISTRIBUTED_LOADER, _check_distributed_checkpoint),
    ):
        if hasattr(owner, name):
            setattr(owner, name, _checked(getattr(owner, name), check))


def _checked(load: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(load)
    def checked_load(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return load(*args, **kwargs)

    return checked_load


def _check_layer_count(model: Any, state_dict: Iterable[str], *_: Any, **__: Any) -> None:
    """It only counts, as transformers has yet to rename the keys."""
    saved = sum(key.endswith(_LAYER_MARK) for key in state_dict)
    if saved == 0:
        return
    own = sum(isinstance(module, NGramEmbedding) for module in model.modules())
    if own == 0:
        raise ValueError(f"{model.config.name_or_path or 'state_dict'}: {STOP_NOTICE}")
    if own < saved:
        raise ValueError(f"the weights hold {saved} Engram layers, but the model has only {own}")


def _check_distributed_checkpoint(model: Any, folder: str, *_: Any, **__: Any) -> None:
    from safetensors import safe_open

    keys: set[str] = set()
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            keys.update(file.keys())
    _check_layer_count(model, keys)


def _check_places(model: Any, state_dict: Iterable[str], prefix: str, *_: Any, **__: Any) -> None:
    """For `load_state_dict`, which Trainer, PEFT and accelerate call with strict=False."""
    keys = (key for key in state_dict if "engram." in key and key.startswith(prefix))
    lost = [
        key
        for key in keys
        if _LAYER_KEY.search(key) and not _has_place(model, key.removeprefix(prefix))
    ]
    if lost:
        raise RuntimeError(
            f"the model has no place for {len(lost)} weights of Engram layers, such as {lost[0]}. "
            "First call hotops.ngram.attach on it, with the arguments that it had in training. To "
            "load only the other weights, remove those keys from the state dict"
        )


def _has_place(model: nn.Module, key: str) -> bool:
    """Goes by attributes, which wrappers such as FSDP's pass on, and not by state dict keys."""
    *path, name = key.split(".")
    owner: Any = model
    for part in path:
        owner = getattr(owner, part, None)
        if owner is None or isinstance(owner, Tensor):  # A quantized weight has keys below it.
            return owner is not None
    return getattr(owner, name, True) is not None
