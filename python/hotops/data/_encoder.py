"""Loads the run's tokenizer, and encodes a chunk's documents to the ids that a shard stores."""

import hashlib
import re
import threading
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hotops.data._arrays import Texts, byte_tensor, bytes_of, offsets_of, take, texts_from
from hotops.data._shards import Packed, narrowest_dtype
from hotops.data._source import Documents, Source
from hotops.tokenizer import Tokenizer, _hub


class Encoder:
    def __init__(
        self,
        name: str,
        *,
        end_token: str | None,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int,
        gpu: torch.device | None,
        skip_bad_records: bool,
    ) -> None:
        self.tokenizer = _load(name)
        self.sha256 = hashlib.sha256(self.tokenizer._json).hexdigest()
        self.add_special_tokens = add_special_tokens
        self.split_special_tokens = split_special_tokens or self.tokenizer.split_special_tokens
        self._threads = threads
        self._skips = skip_bad_records
        self.end_id = None
        if end_token is not None:
            self.end_id = self.tokenizer.token_to_id(end_token)
            if self.end_id is None:
                raise ValueError(f"--end-token: {name} has no token {end_token!r}")
        # A post-processor may add ids that the vocabulary lacks.
        added, _ = self.tokenizer._engine.encode_packed((b"",), 1, add_special_tokens, False, False)
        self.vocab_size = max(self.tokenizer.vocab_size, int(added.max(initial=0)) + 1)
        self.dtype = narrowest_dtype(self.vocab_size - 1)
        self._engine = self.tokenizer.as_module()._engine
        self._gpu = gpu
        self._of_thread = threading.local()
        if gpu:  # Refuses a tokenizer that the GPU can't run before anything is written.
            self._pack(texts_from([b""]))

    def encode(self, documents: Documents) -> Documents:
        """A document that the tokenizer refuses becomes a fault."""
        texts, numbers, faults, length = documents
        try:
            return documents._replace(content=self._pack(texts))
        except ValueError:
            refusals = self._refusals(texts)
        faults = faults + [(int(numbers[index]), why) for index, why in refusals.items()]
        kept = np.arange(len(texts) if self._skips else min(refusals) + 1)
        kept = np.delete(kept, list(refusals))
        return Documents(self._pack(take(texts, kept)), numbers[kept], faults, length)

    def _pack(self, texts: Texts) -> Packed:
        data, offsets = bytes_of(texts), offsets_of(texts)
        # Each thread encodes a chunk of its own, but a huge document needs several.
        threads = min(self._threads, max(1, len(data) // Source.chunk_bytes))
        text, edges = byte_tensor(data), torch.from_numpy(offsets - offsets[0])
        if self._gpu is None:
            ids, id_offsets = self._tokenize(text, edges, threads)
        else:
            ids, id_offsets = self._tokenize_on_gpu(text, edges, threads)
        return Packed(ids.numpy(), id_offsets.numpy())

    def _tokenize_on_gpu(self, text: Tensor, offsets: Tensor, threads: int) -> list[Tensor]:
        """Each thread has a stream, so one chunk's copies overlap with the others' kernels."""
        if not hasattr(self._of_thread, "stream"):
            self._of_thread.stream = torch.cuda.Stream(self._gpu)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._gpu), torch.cuda.stream(self._of_thread.stream):
            pinned = torch.empty_like(text, pin_memory=True)
            np.copyto(pinned.numpy(), text.numpy())  # torch's copy would start threads of its own.
            text, offsets = (each.to(self._gpu, non_blocking=True) for each in (pinned, offsets))
            results = self._tokenize(text, offsets, threads)
            results = [each.to("cpu", non_blocking=True) for each in results]
        self._of_thread.stream.synchronize()
        return results

    def _tokenize(self, text: Tensor, offsets: Tensor, threads: int) -> list[Tensor]:
        results = torch.ops.hotops._tokenize_documents(
            self._engine,
            text,
            offsets,
            self.add_special_tokens,
            self.split_special_tokens,
            self.end_id,
            getattr(torch, self.dtype.name),
            threads,
        )
        return list(results)

    def _refusals(self, texts: Texts) -> dict[int, str]:
        refusals: dict[int, str] = {}
        start = 0
        while self._skips or not refusals:
            try:
                self._pack(texts[start:])
                break
            except ValueError as error:
                if not (match := re.match(r"text (\d+): (.*)", str(error), re.DOTALL)):
                    raise
                refusals[start + int(match[1])] = match[2]
                start += int(match[1]) + 1
        return refusals


def _load(name: str) -> Tokenizer:
    if name.endswith(".json") or Path(name).is_file():
        return Tokenizer.from_file(name)
    if not any(_hub.find_file(name, file) for file in (_hub.TOKENIZER_CONFIG, "config.json")):
        return Tokenizer.from_pretrained(name)
    # For many models, transformers builds another pipeline than the one in tokenizer.json.
    advice = "For the ids of the model's tokenizer.json, pass that file as --tokenizer"
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError(f"{name}: a model needs: pip install transformers. {advice}") from None
    from hotops.integrations.transformers import _download_files

    _download_files(name, {})
    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = Tokenizer.from_huggingface(loaded)
    except Exception as error:  # transformers raises all kinds on a bad file.
        raise ValueError(
            f"{name}: cannot load transformers' tokenizer: {error}\n{advice}"
        ) from None
    # Without its files, transformers makes a tokenizer that has only the special tokens.
    files = _hub.TOKENIZER, *loaded.vocab_files_names.values(), "tekken.json", "tiktoken.model"
    if not any(_hub.find_file(name, file) for file in files):
        raise FileNotFoundError(f"{name} has no {_hub.TOKENIZER}, and no other vocabulary")
    return tokenizer
