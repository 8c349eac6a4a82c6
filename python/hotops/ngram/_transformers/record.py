"""The record of a model's Engram layers in its config, from which they are rebuilt on loading."""

import copy
from typing import Any

from torch import nn

from hotops.ngram._engram import Engram
from hotops.ngram._transformers.decoder import Branches

RECORD_KEY = "hotops_engram"
FORMAT_VERSION = 1
# transformers' own from_pretrained would drop the layers, with only a logged warning. But it
# validates these keys of config.json and quotes a bad value in its error, even where hotops is not
# installed. There are two because callers often override the first.
STOP_KEYS = ("attn_implementation", "experts_implementation")
STOP_NOTICE = "this model has Engram layers, so load it with hotops.ngram.from_pretrained"
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def make_record(engram: Engram, branches: Branches) -> dict[str, Any]:
    """What rebuilds the layers' shapes. The multipliers and the token map go with the weights."""
    embedding, hasher = engram.embedding, engram.embedding.hasher
    record = {
        "format_version": FORMAT_VERSION,
        "has_token_map": hasher.token_map is not None,
        "hasher": {
            "vocab_size": hasher.vocab_size,
            "orders": list(hasher.orders),
            "heads": hasher.heads,
            "layer_ids": list(hasher.layer_ids),
            "pad_id": hasher.pad_id,
            "scheme": hasher.scheme,
            "eos_id": hasher.eos_id,
            "primes": hasher._readable("primes").tolist(),
            "offsets": hasher._readable("offsets").tolist(),
        },
        "layer": {
            "head_dim": embedding.head_dim,
            "sparse": embedding.sparse,
            "pin_memory": embedding.pin_memory,
            "conv_kernel": engram.conv_kernel,
            "bias": engram.value_proj.bias is not None,
            "norm_eps": None if engram.norm_eps is None else float(engram.norm_eps),
        },
    }
    if branches != Branches():
        record["branches"] = branches._asdict()
    return record


def write_record(model: Any, stack: Any, record: dict[str, Any]) -> None:
    # Other models may have been built from the same config, so the model gets a copy. But a model
    # without a head may be part of a larger one, which will save the config that they share.
    if model.base_model is not model:
        _copy_configs(model)
    # A multimodal model's text part can be saved or loaded alone, with its own config.
    for config in model.config, stack.config:
        setattr(config, RECORD_KEY, record)
        for key in STOP_KEYS:
            setattr(config, key, STOP_NOTICE)


def record_of(model: nn.Module) -> dict[str, Any] | None:
    """The record of the attached layers in `model`, or None if it has none."""
    if not any(isinstance(module, Engram) for module in model.modules()):
        return None
    configs = (vars(module).get("config") for module in model.modules())
    return next(filter(None, (getattr(config, RECORD_KEY, None) for config in configs)), None)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of from_pretrained's options that say where its files are."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def read_config(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """The contents of a saved model's config.json."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig.get_config_dict(source, **hub_options(options))[0]


def read_record(config: dict[str, Any], source: object) -> dict[str, Any]:
    """The checked record in the contents of a config.json."""
    record = find_record(config)
    if record is None:
        raise ValueError(
            f"{source}: found no config.json that describes Engram layers. Load a model that has "
            "none with transformers, then call attach"
        )
    if record.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{source}: expected Engram layers of format version {FORMAT_VERSION}, "
            f"but got {record.get('format_version')!r}. A later version needs a newer hotops"
        )
    if missing := [key for key in ("has_token_map", "hasher", "layer") if key not in record]:
        raise ValueError(f"{source}: {RECORD_KEY} in config.json lacks {missing}")
    return record


def find_record(config: dict[str, Any]) -> dict[str, Any] | None:
    """Also looks in the configs of a multimodal model's parts."""
    parts = {key: value for key, value in config.items() if isinstance(value, dict)}
    if RECORD_KEY in parts:
        return parts[RECORD_KEY]
    return next(filter(None, map(find_record, parts.values())), None)


def _copy_configs(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)
