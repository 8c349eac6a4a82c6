"""from_pretrained: loads a transformers model that was saved with Engram layers attached."""

import os
from typing import Any

import torch

from hotops.ngram._hasher import NGramHasher
from hotops.ngram._transformers.attach import FORMAT_VERSION, RECORD_KEY, attach


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    sparse: bool | None = None,
    pin_memory: bool | None = None,
    **options: Any,
) -> Any:
    """Loads what `save_pretrained` saved after `attach`: the model with its Engram layers.

    `sparse` and `pin_memory` are as saved unless given. `options`, such as `dtype` and
    `device_map`, go to transformers' `from_pretrained`.
    """
    import transformers

    saved, _ = transformers.PreTrainedConfig.get_config_dict(name_or_path, **options)
    record = _checked_record(saved, name_or_path)
    architecture = (saved.get("architectures") or ["no architecture"])[0]
    original: Any = getattr(transformers, architecture, None)
    if original is None:
        raise ValueError(
            f"{name_or_path}: expected one of transformers' own models, but got {architecture}. "
            "Build the model, call attach, then load_state_dict"
        )
    overrides = {"sparse": sparse, "pin_memory": pin_memory}
    layer = record["layer"] | {
        name: value for name, value in overrides.items() if value is not None
    }
    # The checkpoint's multipliers and token map replace the ones made here.
    size = record["hasher"].get("vocab_size", 0)
    token_map = torch.arange(size, device="cpu") if record["has_token_map"] else None
    hasher = NGramHasher(token_map=token_map, **record["hasher"])

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        # transformers picks a model's loss and its weights' old names by its class.
        model.__class__ = original
        original.__init__(model, *args, **kwargs)
        attach(model, hasher, **layer)

    members = {"__init__": build, "__module__": original.__module__}
    loader: Any = type(original.__name__, (original,), members)
    model, report = loader.from_pretrained(
        name_or_path, **{"attn_implementation": None, **options, "output_loading_info": True}
    )
    for kind, verb in ("missing_keys", "lack"), ("unexpected_keys", "also hold"):
        if keys := sorted(key for key in report[kind] if ".engram." in key):
            raise ValueError(f"{name_or_path}: against config.json, the weights {verb} {keys}")
    for module in model.modules():
        if isinstance(module, NGramHasher):
            _adopt_loaded_hash(module)
    return (model, report) if options.get("output_loading_info") else model


def _adopt_loaded_hash(hasher: NGramHasher) -> None:
    """Checks it as load_state_dict would have, and makes it the one that a reset restores."""
    hasher._finish_loading(absent=[])
    hasher._initial = {name: value.cpu().numpy().copy() for name, value in hasher.named_buffers()}


def _checked_record(config: dict[str, Any], source: object) -> dict[str, Any]:
    record = config.get(RECORD_KEY)
    if not isinstance(record, dict):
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
