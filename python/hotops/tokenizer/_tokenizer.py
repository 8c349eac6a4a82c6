"""`hotops.Tokenizer`, the Python interface of the C++ tokenizer."""

import codecs
import json as json_module
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from hotops._arguments import checked_bool, checked_choice, checked_int
from hotops._native import _C
from hotops.tokenizer import _call, _file, _hugging_face, _train
from hotops.tokenizer._clean_up import clean_up
from hotops.tokenizer._inputs import (
    Device,
    Ids,
    checked_batch,
    checked_ids,
    chosen_gpu,
    thread_count,
)
from hotops.tokenizer._module import TokenizerModule
from hotops.tokenizer._post_processor import Offsets
from hotops.tokenizer._pretrained import PretrainedConfig
from hotops.tokenizer._rows import Batch, Rows
from hotops.tokenizer._settings import Settings
from hotops.tokenizer._stream import DecodeStream
from hotops.tokenizer._tiktoken import tiktoken_json, unsplittable_token

DEFAULT_CACHE_BYTES = 32 << 20
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Tokenizer:
    """Gives the ids and text that Hugging Face's `tokenizers` gives for the same tokenizer.json.

    Load one with `from_file`. It is immutable, and safe to share among threads, to fork and to
    pickle. A text is a `str`, or `bytes` of UTF-8.
    """

    __slots__ = ("__weakref__", "_cache_bytes", "_defaults", "_engine", "_json", "_parsed")

    def __init__(self, json: str | bytes, /, *, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        """Builds the tokenizer from the text of a tokenizer.json."""
        content = json.encode() if isinstance(json, str) else json
        if not isinstance(content, bytes) or content.endswith(b".json"):
            raise TypeError(f"expected JSON text, but got {json!r:.80}: use Tokenizer.from_file")
        # As a str, one emoji in the vocabulary would make the file four times as large.
        self._json = content.removeprefix(codecs.BOM_UTF8)
        self._cache_bytes = checked_int("cache_bytes", cache_bytes)
        self._engine = _C.Tokenizer(self._json, self._cache_bytes)
        self._defaults = _call.CallDefaults()
        self._parsed: Settings | None = None

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> "Tokenizer":
        """Loads a tokenizer.json. A part or option that is not supported raises a ValueError.

        `cache_bytes` bounds the size of each word cache; 0 turns them off.
        """
        return _file.load(path, lambda json: cls(json, cache_bytes=cache_bytes))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        subfolder: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> "Tokenizer":
        """Loads the tokenizer.json of a folder, or of a Hub repository through huggingface_hub.

        tokenizer_config.json and the files beside it apply as in transformers: they add tokens and
        set the defaults of a call. An option there that can't be honoured raises a ValueError.
        """
        config = PretrainedConfig(
            name_or_folder,
            subfolder=subfolder,
            revision=revision,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        tokenizer = cls.from_file(config.tokenizer_path, cache_bytes=cache_bytes)
        changes, defaults = config.apply(tokenizer._engine, tokenizer._settings)
        if changes:
            spec = json_module.loads(tokenizer._json) | changes
            tokenizer = cls(json_module.dumps(spec, ensure_ascii=False), cache_bytes=cache_bytes)
        tokenizer._defaults = defaults
        return tokenizer

    @classmethod
    def from_huggingface(
        cls, tokenizer: Any, *, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> "Tokenizer":
        """Copies a tokenizer of `tokenizers` or transformers, as it is now."""
        json = _hugging_face.live_json(tokenizer)
        if json is None:
            raise TypeError(
                "tokenizer: expected a Hugging Face tokenizer that has a tokenizer.json, "
                f"got {type(tokenizer).__name__}"
            )
        _hugging_face.refuse_sampling(tokenizer)
        copy = cls(json, cache_bytes=cache_bytes)
        copy._defaults = _hugging_face.live_defaults(tokenizer)
        return copy

    @classmethod
    def from_tiktoken(
        cls,
        encoding: Any,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> "Tokenizer":
        """Converts a `tiktoken.Encoding`, or a rank file with its pattern and special tokens.

        `encode` then gives the ids of tiktoken's `encode(text, allowed_special="all")`, and with
        `split_special_tokens` those of its `encode_ordinary`.
        """
        tokenizer = cls(tiktoken_json(encoding, pattern, special_tokens), cache_bytes=cache_bytes)
        token = unsplittable_token(tokenizer._engine, tokenizer._settings.special_tokens)
        tokenizer._defaults = _call.CallDefaults(unsplittable_token=token)
        return tokenizer

    @classmethod
    def train(
        cls,
        texts: Iterable[str | bytes],
        vocab_size: int,
        *,
        pattern: str = "gpt2",
        special_tokens: Sequence[str] = (),
        min_frequency: int = 0,
        num_threads: int | None = None,
        verbose: bool = False,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> "Tokenizer":
        """Learns a byte-level BPE of at most `vocab_size` tokens, the same on any thread count.

        `pattern` splits the texts into words: "gpt2", "cl100k" or "o200k".
        """
        checked_int("cache_bytes", cache_bytes)
        json = _train.train_json(
            texts,
            vocab_size,
            pattern=pattern,
            special_tokens=special_tokens,
            min_frequency=min_frequency,
            num_threads=num_threads,
            verbose=verbose,
        )
        return cls(json, cache_bytes=cache_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokenizer.json, atomically."""
        _file.save(path, self._json)

    def encode(
        self,
        text: str | bytes,
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
    ) -> list[int]:
        """The text's ids. `split_special_tokens` reads special tokens in it as ordinary text.

        Only a huge text is worth spreading over `num_threads` threads.
        """
        threads = thread_count(num_threads)
        return self._engine.encode(
            text, threads, *self._flags(add_special_tokens, split_special_tokens)
        )

    def encode_batch(
        self,
        texts: Iterable[str | bytes],
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
    ) -> list[list[int]]:
        """Each text's ids, computed on `num_threads` threads (by default torch's count)."""
        return self._engine.encode_lists(
            checked_batch("texts", texts),
            thread_count(num_threads),
            *self._flags(add_special_tokens, split_special_tokens),
            True,
        )

    def encode_packed(
        self,
        texts: Iterable[str | bytes],
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
        device: Device = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `encode_batch`, but faster: all ids in one int32 tensor, and their int64 offsets.

        Text `i` has `ids[offsets[i] : offsets[i + 1]]`. With a CUDA `device`, the threads copy the
        texts to that GPU, which encodes them and keeps the result.
        """
        batch, threads = checked_batch("texts", texts), thread_count(num_threads)
        flags = self._flags(add_special_tokens, split_special_tokens)
        if gpu := chosen_gpu(device):
            return self._engine.encode_on_gpu(batch, gpu, threads, *flags, True)
        ids, offsets = self._engine.encode_packed(batch, threads, *flags, True)
        return torch.from_numpy(ids), torch.from_numpy(offsets)

    def __call__(
        self,
        texts: str | bytes | Iterable[str | bytes] | Iterable[tuple[str | bytes, str | bytes]],
        text_pair: str | bytes | Iterable[str | bytes] | None = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        pad_token: str | int | None = None,
        padding_side: str | None = None,
        truncation_side: str | None = None,
        return_tensors: Literal["pt", "np"] | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        split_special_tokens: bool | None = None,
        num_threads: int | None = None,
        device: Device = None,
    ) -> Batch:
        """A model's input for one text or a batch, with transformers' arguments and keys.

        Rows are truncated and padded only as the arguments say. `pad_token` is a token or an id,
        for a tokenizer that names none. With a `device`, the work is done there and the rows are
        tensors on it.
        """
        checked_choice("return_tensors", return_tensors, (None, "pt", "np"))
        gpu = chosen_gpu(device)
        if device is not None:
            if return_tensors == "np":
                raise ValueError("return_tensors: expected 'pt' or None with a device, got 'np'")
            return_tensors = "pt"
        _, split_special = self._flags(add_special_tokens, split_special_tokens)
        columns = _call.text_columns(texts, text_pair)
        is_pair = len(columns) == 2
        engine, settings, defaults = self._engine, self._settings, self._defaults
        processor = settings.post_processor
        if truncation is None:
            truncation = max_length is not None and not padding
        special_count = processor.special_count(is_pair, add_special_tokens)
        cut = _call.call_truncation(
            settings, defaults, truncation, max_length, truncation_side, special_count
        )
        pad = _call.call_padding(
            engine, settings, defaults, padding, max_length, padding_side, pad_token,
            pad_to_multiple_of,
        )  # fmt: skip

        ids, lengths = _call.plain_ids(engine, columns, num_threads, split_special, gpu)
        rows = Rows(lengths, processor.layout(is_pair, add_special_tokens), cut, pad, gpu)

        def offsets_of(column: int, row: int, kept: slice) -> Offsets:
            _, tokens, offsets, _ = engine.trace(columns[column][row], split_special)
            return processor.trim(tokens[kept], offsets[kept]) if processor.trim else offsets[kept]

        if return_token_type_ids is None:
            return_token_type_ids = defaults.returns_type_ids(processor, is_pair)
        if return_attention_mask is None:
            return_attention_mask = defaults.returns_attention_mask()
        flat = {"input_ids": rows.input_ids(ids)}
        if return_token_type_ids:
            flat["token_type_ids"] = rows.token_type_ids()
        if return_attention_mask:
            flat["attention_mask"] = rows.attention_mask()
        if return_special_tokens_mask:
            flat["special_tokens_mask"] = rows.special_tokens_mask()
        if return_offsets_mapping:
            flat["offset_mapping"] = rows.offset_mapping(offsets_of)
        return rows.as_batch(flat, return_tensors, is_lone=isinstance(texts, str | bytes))

    def decode(
        self,
        ids: Ids,
        *,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        """The ids' text. Invalid UTF-8 becomes U+FFFD, and ids without a token are skipped.

        `clean_up_tokenization_spaces` removes the space before punctuation and contractions, as in
        transformers. By default it is off, unless the model's settings turn it on.
        """
        skip = checked_bool("skip_special_tokens", skip_special_tokens)
        text = self._engine.decode(checked_ids(ids), skip)
        return clean_up(text) if self._defaults.cleans_up(clean_up_tokenization_spaces) else text

    def decode_batch(
        self,
        sequences: Iterable[Ids],
        *,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        """The text of each sequence of ids."""
        return [
            self.decode(
                ids,
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=clean_up_tokenization_spaces,
            )
            for ids in sequences
        ]

    def decode_stream(
        self, *, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> DecodeStream:
        """A decoder for ids that come one at a time: `step(id)` for each, and `flush()` at last."""
        cleans_up = self._defaults.cleans_up(clean_up_tokenization_spaces)
        return DecodeStream(self._engine, self._settings, skip_special_tokens, cleans_up)

    def cache_stats(self, device: Device = None) -> dict[str, int]:
        """The word caches' counts, summed over those that no call is using.

        `words` counts lookups, and `misses` those that failed. `entries` counts the cached words,
        and `bytes` their memory. `scratches` is the most threads that have encoded at once.
        A CUDA `device` gives that GPU's counts. There, `texts` counts the texts too, and
        `cpu_texts` those that the GPU left to the CPU.
        """
        gpu = chosen_gpu(device)
        return self._engine.cache_stats(gpu.index if gpu else None)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one, added tokens included."""
        return self._engine.vocab_size()

    @property
    def split_special_tokens(self) -> bool:
        """The default of the argument of that name: False, unless the model's settings say so."""
        return self._defaults.split_special_tokens

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None."""
        if not isinstance(token, str | bytes):
            raise TypeError(f"token: expected str or bytes, got {type(token).__name__}")
        if isinstance(token, str) and (surrogate := _SURROGATE.search(token)):
            raise ValueError(
                f"token: expected valid Unicode, got the surrogate U+{ord(surrogate[0]):04X} "
                f"at position {surrogate.start()}"
            )
        return self._engine.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        """The token as the vocabulary spells it, or None."""
        return self._engine.id_to_token(checked_int("id", id, -(2**63), 2**63 - 1))

    def as_module(self) -> torch.nn.Module:
        """A module from (uint8 text, int64 offsets) to what `encode_packed` returns.

        The tensors may be on the CPU or on a GPU.
        """
        return TokenizerModule(self._json, self._cache_bytes, self._defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {"json": self._json, "cache_bytes": self._cache_bytes, "defaults": self._defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tokenizer.__init__(self, state["json"], cache_bytes=state["cache_bytes"])
        self._defaults = state["defaults"]

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size})"

    @property
    def _settings(self) -> Settings:
        """Parsed on first use, because `encode` and `decode` don't need them."""
        if self._parsed is None:
            self._parsed = Settings(self._engine.settings())
        return self._parsed

    def _flags(self, add_special: bool, split_special: bool | None) -> tuple[bool, bool]:
        add_special = checked_bool("add_special_tokens", add_special)
        return add_special, self._defaults.splits_special(split_special)
