"""Streams the documents of several files, and keeps a checksum of the bytes they came from."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, TypedDict

from hotops.data._records import Advance, ReadMeter, Source

# Its file, the line or row at which it starts, and its UTF-8.
Document: TypeAlias = tuple[Source, int, bytes]
Batch: TypeAlias = list[Document]

_BATCH_BYTES = 16 << 20
_BATCH_DOCUMENTS = 1 << 16


class FileState(TypedDict):
    """A file's first `size` bytes, read as `reader` says, gave its first `documents` documents."""

    reader: str
    size: int | None  # None is the whole file
    sha256: str
    documents: int
    complete: bool  # whether those are all its documents


class Corpus:
    def __init__(self, sources: Sequence[Source], advance: Advance) -> None:
        self._sources = sources
        self._advance = advance
        self._done: list[FileState] = []
        self._meter: ReadMeter | None = None
        self._count = 0
        self._skip = 0  # documents at the start of the next file

    def skip_unchanged(self, states: Sequence[FileState], limit: int) -> int:
        """Skips up to `limit` documents that come from the same bytes as in an earlier run.

        Call it before `documents`, with that run's `states`. Returns how many it skips.
        """
        skipped = 0
        for source, state in zip(self._sources, states, strict=False):
            if skipped == limit or not self._is_unchanged(source, state):
                break
            if not state["complete"] or skipped + state["documents"] > limit:
                self._skip = min(state["documents"], limit - skipped)
                return skipped + self._skip
            skipped += state["documents"]
            self._done.append(state)
            self._advance(source.path.stat().st_size)
        return skipped

    def documents(self) -> Iterator[Document]:
        for source in self._sources[len(self._done) :]:
            self._meter, self._count = ReadMeter(self._advance), 0
            for number, text in source.documents(self._meter):
                self._count += 1
                if self._count > self._skip:
                    yield source, number, text
            self._done.append(self._state(self._meter, complete=True))
            self._meter, self._skip = None, 0

    def states(self) -> list[FileState]:
        """One for each file that has been read, and one for the file that is being read."""
        if self._meter is None:
            return self._done
        return [*self._done, self._state(self._meter, complete=False)]

    def _state(self, meter: ReadMeter, *, complete: bool) -> FileState:
        return {
            "reader": self._sources[len(self._done)].reader,
            # Bytes that are appended to a file can change its last document.
            "size": None if meter.at_end else meter.size,
            "sha256": meter.sha256.hexdigest(),
            "documents": self._count,
            "complete": complete,
        }

    def _is_unchanged(self, source: Source, state: FileState) -> bool:
        return (
            state["reader"] == source.reader
            and source.path.is_file()  # A pipe can't be read twice.
            and state["sha256"] == source.sha256(state["size"], self._advance)
        )


def batches(documents: Iterable[Document]) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    try:
        for document in documents:
            batch.append(document)
            size += len(document[2])
            if size >= _BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                yield batch
                batch, size = [], 0
    except ValueError:
        # The documents before a bad record may still fill a shard.
        if batch:
            yield batch
        raise
    if batch:
        yield batch
