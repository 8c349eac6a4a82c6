"""The options of the transformers-style call, settled against the model's and the file's."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops._arguments import checked_choice, checked_int
from hotops._native import _C
from hotops.tokenizer._inputs import SIDES, checked_batch, thread_count
from hotops.tokenizer._lengths import STRATEGIES, Padding, Truncation
from hotops.tokenizer._settings import Settings

_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|padding|>")


@dataclass(frozen=True)
class CallDefaults:
    """What a model says about its tokenizer outside the tokenizer.json."""

    pad_token: str | None = None
    padding_side: str | None = None
    truncation_side: str | None = None
    max_length: int | None = None


def text_columns(texts: Any, text_pair: Any) -> list[tuple[str | bytes, ...]]:
    """The batch's texts, and their pairs if they have any."""
    if isinstance(texts, str | bytes):
        if text_pair is not None and not isinstance(text_pair, str | bytes):
            raise TypeError(f"text_pair: expected one text, got {type(text_pair).__name__}")
        # transformers takes an empty pair of a lone text for none.
        return [(texts,), (text_pair,)] if text_pair else [(texts,)]
    first = checked_batch("texts", texts)
    if text_pair is not None:
        second = checked_batch("text_pair", text_pair)
        if len(second) != len(first):
            raise ValueError(f"text_pair: expected {len(first)} texts, got {len(second)}")
        return [first, second]
    if first and all(isinstance(row, tuple | list) and len(row) == 2 for row in first):
        return list(zip(*first, strict=True))
    return [first]


def plain_ids(
    engine: _C.Tokenizer,
    columns: list[tuple[str | bytes, ...]],
    num_threads: int | None,
    split_special: bool,
) -> tuple[list[NDArray[np.int32]], NDArray[np.int64]]:
    """Each column's packed ids before any post-processing, and a row of their lengths."""
    threads = thread_count(num_threads)
    packed = [engine.encode_packed(columns[0], threads, False, split_special, False)]
    if len(columns) == 2:
        try:
            packed.append(engine.encode_packed(columns[1], threads, False, split_special, False))
        except (TypeError, ValueError) as error:
            raise type(error)(f"text_pair: {error}") from None
    edges = np.array([edges for _, edges in packed])
    return [ids for ids, _ in packed], edges[:, 1:] - edges[:, :-1]


def call_truncation(
    settings: Settings,
    defaults: CallDefaults,
    strategy: bool | str,
    max_length: int | None,
    side: str | None,
    special_count: int,
) -> Truncation | None:
    checked_choice("truncation", strategy, (True, False, *STRATEGIES, "do_not_truncate"))
    if strategy in (False, "do_not_truncate"):
        return None
    max_length = _max_length(settings, defaults, max_length)
    if max_length is None:
        warnings.warn("truncation: no max_length is given or known, so none is done", stacklevel=3)
        return None
    of_file = settings.truncation.direction if settings.truncation else "right"
    return Truncation(
        checked_int("max_length", max_length, special_count),
        strategy=strategy if isinstance(strategy, str) else "longest_first",
        direction=checked_choice(
            "truncation_side", side or defaults.truncation_side or of_file, SIDES
        ),
    )


def call_padding(
    engine: _C.Tokenizer,
    settings: Settings,
    defaults: CallDefaults,
    strategy: bool | str,
    max_length: int | None,
    side: str | None,
    pad_token: str | int | None,
    multiple: int | None,
) -> Padding | None:
    checked_choice("padding", strategy, (True, False, "longest", "max_length", "do_not_pad"))
    if strategy in (False, "do_not_pad"):
        return None
    length = None
    if strategy == "max_length":
        length = _max_length(settings, defaults, max_length)
        if length is None:
            raise ValueError("padding: 'max_length' needs max_length, as the model names no limit")
        checked_int("max_length", length)
    of_file = settings.padding or Padding()
    return Padding(
        checked_choice("padding_side", side or defaults.padding_side or of_file.direction, SIDES),
        _pad_id(engine, settings, defaults.pad_token if pad_token is None else pad_token),
        of_file.pad_type_id,
        length=length,
        pad_to_multiple_of=multiple,
    )


def _max_length(settings: Settings, defaults: CallDefaults, given: int | None) -> int | None:
    of_file = settings.truncation.max_length if settings.truncation else None
    return next((each for each in (given, defaults.max_length, of_file) if each is not None), None)


def _pad_id(engine: _C.Tokenizer, settings: Settings, pad_token: str | int | None) -> int:
    if isinstance(pad_token, str):
        if (id := engine.token_to_id(pad_token)) is None:
            raise ValueError(f"pad_token: {pad_token!r} is not in the vocabulary")
        return id
    if pad_token is not None:
        return checked_int("pad_token", pad_token, 0, engine.vocab_size() - 1)
    if settings.padding:
        return settings.padding.pad_id
    for id, token in settings.special_tokens.items():
        if token in _USUAL_PAD_TOKENS:
            return id
    raise ValueError(
        "padding: this tokenizer has no pad token. Pass pad_token=, a token or an id; the "
        "end-of-text token is the usual choice"
    )
