"""Writes a tiktoken encoding as a tokenizer.json that gives the same ids."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from hotops._native import _C
from hotops.tokenizer import _file
from hotops.tokenizer._byte_level import spelling
from hotops.tokenizer._tiktoken_pattern import pre_tokenizer

_NO_RANK = 2**62
_HIGHEST_RANK = 2**21 - 2
# Finding a token's last merge takes time in the square of its length.
_LONGEST_TOKEN = 1024


def tiktoken_json(
    source: Any, pattern: str | None, special_tokens: Mapping[str, int] | None
) -> str:
    if isinstance(source, str | os.PathLike):
        if pattern is None:
            raise TypeError("pattern: a rank file needs the regex that splits its words")
        return _to_json(_file.load(source, _parse_ranks), pattern, special_tokens or {})
    if not hasattr(source, "_mergeable_ranks"):
        raise TypeError(
            f"expected a tiktoken.Encoding or a rank file's path, got {type(source).__name__}"
        )
    _check_every_byte(source._mergeable_ranks)
    return _to_json(
        source._mergeable_ranks,
        source._pat_str if pattern is None else pattern,
        source._special_tokens if special_tokens is None else special_tokens,
    )


def unsplittable_token(engine: _C.Tokenizer, special_tokens: Mapping[int, str]) -> str | None:
    """A special token that gets its id even with `split_special_tokens`, if there is one.

    The model's vocabulary holds the special tokens too, so looking up a whole word can find one.
    """
    found = (
        name for id, name in special_tokens.items() if id in engine.encode(name, 1, False, True)
    )
    token = next(found, None)
    engine.drop_scratches()
    return token


def _parse_ranks(content: bytes) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    taken = set()
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            spelled, digits = re.findall(rb"^\s*([A-Za-z0-9+/=]+)\s+(\d+)\s*$", line)[0]
            # Whisper's file spells an empty token as "=".
            token = b"" if spelled == b"=" else base64.b64decode(spelled, validate=True)
            rank = int(digits)
        except (IndexError, ValueError):
            raise ValueError(
                f"line {number}: expected a token in base64 and its rank, got {line!r:.80}"
            ) from None
        if len(token) > _LONGEST_TOKEN or rank > _HIGHEST_RANK:
            raise ValueError(
                f"line {number}: expected a token of at most {_LONGEST_TOKEN:,} bytes and a rank "
                f"of at most {_HIGHEST_RANK:,}, got {len(token):,} bytes and {rank!s:.80}"
            )
        if token in ranks or rank in taken:
            raise ValueError(
                f"line {number}: an earlier line has the token or rank of {line!r:.80}"
            )
        ranks[token] = rank
        taken.add(rank)
    _check_every_byte(ranks)
    return ranks


def _check_every_byte(ranks: Mapping[bytes, int]) -> None:
    for byte in range(256):
        if bytes([byte]) not in ranks:
            raise ValueError(f"expected a rank for every byte, but 0x{byte:02X} has none")


def _to_json(ranks: Mapping[bytes, int], pattern: str, special_tokens: Mapping[str, int]) -> str:
    vocab, merges, unreachable = {}, [], []
    for token in sorted(ranks, key=ranks.__getitem__):
        spelled = spelling(token)
        vocab[spelled] = ranks[token]
        if len(token) < 2:
            continue
        if cut := _last_merge(token, ranks):
            merges.append(f"{spelled[:cut]} {spelled[cut:]}")
        else:
            unreachable.append(token)
    added_tokens = _add_special_tokens(vocab, special_tokens)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": added_tokens,
        "pre_tokenizer": pre_tokenizer(pattern, ranks, unreachable),
        "decoder": byte_level,
        # tiktoken looks a whole word up before merging, which matters only for unreachable tokens.
        "model": {
            "type": "BPE",
            "ignore_merges": bool(unreachable),
            "vocab": vocab,
            "merges": merges,
        },
    }
    return json.dumps(spec, ensure_ascii=False)


def _last_merge(token: bytes, ranks: Mapping[bytes, int]) -> int:
    """The position between the two parts whose merge makes the token; 0 if merging never does.

    The merges inside a span don't depend on the text around it, so this pair is the only one that
    ever makes the token.
    """
    edges = list(range(len(token) + 1))
    joined = [ranks.get(token[i : i + 2], _NO_RANK) for i in range(len(token) - 1)]
    while len(joined) > 1:
        best = min(joined)
        if best == _NO_RANK:
            return 0
        i = joined.index(best)
        del edges[i + 1], joined[i]
        if i > 0:
            joined[i - 1] = ranks.get(token[edges[i - 1] : edges[i + 1]], _NO_RANK)
        if i < len(joined):
            joined[i] = ranks.get(token[edges[i] : edges[i + 2]], _NO_RANK)
    return edges[1]


def _add_special_tokens(
    vocab: dict[str, int], special_tokens: Mapping[str, int]
) -> list[dict[str, Any]]:
    """A tokenizer.json keeps an added token's id across a gap only if the model has it too."""
    ordinary_ids = set(vocab.values())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    entries: dict[int, dict[str, Any]] = {}
    for name, id in special_tokens.items():
        if name in vocab or id in ordinary_ids:
            raise ValueError(f"special_tokens: {name!r} or its id {id} is also an ordinary token's")
        if id in entries:
            entries[id].setdefault("aliases", []).append(name)
        else:
            vocab[name] = id
            entries[id] = {"id": id, "content": name, **flags, "special": True}
    return [entries[id] for id in sorted(entries)]
