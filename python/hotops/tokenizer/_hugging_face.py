"""Finds a tokenizer.json and its model's defaults: in a folder, on the Hub or in a tokenizer."""

import json
import os
from pathlib import Path
from typing import Any

from hotops._arguments import checked_choice
from hotops.tokenizer import _file
from hotops.tokenizer._call import CallDefaults
from hotops.tokenizer._inputs import SIDES


def pretrained_file(source: str | os.PathLike[str], name: str, **hub_options: Any) -> Path | None:
    """The file `name` of a folder or a Hub repository, if it has one."""
    if Path(source).is_dir():
        path = Path(source, hub_options.get("subfolder") or "", name)
        return path if path.exists() else None
    if Path(source).exists():
        raise NotADirectoryError(f"{source}: expected a folder or a Hub name; use from_file")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"{source}: no such folder")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError as error:
        raise ImportError(
            f"{source} is no folder, and a Hub name needs: pip install huggingface-hub"
        ) from error
    try:
        return Path(hf_hub_download(source, name, **hub_options))
    except EntryNotFoundError as error:
        # Without a connection the client's message says more than "no such file".
        if isinstance(error, LocalEntryNotFoundError) and name == "tokenizer.json":
            raise
        return None


def pretrained_json(source: str | os.PathLike[str], **hub_options: Any) -> Path:
    path = pretrained_file(source, "tokenizer.json", **hub_options)
    if path is None:
        raise FileNotFoundError(
            f"{source} has no tokenizer.json. If transformers can load it, pass that tokenizer to "
            "hotops.Tokenizer.from_huggingface"
        )
    return path


def pretrained_defaults(source: str | os.PathLike[str], **hub_options: Any) -> CallDefaults:
    config: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if "pad_token" not in config and (path := pretrained_file(source, name, **hub_options)):
            config = _file.load(path, _json_object) | config
    try:
        return _defaults(config)
    except ValueError as error:
        raise ValueError(f"{source}: in the tokenizer's configuration, {error}") from None


def live_json(tokenizer: Any) -> str | None:
    """The tokenizer.json of a `tokenizers` or transformers tokenizer; None for anything else."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        return None
    text: str = backend.to_str()
    if backend is tokenizer or not (backend.truncation or backend.padding):
        return text
    # transformers leaves the options of its last call in the backend, and resets them in the next.
    return json.dumps(json.loads(text) | {"truncation": None, "padding": None}, ensure_ascii=False)


def live_defaults(tokenizer: Any) -> CallDefaults:
    names = ("pad_token", "padding_side", "truncation_side", "model_max_length")
    return _defaults({name: getattr(tokenizer, name, None) for name in names})


def _defaults(config: dict[str, Any]) -> CallDefaults:
    pad_token, limit = config.get("pad_token"), config.get("model_max_length")
    if isinstance(pad_token, dict):
        pad_token = pad_token.get("content")
    if not isinstance(pad_token, str | None):
        raise ValueError(f"pad_token: expected a string, got {pad_token!r:.80}")
    if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
        raise ValueError(f"model_max_length: expected a number of 0 or more, got {limit!r:.80}")
    padding_side, truncation_side = (
        checked_choice(name, config.get(name), (*SIDES, None))
        for name in ("padding_side", "truncation_side")
    )
    # transformers writes 1e30 for a model without a limit.
    max_length = None if limit is None or limit >= 2**62 else int(limit)
    return CallDefaults(pad_token, padding_side, truncation_side, max_length)


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {value!r:.80}")
    return value
