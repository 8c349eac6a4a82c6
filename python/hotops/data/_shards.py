"""Writes token shards and reads them back, in the layout that docs/tokenizer-tools.md gives."""

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotops._atomic import replacing
from hotops.data._folder import MANIFEST, Note

FORMAT = "hotops-token-shards"
# Rises only when a reader of the last version would misread the folder; new keys don't count.
VERSION = 1

# A shard's entry in the manifest.
Shard: TypeAlias = dict[str, Any]

_OFFSET_DTYPE = np.dtype("<i8")


def narrowest_dtype(highest_id: int) -> np.dtype[Any]:
    return np.min_scalar_type(highest_id).newbyteorder("<")


def find_shard(folder: Path, index: int, rank: int = 0) -> Shard | None:
    """The shard's entry, or None if one of its files is missing or damaged."""
    names = _file_names(index, rank)
    try:
        tokens, offsets = _load(folder, names)
    except (FileNotFoundError, EOFError, ValueError):
        return None
    if offsets[-1] != len(tokens):
        return None
    return {**names, "documents": len(offsets) - 1, "tokens": len(tokens)}


def full_shards(folder: Path, rank: int, shard_tokens: int) -> list[Shard]:
    """A rank's shards, up to the first that is missing or short."""
    shards: list[Shard] = []
    while (shard := find_shard(folder, len(shards), rank)) and shard["tokens"] >= shard_tokens:
        shards.append(shard)
    return shards


class StoredDocuments:
    """The documents of several shards, numbered from 0."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self._folder = folder
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard["documents"] for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def file_of(self, document: int) -> Path:
        name: str = self._shards[self._shard_of(document)]["tokens_file"]
        return self._folder / name

    def count_equal(self, start: int, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> int:
        """How many of the packed documents equal those from `start` on, before one differs."""
        equal = 0
        while equal < len(offsets) - 1 and start + equal < len(self):
            index = self._shard_of(start + equal)
            tokens, bounds = _load(self._folder, self._shards[index])
            stored = bounds[start + equal - self._starts[index] :][: len(offsets) - equal].tolist()
            given = offsets[equal : equal + len(stored)].tolist()
            for i in range(len(stored) - 1):
                if not np.array_equal(
                    tokens[stored[i] : stored[i + 1]], ids[given[i] : given[i + 1]]
                ):
                    return equal
                equal += 1
        return equal

    def _shard_of(self, document: int) -> int:
        return bisect.bisect_right(self._starts, document) - 1


class ShardWriter(ExitStack):
    """Streams a rank's documents to disk, after the shards that it is told to keep.

    A shard ends with the document that brings it to `shard_tokens`, and only then gets its name.
    If the writer's `with` block fails, the shard that is under way is dropped.
    """

    def __init__(
        self, folder: Path, dtype: np.dtype[Any], shard_tokens: int, rank: int, kept: list[Shard]
    ) -> None:
        super().__init__()
        self.shards = list(kept)
        self._folder = folder
        self._dtype = dtype
        self._shard_tokens = shard_tokens
        self._rank = rank
        self._arrays: tuple[_GrowingArray, _GrowingArray] | None = None
        # Shards after a short or missing one are written again, maybe from other documents.
        names = {name for shard in kept for name in shard.values()}
        for kind in ("tokens", "offsets"):
            for path in folder.glob(f"{kind}-[0-9]*.npy{_suffix(rank)}"):
                if path.name not in names:
                    path.unlink()

    def has_room_for(self, tokens: int) -> bool:
        """Whether so many more tokens would leave the current shard unfinished."""
        return tokens + (self._arrays[0].length if self._arrays else 0) < self._shard_tokens

    def add(self, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> None:
        """Appends the documents `ids[offsets[i] : offsets[i + 1]]`."""
        while len(offsets) > 1:
            tokens, bounds = self._arrays or self._start_shard()
            shift = tokens.length - int(offsets[0])
            count = min(int(offsets.searchsorted(self._shard_tokens - shift)), len(offsets) - 1)
            tokens.append(ids[offsets[0] : offsets[count]])
            bounds.append(offsets[1 : count + 1] + shift)
            self.shards[-1].update(documents=bounds.length - 1, tokens=tokens.length)
            offsets = offsets[count:]
            if tokens.length >= self._shard_tokens:
                self.close()
                self._arrays = None

    def _start_shard(self) -> tuple["_GrowingArray", "_GrowingArray"]:
        names = _file_names(len(self.shards), self._rank)
        self.shards.append(names)
        # They close in reverse, so a tokens file is never there without its offsets.
        tokens = self.enter_context(_growing_npy(self._folder / names["tokens_file"], self._dtype))
        bounds = self.enter_context(
            _growing_npy(self._folder / names["offsets_file"], _OFFSET_DTYPE)
        )
        bounds.append(np.zeros(1, _OFFSET_DTYPE))
        self._arrays = tokens, bounds
        return self._arrays


def finish_folder(
    folder: Path, dtype: np.dtype[Any], shards: Sequence[Shard], facts: Mapping[str, object]
) -> dict[str, Any]:
    """Numbers all ranks' shards in order, and writes the manifest, which says that all is there."""
    numbered = [{**shard, **_file_names(index, 0)} for index, shard in enumerate(shards)]
    # Offsets first, so a tokens file is never there without them.
    moves = [
        (old[key], new[key])
        for old, new in zip(shards, numbered, strict=True)
        for key in ("offsets_file", "tokens_file")
        if old[key] != new[key]
    ]
    if moves:
        Note(folder, "moves").write(moves)
    for old_name, new_name in moves:
        (folder / old_name).rename(folder / new_name)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "dtype": dtype.name,
        "documents": sum(shard["documents"] for shard in shards),
        "tokens": sum(shard["tokens"] for shard in shards),
        **facts,
        "shards": numbered,
    }
    with replacing(folder / MANIFEST) as partial:
        partial.write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
    return manifest


def undo_numbering(folder: Path) -> None:
    """Gives the ranks their shards back, if a run was stopped inside `finish_folder`."""
    moves = Note(folder, "moves")
    for old, new in moves.read() or ():
        if (folder / new).exists():
            (folder / new).rename(folder / old)
    moves.path.unlink(missing_ok=True)


def _suffix(rank: int) -> str:
    """A later rank's shards get their final names once the earlier ranks have counted theirs."""
    return f".rank{rank}" if rank else ""


def _file_names(index: int, rank: int) -> Shard:
    return {
        f"{kind}_file": f"{kind}-{index:06}.npy{_suffix(rank)}" for kind in ("tokens", "offsets")
    }


def _load(folder: Path, shard: Shard) -> tuple[NDArray[Any], NDArray[np.int64]]:
    tokens, offsets = (np.load(folder / shard[key], "r") for key in ("tokens_file", "offsets_file"))
    return np.asarray(tokens), np.asarray(offsets)  # Plain arrays are quicker to slice.


class _GrowingArray:
    def __init__(self, file: BinaryIO, dtype: np.dtype[Any]) -> None:
        self._file = file
        self._dtype = dtype
        self.length = 0

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(values.astype(self._dtype, copy=False).data)
        self.length += len(values)

    def write_header(self) -> None:
        """NumPy pads a header, so the final one fits in the place of the first."""
        self._file.seek(0)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(self._file, header)


@contextmanager
def _growing_npy(path: Path, dtype: np.dtype[Any]) -> Iterator[_GrowingArray]:
    with replacing(path) as partial, partial.open("wb") as file:
        array = _GrowingArray(file, dtype)
        array.write_header()
        yield array
        array.write_header()
