"""transformers' tokenizers, encoding and decoding on hotops's engine."""

import copy
import os
from functools import partial
from typing import Any

import transformers

from hotops._private_api import set_backend_tokenizer
from hotops.integrations._backend import Backend
from hotops.tokenizer import _hub

__all__ = ["AutoTokenizer"]

_FILES = (
    "config.json",
    _hub.TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _hub.TOKENIZER,
)
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")
# These methods pass the backend to Rust, which doesn't accept a proxy.
_NEED_THE_ORIGINAL = ("parse_response", "get_response_parser")


class AutoTokenizer:
    """As `transformers.AutoTokenizer`."""

    def __init__(self) -> None:
        raise TypeError("use AutoTokenizer.from_pretrained(name_or_folder)")

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> transformers.PreTrainedTokenizerBase:
        """The tokenizer that transformers loads, of the model's own class, with our backend."""
        _download_files(pretrained_model_name_or_path, kwargs)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            pretrained_model_name_or_path, *args, **kwargs
        )
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
            raise ValueError(
                f"{pretrained_model_name_or_path}: {type(tokenizer).__name__} is not supported, "
                "as it does not run on `tokenizers`"
            )
        backend = Backend(tokenizer.backend_tokenizer)
        backend._core()  # So that a part which the engine lacks fails here, at load.
        set_backend_tokenizer(tokenizer, backend)
        for name in _NEED_THE_ORIGINAL:
            setattr(tokenizer, name, partial(_call_on_original, tokenizer, name))
        return tokenizer


def _download_files(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> None:
    """Raises during an outage of the Hub, which transformers would take for a missing file."""
    options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    if not os.path.exists(source) and not _hub.is_offline(options):
        for name in _FILES:
            _hub.find_file(source, name, **options)


def _call_on_original(tokenizer: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    plain = copy.copy(tokenizer)
    set_backend_tokenizer(plain, tokenizer.backend_tokenizer._original)
    return getattr(type(tokenizer), method)(plain, *args, **kwargs)
