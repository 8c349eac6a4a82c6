"""Resolves the options of `Tokenizer.__call__`: its arguments override the model's defaults."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotops._arguments import checked_bool, checked_choice, checked_int
from hotops._native import _C
from hotops.tokenizer._inputs import SIDES, checked_batch, thread_count
from hotops.tokenizer._lengths import STRATEGIES, Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor
from hotops.tokenizer._rows import Array
from hotops.tokenizer._settings import Settings

_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|padding|>")
# BPE decodes to the original spaces, so transformers cleans them up only with this second setting.
CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


@dataclass(frozen=True)
class CallDefaults:
    """What a model says about its tokenizer outside the tokenizer.json."""

    pad_token: str | None = None
    padding_side: str | None = None
    truncation_side: str | None = None
    max_length: int | None = None
    # Whether the model is known to have no length limit.
    is_unlimited: bool = False
    pad_type_id: int = 0
    # The keys that the model takes; None if nothing describes the model.
    model_input_names: tuple[str, ...] | None = None
    split_special_tokens: bool = False
    clean_up_tokenization_spaces: bool = False
    # A special token that the engine would find even with `split_special_tokens`.
    unsplittable_token: str | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any], *, is_bpe: bool) -> "CallDefaults":
        """Takes the keys of transformers' tokenizer_config.json."""
        pad_token, limit = config.get("pad_token"), config.get("model_max_length")
        if isinstance(pad_token, dict):
            pad_token = pad_token.get("content")
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise ValueError(f"model_max_length: expected a number of 0 or more, got {limit!r:.80}")
        # transformers writes 1e30 for a model without a limit.
        max_length = None if limit is None or limit >= 2**62 else int(limit)
        names, split = config.get("model_input_names"), config.get("split_special_tokens")
        if not isinstance(names, list | tuple):
            raise ValueError(f"model_input_names: expected a list, got {names!r:.80}")
        padding_side, truncation_side = (
            checked_choice(name, config.get(name), (*SIDES, None))
            for name in ("padding_side", "truncation_side")
        )
        cleans = config.get("clean_up_tokenization_spaces")
        checked_choice("clean_up_tokenization_spaces", cleans, (True, False, None))
        return cls(
            pad_token=pad_token,
            padding_side=padding_side,
            truncation_side=truncation_side,
            max_length=max_length,
            is_unlimited=max_length is None,
            model_input_names=tuple(names),
            split_special_tokens=bool(
                checked_choice("split_special_tokens", split, (True, False, None))
            ),
            clean_up_tokenization_spaces=bool(cleans and (not is_bpe or config.get(CLEANS_BPE))),
        )

    def splits_special(self, given: bool | None) -> bool:
        """The value of `split_special_tokens` for a call that passes `given`."""
        if given is None:
            return self.split_special_tokens
        if checked_bool("split_special_tokens", given) and self.unsplittable_token:
            raise ValueError(
                f"split_special_tokens: {self.unsplittable_token!r} can't be read as ordinary "
                "text, because the pattern keeps it as one word and whole words are looked up"
            )
        return bool(given)

    def cleans_up(self, given: bool | None) -> bool:
        """The value of `clean_up_tokenization_spaces` for a call that passes `given`."""
        if given is None:
            return self.clean_up_tokenization_spaces
        return checked_bool("clean_up_tokenization_spaces", given)

    def returns_attention_mask(self) -> bool:
        return self.model_input_names is None or "attention_mask" in self.model_input_names

    def returns_type_ids(self, processor: PostProcessor, is_pair: bool) -> bool:
        """Whether the model takes them or, if that isn't known, the template assigns them."""
        if self.model_input_names is not None:
            return "token_type_ids" in self.model_input_names
        has_types = any(slot.type_id for slot in processor.layout(is_pair, add_special=True))
        return has_types and processor.special_count(is_pair) > 0


def text_columns(texts: Any, text_pair: Any) -> list[tuple[str | bytes, ...]]:
    """The batch's texts, and their pairs if they have any."""
    if isinstance(texts, str | bytes):
        if text_pair is not None and not isinstance(text_pair, str | bytes):
            raise TypeError(f"text_pair: expected one text, got {type(text_pair).__name__}")
        # For a single text, transformers treats an empty `text_pair` as no pair.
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
    gpu: torch.device | None,
) -> tuple[list[Array], NDArray[np.int64]]:
    """Each column's packed ids before any post-processing, and a row of their lengths."""
    threads = thread_count(num_threads)

    def encode(texts: tuple[str | bytes, ...]) -> tuple[Array, NDArray[np.int64]]:
        if gpu is None:
            return engine.encode_packed(texts, threads, False, split_special, False)
        ids, offsets = engine.encode_on_gpu(texts, gpu, threads, False, split_special, False)
        return ids.long(), offsets.cpu().numpy()

    packed = [encode(columns[0])]
    if len(columns) == 2:
        try:
            packed.append(encode(columns[1]))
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
        if defaults.is_unlimited:
            return None
        raise ValueError("truncation: needs max_length, as this tokenizer doesn't know its model's")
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
        defaults.pad_type_id or of_file.pad_type_id,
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
