"""Encodes batches of documents, and names the document that the tokenizer refuses."""

import hashlib
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotops.data._corpus import Batch
from hotops.tokenizer import Tokenizer

# Document i is ids[offsets[i] : offsets[i + 1]].
Packed: TypeAlias = tuple[NDArray[np.int32], NDArray[np.int64]]


class Encoder:
    def __init__(
        self,
        name: str,
        *,
        end_token: str | None,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int,
    ) -> None:
        is_file = name.endswith(".json") or Path(name).is_file()
        self.tokenizer = Tokenizer.from_file(name) if is_file else Tokenizer.from_pretrained(name)
        self.sha256 = hashlib.sha256(self.tokenizer._json).hexdigest()
        self.add_special_tokens = add_special_tokens
        self.split_special_tokens = split_special_tokens or self.tokenizer.split_special_tokens
        self._threads = threads
        self.end_id = None
        if end_token is not None:
            self.end_id = self.tokenizer.token_to_id(end_token)
            if self.end_id is None:
                raise ValueError(f"--end-token: {name} has no token {end_token!r}")
        # A post-processor may add ids that the vocabulary lacks.
        added, _ = self._pack((b"",))
        self.vocab_size = max(self.tokenizer.vocab_size, int(added.max(initial=0)) + 1)

    def encode(self, batch: Batch) -> Packed:
        try:
            ids, offsets = self._pack(tuple(text for _, _, text in batch))
        except ValueError:
            self._raise_for_the_bad_document(batch)
            raise
        if self.end_id is None:
            return ids, offsets
        return np.insert(ids, offsets[1:], self.end_id), offsets + np.arange(len(offsets))

    def _pack(self, texts: tuple[bytes, ...]) -> Packed:
        special = self.add_special_tokens, self.split_special_tokens
        # The last argument turns off any truncation and padding in the tokenizer's file.
        return self.tokenizer._engine.encode_packed(texts, self._threads, *special, False)

    def _raise_for_the_bad_document(self, batch: Batch) -> None:
        for source, number, text in batch:
            try:
                self._pack((text,))
            except ValueError as error:
                raise source.error(number, str(error).removeprefix("text 0: ")) from None
