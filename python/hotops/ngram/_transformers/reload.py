"""from_pretrained: loads a transformers model that was saved with Engram layers attached."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from hotops.ngram._engram import Engram
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._transformers import adapters, load_guard
from hotops.ngram._transformers.attach import add_layers, check_transformers_version
from hotops.ngram._transformers.decoder import Branches, find_decoder
from hotops.ngram._transformers.record import STOP_KEYS, hub_options, read_config, read_record

_ENGRAM_KEY = re.compile(r"(?:^|\.)(\d+)\.engram\.(.+)")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: type | None = None,
    sparse: bool | None = None,
    pin_memory: bool | None = None,
    engram_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Loads what `save_pretrained` saved after `attach`: the model with its Engram layers.

    Args:
        model_class: A `PreTrainedModel` subclass to load it as, such as one with another head.
        sparse, pin_memory, engram_dtype: Of the Engram layers. Like the class, they are as saved
            unless given.
        options: For transformers' `from_pretrained`, such as `dtype` and `device_map`. A 16-bit
            `dtype` leaves float32 Engram layers as they are.
    """
    import transformers

    check_transformers_version()
    source = os.fspath(name_or_path)
    config = read_config(source, options)
    read_record(config, source)
    expected = model_class or (config.get("architectures") or ["no architecture"])[0]
    found = model_class or getattr(transformers, str(expected), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"{source}: expected one of transformers' own models, but got {expected}. "
            "Pass the model's PreTrainedModel subclass as model_class"
        )
    overrides = {"sparse": sparse, "pin_memory": pin_memory}
    overrides = {name: value for name, value in overrides.items() if value is not None}

    def load(cls: Any, options: dict[str, Any]) -> Any:
        record = read_record(read_config(source, options), source)
        record["layer"] |= overrides
        return _load(cls, source, record, engram_dtype, options)

    result = load(found, options)
    load_guard.redirect(found, source, options, load)
    return result


def _load(
    model_class: Any,
    source: str,
    record: dict[str, Any],
    engram_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Any:
    # The checkpoint's multipliers and token map replace the ones made here.
    size = record["hasher"].get("vocab_size", 0)
    token_map = torch.arange(size, device="cpu") if record["has_token_map"] else None
    hasher = NGramHasher(token_map=token_map, **record["hasher"])
    branches = Branches(**record.get("branches", {}))
    saved_dtypes = {} if engram_dtype else _saved_dtypes(source, options)
    is_cast = (options.get("dtype") or options.get("torch_dtype") or "auto") != "auto"

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        # transformers picks a model's loss and its weights' old names by its class.
        model.__class__ = model_class
        model_class.__init__(model, *args, **kwargs)
        decoder = find_decoder(model)
        for engram in add_layers(model, decoder, branches, hasher, record["layer"], engram_dtype):
            _set_dtypes(engram, saved_dtypes, model.dtype if is_cast else None)

    members = {"__init__": build, "__module__": model_class.__module__}
    loader: Any = type(model_class.__name__, (model_class,), members)
    previous = load_guard.is_loading.set(True)
    try:
        model, report = loader.from_pretrained(
            source, **{**dict.fromkeys(STOP_KEYS), **options, "output_loading_info": True}
        )
    finally:
        load_guard.is_loading.reset(previous)
    for kind, verb in ("missing_keys", "lack"), ("unexpected_keys", "also hold"):
        if keys := sorted(key for key in report[kind] if ".engram." in key):
            raise ValueError(f"{source}: the weights contradict config.json, as they {verb} {keys}")
    for module in model.modules():
        if isinstance(module, Engram):
            _adopt_loaded_hash(module.embedding.hasher)
    adapters.mark_untrained_as_new(model)
    return (model, report) if options.get("output_loading_info") else model


def _saved_dtypes(source: str, options: dict[str, Any]) -> dict[tuple[int, str], torch.dtype]:
    """By decoder layer and parameter. It reads only the files' headers."""
    from transformers.modeling_utils import load_state_dict

    return {
        (int(match[1]), match[2]): tensor.dtype
        for file in _weight_files(source, options)
        for key, tensor in load_state_dict(file, map_location="meta").items()
        if (match := _ENGRAM_KEY.search(key))
    }


def _weight_files(source: str, options: dict[str, Any]) -> list[str]:
    """Those that hold Engram layers. If there are none, transformers will report it."""
    from transformers.utils.hub import cached_file

    def find(name: str) -> str:
        return str(cached_file(source, name, **hub_options(options)))

    variant = f".{options['variant']}" if options.get("variant") else ""
    for stem, suffix in ("model", "safetensors"), ("pytorch_model", "bin"):
        with contextlib.suppress(OSError):
            return [find(f"{stem}{variant}.{suffix}")]
        with contextlib.suppress(OSError):
            index = json.loads(Path(find(f"{stem}.{suffix}.index{variant}.json")).read_bytes())
            names = {name for key, name in index["weight_map"].items() if _ENGRAM_KEY.search(key)}
            return [find(name) for name in sorted(names)]
    return []


def _set_dtypes(
    engram: Engram, saved: dict[tuple[int, str], torch.dtype], requested: torch.dtype | None
) -> None:
    """transformers loads each weight in the dtype of the meta parameter that it replaces."""
    for name, parameter in engram.named_parameters():
        if (dtype := saved.get((engram.embedding.layer_id, name))) is not None:
            if requested is not None and requested.itemsize >= min(dtype.itemsize, 4):
                dtype = requested
            parameter.data = parameter.data.to(dtype)


def _adopt_loaded_hash(hasher: NGramHasher) -> None:
    """Checks it as load_state_dict would have, and makes it the one that a reset restores."""
    hasher._finish_loading(absent=[])
    hasher._initial = {name: value.cpu().numpy().copy() for name, value in hasher.named_buffers()}
