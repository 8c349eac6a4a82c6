"""Streams the documents of several files in order, and notes the bytes that they came from."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from hotops.data._formats import FORMATS, warn
from hotops.data._pipeline import Stream, Task, results_in_order
from hotops.data._source import Advance, Checksum, Chunk, Documents, Part, Source, UnreadableError

# For each file. All of them are printed, and counted.
_NOTED_BAD_RECORDS = 100


class FileState(TypedDict):
    """A file's first `size` bytes, read as `reader` says, gave its first `documents` documents."""

    reader: str
    size: int | None  # None is the whole file
    xxh128: str
    documents: int
    complete: bool  # whether those are all its documents
    skipped: int
    skipped_records: list[str]


class Batch(NamedTuple):
    source: Source
    numbers: NDArray[np.int64]  # each document's line or row, counted from 1
    content: Any  # as in Documents

    def after(self, count: int) -> "Batch":
        return Batch(self.source, self.numbers[count:], self.content[count:])


class _Result(NamedTuple):
    documents: Documents | None  # None ends the file
    is_encoded: bool
    position: int  # how far the file had been read
    # The FileState's `size` and `xxh128`, if bytes that were read in order gave these documents.
    proof: tuple[int | None, str] | None


def place(source: Source, number: int) -> str:
    return f"{source.path}: {FORMATS[source.format].unit} {number}"


def has_checksum(source: Source, size: int | None, expected: str, advance: Advance) -> bool:
    """Of the file's first `size` bytes, or of the whole file."""
    if not source.path.is_file():  # A pipe can't be read twice.
        return False
    checksum = Checksum(source.path)
    checksum.read_until(size, advance)
    return checksum.hexdigest() == expected


