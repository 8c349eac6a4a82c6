"""Writes a folder of token shards, in the layout that docs/tokenizer-tools.md describes."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hotops._atomic import replacing
from hotops._lockstep import Lockstep
from hotops.data._unfinished import CLAIM, MANIFEST, Note, claimed

FORMAT = "hotops-token-shards"
# Rises only when a reader of the last version would misread the folder; new keys don't count.
VERSION = 1

_OFFSET_DTYPE = np.dtype("<i8")


def narrowest_dtype(highest_id: int) -> np.dtype[Any]:
    return np.min_scalar_type(highest_id).newbyteorder("<")


@contextmanager
def writing_shards(
    folder: Path,
    dtype: np.dtype[Any],
    shard_tokens: int,
    ranks: Lockstep,
    settings: Mapping[str, object],
    *,
    resume: bool,
) -> Iterator["ShardWriter"]:
    """Takes an empty folder for the block, and removes this rank's files if the block fails.

    With `resume`, it also takes that of a stopped run with these `settings`, and removes nothing.
    """
    with (
        _explaining_a_full_disk(folder, resume),
        claimed(folder, settings, resume=resume) if ranks.leads else nullcontext(),
        ExitStack() as removals,
        ExitStack() as open_files,
    ):
        if resume and ranks.leads:
            _undo_the_ending(folder)
        ranks.wait()
        if not (folder / CLAIM).exists():
            raise FileNotFoundError(f"{folder}: expected --out to be a folder that all ranks share")
        on_failure = None if resume else removals
        yield ShardWriter(folder, dtype, shard_tokens, ranks.rank, on_failure, open_files)
        removals.pop_all()


class ShardWriter:
    """Streams documents to disk. A shard ends with the one that brings it to `shard_tokens`.

    It goes on after the whole shards that this rank has in the folder already.
    """

    def __init__(
        self,
        folder: Path,
        dtype: np.dtype[Any],
        shard_tokens: int,
        rank: int,
        removals: ExitStack | None,
        open_files: ExitStack,
    ) -> None:
        self._folder = folder
        self._dtype = dtype
        self._shard_tokens = shard_tokens
        # A later rank's shards get their numbers once the earlier ranks have counted theirs.
        self._suffix = f".rank{rank}" if rank else ""
        self._removals = removals
        self._open_files = open_files
        self._shards: list[dict[str, Any]] = []
        self._arrays: tuple[_GrowingArray, _GrowingArray] | None = None
        self._counts = Note(folder, f"rank{rank}")
        self.new_path(self._counts.path.name)
        while shard := self._stored_shard():
            self._shards.append(shard)
        self._shards_at_last_note = len(self._shards)

    def stored_so_far(self) -> tuple[list[int], int]:
        """How many documents each file has that is stored whole, and how many more are stored."""
        documents = sum(shard["documents"] for shard in self._shards)
        whole = []
        for count in self._counts.read() or ():
            if count > documents:
                break
            whole.append(count)
            documents -= count
        return whole, documents

    def note_counts(self, counts: list[int]) -> None:
        """Keeps those of the files read so far, once a shard, so that resuming can skip them."""
        if len(self._shards) > self._shards_at_last_note:
            self._counts.write(counts)
            self._shards_at_last_note = len(self._shards)

    def new_path(self, name: str) -> Path:
        """The place for a file that stays only if the run succeeds, or is to be resumed."""
        path = self._folder / name
        if self._removals is not None:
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

    def close(self, counts: list[int]) -> list[dict[str, Any]]:
        """Ends the last shard, notes the files' `counts`, and lists all shards."""
        self._end_shard()
        self._counts.write(counts)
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
        if moves:
            Note(self._folder, "moves").write([(old.name, new.name) for old, new in moves])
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
        with replacing(self.new_path(MANIFEST)) as partial:
            partial.write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
        return manifest

    def _next_names(self) -> dict[str, str]:
        return {
            f"{kind}_file": f"{kind}-{len(self._shards):06}.npy{self._suffix}"
            for kind in ("tokens", "offsets")
        }

    def _stored_shard(self) -> dict[str, Any] | None:
        """The next shard, if a stopped run has left it whole. Otherwise it is written again."""
        names = self._next_names()
        try:
            tokens, bounds = (np.load(self._folder / name, "r") for name in names.values())
        except (FileNotFoundError, EOFError, ValueError):
            return None
        return {**names, "documents": len(bounds) - 1, "tokens": len(tokens)}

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


def _undo_the_ending(folder: Path) -> None:
    """Gives the later ranks their shards back, if the run was stopped while they were renamed."""
    (folder / MANIFEST).unlink(missing_ok=True)
    moves = Note(folder, "moves")
    for old, new in moves.read() or ():
        if (folder / new).exists():
            (folder / new).rename(folder / old)
    moves.path.unlink(missing_ok=True)


@contextmanager
def _explaining_a_full_disk(folder: Path, resume: bool) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = (
            "The whole shards are kept: make room, and run the same command to continue"
            if resume
            else "This run's files are removed; a run with --resume would keep them"
        )
        raise OSError(f"{folder}: the disk is full ({error.strerror}). {advice}") from None
