"""Writes token shards and reads them back, in the layout that docs/corpus.md gives."""

import bisect
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotops._atomic import replacing
from hotops.data._folder import MANIFEST

FORMAT = "hotops-token-shards"
# Rises only when a reader of the last version would misread the folder; new keys don't count.
VERSION = 1

# A shard's entry in the manifest.
Shard: TypeAlias = dict[str, Any]

_OFFSET_DTYPE = np.dtype("<i8")
# A shard goes to the disk in pieces of this size, so that little is left to wait for at its end.
_SYNC_BYTES = 32 << 20


@dataclass(frozen=True)
class Packed:
    """Document i is `ids[offsets[i] : offsets[i + 1]]`."""

    ids: NDArray[Any]
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, documents: slice) -> "Packed":
        start, stop, _ = documents.indices(len(self))
        return Packed(self.ids, self.offsets[start : stop + 1])

    def tokens(self) -> NDArray[Any]:
        return self.ids[self.offsets[0] : self.offsets[-1]]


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

    def between(self, start: int, stop: int) -> Iterator[Packed]:
        """Those documents, from one shard at a time."""
        stop = min(stop, len(self))
        while start < stop:
            index = self._shard_of(start)
            first = self._starts[index]
            yield Packed(*_load(self._folder, self._shards[index]))[start - first : stop - first]
            start = self._starts[index + 1]

    def count_equal(self, start: int, documents: Packed) -> int:
        """How many of the documents equal those from `start` on, before one differs."""
        equal = 0
        for stored in self.between(start, start + len(documents)):
            given = documents[equal : equal + len(stored)]
            count = _common_start(np.diff(stored.offsets), np.diff(given.offsets))
            tokens = _common_start(stored[:count].tokens(), given[:count].tokens())
            count = int(given[:count].offsets.searchsorted(given.offsets[0] + tokens, "right")) - 1
            equal += count
            if count < len(stored):
                break
        return equal

    def _shard_of(self, document: int) -> int:
        return bisect.bisect_right(self._starts, document) - 1


class ShardWriter:
    """Streams a rank's documents to disk, as the shards from number `first` on.

    A shard ends with the document that brings it to `shard_tokens`. Another thread then waits for
    the disk, and only then gives the shard its name. If the writer's `with` block fails, the shard
    that is under way is dropped.

    `note` is called as each shard ends. What it returns is called before the shard gets its name.
    """

    def __init__(
        self,
        folder: Path,
        dtype: np.dtype[Any],
        shard_tokens: int,
        first: int,
        rank: int = 0,
        note: Callable[[], Callable[[], object]] = lambda: lambda: None,
    ) -> None:
        self.shards: list[Shard] = []
        self._folder = folder
        self._dtype = dtype
        self._shard_tokens = shard_tokens
        self._first = first
        self._rank = rank
        self._note = note
        self._files = ExitStack()
        self._arrays: tuple[_GrowingArray, _GrowingArray] | None = None
        self._disk = ThreadPoolExecutor(1, "hotops-disk")
        self._disk_job: Future[None] = self._disk.submit(lambda: None)
        self._unsynced = 0

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is not None:
            self._disk.shutdown()
            self._files.__exit__(*failure)
            return
        with self._files, self._disk:
            self._end_shard()
            self._disk_job.result()

    def add(self, documents: Packed) -> None:
        while len(documents) > 0:
            tokens, bounds = self._arrays or self._start_shard()
            shift = tokens.length - int(documents.offsets[0])
            count = int(documents.offsets.searchsorted(self._shard_tokens - shift))
            added, documents = documents[:count], documents[count:]
            tokens.append(added.tokens())
            bounds.append(added.offsets[1:] + shift)
            self.shards[-1].update(documents=bounds.length - 1, tokens=tokens.length)
            self._unsynced += added.tokens().nbytes
            if tokens.length >= self._shard_tokens:
                self._end_shard()
            elif self._unsynced >= _SYNC_BYTES and self._disk_job.done():
                self._disk_job.result()
                self._disk_job, self._unsynced = self._disk.submit(tokens.sync), 0

    def _start_shard(self) -> tuple["_GrowingArray", "_GrowingArray"]:
        names = _file_names(self._first + len(self.shards), self._rank)
        self.shards.append(names)
        # They close in reverse, so a tokens file is never there without its offsets.
        tokens, bounds = (
            self._files.enter_context(_growing_npy(self._folder / names[key], dtype))
            for key, dtype in (("tokens_file", self._dtype), ("offsets_file", _OFFSET_DTYPE))
        )
        bounds.append(np.zeros(1, _OFFSET_DTYPE))
        self._arrays = tokens, bounds
        return self._arrays

    def _end_shard(self) -> None:
        self._disk_job.result()
        write_note, files = self._note(), self._files.pop_all()

        def close() -> None:
            with files:
                write_note()

        self._disk_job, self._arrays, self._unsynced = self._disk.submit(close), None, 0


def write_manifest(
    folder: Path, dtype: np.dtype[Any], shards: Sequence[Shard], facts: Mapping[str, object]
) -> dict[str, Any]:
    """The manifest says that all is there."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "dtype": dtype.name,
        "documents": sum(shard["documents"] for shard in shards),
        "tokens": sum(shard["tokens"] for shard in shards),
        **facts,
        "shards": shards,
    }
    with replacing(folder / MANIFEST) as partial:
        partial.write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
    return manifest


def _common_start(first: NDArray[Any], second: NDArray[Any]) -> int:
    is_different = first != second
    return int(is_different.argmax()) if is_different.any() else len(first)


def _file_names(index: int, rank: int) -> Shard:
    """A later rank's shards are temporary, until all ranks' documents are cut into shards anew."""
    suffix = f".rank{rank}" if rank else ""
    return {f"{kind}_file": f"{kind}-{index:06}.npy{suffix}" for kind in ("tokens", "offsets")}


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

    def sync(self) -> None:
        os.fsync(self._file.fileno())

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
