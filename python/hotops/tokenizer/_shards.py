"""Writes a folder of token shards, in the layout that docs/tokenizer-tools.md describes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hotops._atomic import replacing
from hotops._lockstep import Lockstep

FORMAT = "hotops-token-shards"
# Rises only when a reader of the last version would misread the folder; new keys don't count.
VERSION = 1

_CLAIM = "UNFINISHED"
_OFFSET_DTYPE = np.dtype("<i8")


def narrowest_dtype(highest_id: int) -> np.dtype[Any]:
    return np.min_scalar_type(highest_id).newbyteorder("<")


@contextmanager
def writing_shards(
    folder: Path, dtype: np.dtype[Any], shard_tokens: int, ranks: Lockstep
) -> Iterator["ShardWriter"]:
    """Takes an empty folder for the block, and removes this rank's files if the block fails."""
    with (
        _claimed(folder) if ranks.leads else nullcontext(),
        ExitStack() as removals,
        ExitStack() as open_files,
    ):
        ranks.wait()
        if not (folder / _CLAIM).exists():
            raise FileNotFoundError(f"{folder}: expected --out to be a folder that all ranks share")
        # A later rank's shards get their numbers once the earlier ranks have counted theirs.
        suffix = "" if ranks.leads else f".rank{ranks.rank}.partial"
        yield ShardWriter(folder, dtype, shard_tokens, suffix, removals, open_files)
        removals.pop_all()


class ShardWriter:
    """Streams documents to disk. A shard ends with the one that brings it to `shard_tokens`."""

    def __init__(
        self,
        folder: Path,
        dtype: np.dtype[Any],
        shard_tokens: int,
        suffix: str,
        removals: ExitStack,
        open_files: ExitStack,
    ) -> None:
        self._folder = folder
        self._dtype = dtype
        self._shard_tokens = shard_tokens
        self._suffix = suffix
        self._removals = removals
        self._open_files = open_files
        self._shards: list[dict[str, Any]] = []
        self._arrays: tuple[_GrowingArray, _GrowingArray] | None = None

    def new_path(self, name: str) -> Path:
        """The place for a file that stays only if the run succeeds."""
        path = self._folder / name
        self._removals.callback(path.unlink, missing_ok=True)
        return path

    def add(self, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> None:
        """Appends the documents `ids[offsets[i] : offsets[i + 1]]`."""
        while len(offsets) > 1:
            tokens, bounds = self._arrays or self._start_shard()
            shift = tokens.length - int(offsets[0])
            count = min(int(offsets.searchsorted(self._shard_tokens - shift)), len(offsets) - 1)
            tokens.append(ids[offsets[0] : offsets[count]])
            bounds.append(offsets[1 : count + 1] + shift)
            self._shards[-1].update(documents=bounds.length - 1, tokens=tokens.length)
            offsets = offsets[count:]
            if tokens.length >= self._shard_tokens:
                self._end_shard()

    def close(self) -> list[dict[str, Any]]:
        """Ends the last shard, and lists all."""
        self._end_shard()
        return self._shards

    def take_over(self, shards: list[dict[str, Any]]) -> None:
        """Appends the closed shards of other ranks, which now stay only if this run succeeds."""
        moves = []
        for shard in shards:
            names = self._next_names()
            self._shards.append({**shard, **names})
            # Offsets first, so a tokens file is never there without them.
            for key in ("offsets_file", "tokens_file"):
                moves.append((self.new_path(shard[key]), self.new_path(names[key])))
        for old, new in moves:
            old.rename(new)

    def finish(self, facts: Mapping[str, object]) -> dict[str, Any]:
        """Writes the manifest, with `facts` in it. It comes last: it says that all is there."""
        self._end_shard()
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "dtype": self._dtype.name,
            "documents": sum(shard["documents"] for shard in self._shards),
            "tokens": sum(shard["tokens"] for shard in self._shards),
            **facts,
            "shards": self._shards,
        }
        with replacing(self.new_path("manifest.json")) as partial:
            partial.write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
        return manifest

    def _next_names(self) -> dict[str, str]:
        return {
            f"{kind}_file": f"{kind}-{len(self._shards):06}.npy{self._suffix}"
            for kind in ("tokens", "offsets")
        }

    def _start_shard(self) -> tuple["_GrowingArray", "_GrowingArray"]:
        names = self._next_names()
        tokens_file, offsets_file = names.values()
        self._shards.append(names)
        # They close in reverse, so a tokens file is never there without its offsets.
        tokens, bounds = (
            self._open_files.enter_context(_growing_npy(self.new_path(name), dtype))
            for name, dtype in ((tokens_file, self._dtype), (offsets_file, _OFFSET_DTYPE))
        )
        bounds.append(np.zeros(1, _OFFSET_DTYPE))
        self._arrays = tokens, bounds
        return self._arrays

    def _end_shard(self) -> None:
        self._open_files.close()
        self._arrays = None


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


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Claims before it looks, so that two runs can't both find the folder empty."""
    advice = "Empty it or pass another --out, so that two runs' shards can't mix"
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: expected a folder for --out, but this is a file")
    folder.mkdir(parents=True, exist_ok=True)
    claim = folder / _CLAIM
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(
            f"{folder}: another run is writing to this folder, or was killed. {advice}"
        ) from None
    try:
        if any(entry.name not in (_CLAIM, "lost+found") for entry in folder.iterdir()):
            raise FileExistsError(f"{folder}: the folder is not empty. {advice}")
        yield
    finally:
        claim.unlink(missing_ok=True)
