"""Reads a live tokenizer of `tokenizers` or transformers."""

import json
from dataclasses import replace
from typing import Any

from hotops.tokenizer._call import CLEANS_BPE, CallDefaults


def live_json(tokenizer: Any) -> str | None:
    """The tokenizer.json of a `tokenizers` or transformers tokenizer; None for anything else."""
    backend = _backend(tokenizer)
    if not hasattr(backend, "to_str"):
        return None
    text: str = backend.to_str()
    if backend is tokenizer or not (backend.truncation or backend.padding):
        return text
    # transformers leaves the options of its last call in the backend, and resets them in the next.
    return json.dumps(json.loads(text) | {"truncation": None, "padding": None}, ensure_ascii=False)


def live_defaults(tokenizer: Any) -> CallDefaults:
    """The settings that the tokenizer has beside its tokenizer.json."""
    if _backend(tokenizer) is tokenizer:
        # The classes of `tokenizers.implementations` wrap the object that has the flag.
        inner = getattr(tokenizer, "_tokenizer", tokenizer)
        return CallDefaults(split_special_tokens=getattr(inner, "encode_special_tokens", False))
    names = (
        *("pad_token", "padding_side", "truncation_side"),
        *("model_max_length", "model_input_names", "split_special_tokens"),
        *("clean_up_tokenization_spaces", CLEANS_BPE),
    )
    config = {name: getattr(tokenizer, name, None) for name in names}
    is_bpe = type(_backend(tokenizer).model).__name__ == "BPE"
    defaults = CallDefaults.from_config(config, is_bpe=is_bpe)
    return replace(defaults, pad_type_id=tokenizer.pad_token_type_id)


def refuse_sampling(tokenizer: Any) -> None:
    """Unigram sampling isn't written to a tokenizer.json, so the engine can't see it."""
    if alpha := getattr(getattr(_backend(tokenizer), "model", None), "alpha", None):
        raise ValueError(
            f"model.alpha: Unigram sampling (alpha={alpha}) is not supported, as it is random"
        )


def _backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)
