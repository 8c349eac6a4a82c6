"""Token compression: one id for all tokens that differ only in case, accents or white space."""

import json
import os
from typing import Any, Literal

import torch

from hotops._native import _C
from hotops.tokenizer import Tokenizer, _file, _hugging_face


def compress_vocab(
    tokenizer: Any, method: Literal["dense", "xxhash"] = "dense", bits: int = 24
) -> torch.Tensor:
    """The int64 map from each token id to its compressed id, for `NGramHasher`'s `token_map`.

    Args:
        tokenizer: A `hotops.Tokenizer`, a tokenizer of `tokenizers` or transformers, or the path of
            any tokenizer.json.
        method: "dense" numbers the normalized tokens by first appearance, as DeepSeek does.
            "xxhash" hashes them, so that an id survives a grown or reordered vocabulary.
        bits: The width of an "xxhash" id. Give the hasher `id_bound=2**bits`.
    """
    if method not in ("dense", "xxhash"):
        raise ValueError(f"method: expected 'dense' or 'xxhash', got {method!r}")
    if not isinstance(bits, int) or not 1 <= bits <= 63:
        raise ValueError(f"bits: expected an integer from 1 to 63, got {bits!r}")

    def compress(text: str | bytes) -> torch.Tensor:
        ids = _C.dense_token_map(text) if method == "dense" else _C.hashed_token_map(text, bits)
        return torch.tensor(ids, dtype=torch.int64, device="cpu")

    if isinstance(tokenizer, str | os.PathLike):
        return _file.load(tokenizer, compress)
    if isinstance(tokenizer, Tokenizer):
        return compress(tokenizer._json)
    text = _hugging_face.live_json(tokenizer)
    if text is None:
        raise TypeError(
            "tokenizer: expected a hotops.Tokenizer, a Hugging Face tokenizer that has a "
            f"tokenizer.json, or that file's path; got {type(tokenizer).__name__}"
        )
    # A transformers class may replace the decoder of the file that it loads, as it does DeepSeek's.
    # Released models made their maps with the file's.
    if (path := _source_file(tokenizer)) is not None:
        decoder = _file.load(path, json.loads).get("decoder")
        text = json.dumps(json.loads(text) | {"decoder": decoder})
    return compress(text)


def _source_file(tokenizer: Any) -> str | None:
    """The tokenizer.json that a transformers tokenizer was loaded from, if there was one."""
    if not getattr(tokenizer, "name_or_path", ""):
        return None
    from transformers.utils.hub import cached_file

    try:
        return cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
    except OSError:  # It was converted from other files.
        return None
