"""Opens a finished folder of token shards, and checks its files against its manifest."""

import json
import os
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np

from hotops._arguments import checked_choice, checked_int
from hotops.data._folder import MANIFEST, MARKER, TOKENIZER
from hotops.data._shards import FORMAT, VERSION
from hotops.tokenizer import Tokenizer

# A file's path, the byte at which its elements start, and their number.
ArrayFile: TypeAlias = tuple[bytes, int, int]


class ShardFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Shards are opened when they are first read, maybe from another working folder.
        self.path = Path(path).absolute()
        manifest = self._read_manifest()
        try:
            dtype = checked_choice("dtype", manifest["dtype"], ("uint8", "uint16", "uint32"))
            self.vocab_size = checked_int("vocab_size", manifest["vocab_size"], 1)
            self.tokens = checked_int("tokens", manifest["tokens"])
            self._tokenizer_sha256 = manifest["tokenizer_sha256"]
            listed = [
                (
                    (self.path / shard["tokens_file"], checked_int("tokens", shard["tokens"])),
                    (
                        self.path / shard["offsets_file"],
                        checked_int("documents", shard["documents"]) + 1,
                    ),
                )
                for shard in manifest["shards"]
            ]
            if (total := sum(length for (_, length), _ in listed)) != self.tokens:
                raise ValueError(f"it counts {self.tokens:,} tokens, but its shards {total:,}")
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path / MANIFEST}: the file is damaged: {problem}") from None
        self.token_bytes: int = np.dtype(dtype).itemsize
        self.shards = [
            (_array_file(*tokens, dtype), _array_file(*offsets, "int64"))
            for tokens, offsets in listed
        ]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(self.path / TOKENIZER)

    def check_same_ids(self, other: "ShardFolder") -> None:
        """Two files may differ only in their layout or template, so the vocabularies decide."""
        if self._tokenizer_sha256 == other._tokenizer_sha256:
            return
        if self.tokenizer()._engine.vocab(True) != other.tokenizer()._engine.vocab(True):
            raise ValueError(
                f"cannot mix {self.path} and {other.path}, as their tokenizers have different "
                "vocabularies. Tokenize both with one tokenizer"
            )

    def _read_manifest(self) -> dict[str, Any]:
        file = self.path / MANIFEST
        if not self.path.exists():
            raise FileNotFoundError(f"{self.path}: there is no such folder")
        if not self.path.is_dir():
            raise NotADirectoryError(
                f"{self.path}: expected a folder of token shards, but this is a file. "
                "`python -m hotops tokenize` writes such a folder"
            )
        if not file.exists():
            if (self.path / MARKER).exists():
                raise ValueError(
                    f"{self.path}: the shards are unfinished. Wait for `python -m hotops "
                    "tokenize` to end or, if it was stopped, run it again with --resume"
                )
            raise FileNotFoundError(
                f"{self.path}: expected a folder of token shards, but it has no {MANIFEST}. "
                "`python -m hotops tokenize` writes such a folder"
            )
        try:
            manifest = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}: the file is damaged: {error}") from None
        found = manifest.get("format") if isinstance(manifest, dict) else None
        if found != FORMAT:
            raise ValueError(f"{file}: expected the format {FORMAT!r}, but got {found!r}")
        if manifest.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"{file}: the shards have version {manifest.get('version')!r}, but this hotops "
                f"reads up to version {VERSION}. Upgrade hotops"
            )
        return dict(manifest)


def _array_file(path: Path, length: int, dtype_name: str) -> ArrayFile:
    dtype = np.dtype(dtype_name).newbyteorder("<")
    try:
        array = np.lib.format.open_memmap(path, "r")
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: the manifest lists this shard, but it is gone") from None
    except (ValueError, SyntaxError, TokenError) as error:  # NumPy parses the header as Python.
        raise ValueError(f"{path}: the shard is damaged or cut short: {error}") from None
    if (array.shape, array.dtype) != ((length,), dtype):
        raise ValueError(
            f"{path}: the shard doesn't match the manifest, which expects {length:,} of {dtype}. "
            f"It holds {array.dtype} in the shape {array.shape}"
        )
    if extra := path.stat().st_size - array.offset - array.nbytes:
        raise ValueError(f"{path}: the shard is damaged: {extra:,} bytes follow its end")
    return os.fsencode(path), array.offset, length