class Corpus:
    """Any fault in a file is a ValueError that names the place."""

    def __init__(
        self,
        sources: Sequence[Source],
        threads: int,
        encode: Callable[[Documents], Documents] | None = None,
        advance: Advance = lambda _: None,
        spill_folder: Path | None = None,
    ) -> None:
        self._sources = sources
        self._threads = threads
        self._encode = encode
        self._advance = advance
        self._spill_folder = spill_folder
        self._done: list[FileState] = []
        self._current: FileState | None = None
        # The next file's number, and how many documents at its start need no encoding.
        self._skip = 0, 0

    def skip_unchanged(self, states: Sequence[FileState], limit: int) -> int:
        """Skips up to `limit` documents that come from the same bytes as in an earlier run.

        Call it before `batches`, with that run's `states`. Returns how many it skips.
        """
        skipped = 0
        for source, state in zip(self._sources, states, strict=False):
            if skipped == limit or state["reader"] != _reader(source):
                break
            if not has_checksum(source, state["size"], state["xxh128"], self._advance):
                break
            if not state["complete"] or skipped + state["documents"] > limit:
                # A record that only the tokenizer refuses is counted only by encoding it.
                if state["skipped"]:
                    break
                self._skip = len(self._done), min(state["documents"], limit - skipped)
                return skipped + self._skip[1]
            skipped += state["documents"]
            self._done.append(state)
            self._advance(source.path.stat().st_size)
        return skipped

    def batches(self) -> Generator[Batch, None, None]:
        """Close it, to stop its threads."""
        todo = range(len(self._done), len(self._sources))
        streams = (stream for index in todo for stream in self._streams(index))
        results = results_in_order(streams, self._threads, Source.chunk_bytes, self._spill_folder)
        with closing(results):
            for index in todo:
                yield from self._file_batches(index, results)

    def states(self) -> list[FileState]:
        """One for each file that has been read, and one for the file that is being read."""
        return [*self._done, *([self._current] if self._current else [])]

    def _streams(self, index: int) -> Iterator[Stream]:
        source = self._sources[index]
        checksum, is_pipe = Checksum(source.path), not source.path.is_file()
        is_small = not is_pipe and source.path.stat().st_size < source.chunk_bytes // 128
        try:
            parts = FORMATS[source.format].parts(source, checksum)
        except (UnreadableError, OSError) as error:
            parts = [Part(_failing(error), is_slow=False)]  # The files before it come first.
        for part in parts:
            tasks = self._tasks(index, part, checksum, ends_file=part is parts[-1])
            size = max(part.chunk_bytes, source.chunk_bytes)
            yield Stream(tasks, size, part.is_slow, is_pipe, is_small)

    def _tasks(
        self, index: int, part: Part, checksum: Checksum, ends_file: bool
    ) -> Generator[Task, None, None]:
        source = self._sources[index]
        with closing(part.chunks):
            for chunk in part.chunks:
                proof = None
                if FORMATS[source.format].unit == "line":
                    # Bytes that are appended to a file can change its last document.
                    proof = None if checksum.at_end else checksum.size, checksum.hexdigest()
                yield Task(chunk.size, partial(self._run, index, chunk, checksum.size, proof))
        if ends_file:
            if not checksum.at_end and source.path.is_file():
                checksum.read_until(None)
            yield Task(0, partial(_Result, None, True, checksum.size, (None, checksum.hexdigest())))

    def _run(
        self, index: int, chunk: Chunk, position: int, proof: tuple[int | None, str] | None
    ) -> _Result:
        skipped_file, skipped = self._skip
        if self._encode is None or (index == skipped_file and skipped > 0):
            return _Result(chunk.parse(), False, position, proof)
        return _Result(self._encode(chunk.parse()), True, position, proof)

    def _file_batches(self, index: int, results: Iterator[_Result]) -> Iterator[Batch]:
        source = self._sources[index]
        state = FileState(
            reader=_reader(source), size=None, xxh128="", documents=0, complete=False,
            skipped=0, skipped_records=[],
        )  # fmt: skip
        first, position = 1, 0
        while not state["complete"]:
            try:
                result = next(results)
            except UnreadableError as error:
                where = source.path if error.line is None else place(source, first + error.line)
                raise ValueError(f"{where}: {error}") from None
            self._advance(max(0, result.position - position))
            position = max(position, result.position)
            state = state.copy()  # Another thread may be writing the last one to disk.
            if result.proof:
                state["size"], state["xxh128"] = result.proof
            if (documents := result.documents) is None:
                state["complete"] = True
                continue
            if self._encode and not result.is_encoded:
                documents, count = self._after_skipping(documents, self._encode)
                state["documents"] += count
            faults = [f"{place(source, first + x)}: {why}" for x, why in sorted(documents.faults)]
            count = len(documents.numbers)
            if faults and not source.options.skip_bad_records:
                # The documents before a bad record may still fill a shard.
                count = int(documents.numbers.searchsorted(min(documents.faults)[0]))
            elif faults:
                warn("\nhotops: warning: ".join(f"skipped {fault}" for fault in faults))
                state["skipped"] += len(faults)
                noted = [fault.removeprefix(f"{source.path}: ") for fault in faults]
                state["skipped_records"] = (state["skipped_records"] + noted)[:_NOTED_BAD_RECORDS]
            state["documents"] += count
            self._current = state if result.proof else None
            if count:
                yield Batch(source, first + documents.numbers[:count], documents.content[:count])
            if faults and not source.options.skip_bad_records:
                raise ValueError(faults[0])
            first += documents.length
        self._done.append(state)
        self._current = None

    def _after_skipping(
        self, documents: Documents, encode: Callable[[Documents], Documents]
    ) -> tuple[Documents, int]:
        """Encodes what is left of a chunk that was parsed while documents were being skipped."""
        index, wanted = self._skip
        count = min(wanted, len(documents.numbers))
        self._skip = index, wanted - count
        rest = {"content": documents.content[count:], "numbers": documents.numbers[count:]}
        return encode(documents._replace(**rest)), count


def _reader(source: Source) -> str:
    """The format and options that decide how a file is read, for comparing on resume."""
    options = source.options
    values = [getattr(options, name) for name in FORMATS[source.format].options]
    limit = options.max_document_bytes if options.skip_bad_records else None
    return repr([source.format, "".join(source.path.suffixes[-2:]).lower(), *values, limit])


def _failing(error: Exception) -> Generator[Chunk, None, None]:
    yield from ()
    raise error
