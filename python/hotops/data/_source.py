"""What the readers of all formats share: their options, their input and what they return."""

import io
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from hotops._arguments import checked_bool, checked_choice, checked_int

# A bad record's line or row, counted from its chunk's start, and what is wrong with it.
Fault: TypeAlias = tuple[int, str]
# Called with the number of a file's bytes that have been read since the last call.
Advance: TypeAlias = Callable[[int], object]


@dataclass(frozen=True)
class ReadOptions:
    field: Sequence[str] = ("text",)
    separator: str = "\n\n"
    documents: str = "file"
    encoding: str | None = None  # None is UTF-8, and refuses a file that looks like UTF-16
    delimiter: str | None = None  # None is the one that the header uses
    no_quoting: bool = False
    max_document_bytes: int = 2**62
    skip_bad_records: bool = False

    def __post_init__(self) -> None:
        if not self.field or not all(isinstance(name, str) for name in self.field):
            raise ValueError(f"--field: expected one or more names, got {self.field!r}")
        checked_choice("--documents", self.documents, ("file", "paragraph", "line"))
        checked_int("--max-document-bytes", self.max_document_bytes, 1, 2**62)
        checked_bool("--skip-bad-records", self.skip_bad_records)
        if (x := self.delimiter) is not None and (len(x) != 1 or not x.isascii() or x in '"\r\n\0'):
            raise ValueError(f"--delimiter: expected one ASCII character, such as ';', got {x!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise ValueError(
                f"--encoding: expected a text encoding, got {self.encoding!r}"
            ) from None


@dataclass(frozen=True)
class Source:
    """One input file."""

    # Each chunk holds the GIL for about a millisecond, which bounds the speed of all threads.
    chunk_bytes: ClassVar[int] = 8 << 20

    path: Path
    format: str
    options: ReadOptions

    @property
    def too_long(self) -> str:
        is_divisible = self.format == "text" and self.options.documents != "line"
        return (
            f"the document is longer than {self.options.max_document_bytes:,} bytes. "
            + ("Divide the file with --documents, or raise" if is_divisible else "Raise")
            + " --max-document-bytes"
        )


class Documents(NamedTuple):
    """What one chunk of a file holds."""

    content: Any  # a pyarrow array of valid UTF-8 as large_binary, or the ids as Packed
    numbers: NDArray[np.int64]  # each document's line or row, counted from the chunk's start
    faults: list[Fault]  # if bad records aren't skipped, only the earliest need be there
    length: int  # in lines or rows


class Chunk(NamedTuple):
    """Whole records that have been read. Any thread can parse them."""

    size: int
    parse: Callable[[], Documents]


class Part(NamedTuple):
    """A file or a run of its row groups, which only one thread at a time can read."""

    chunks: Generator[Chunk, None, None]
    is_slow: bool  # whether reading it is too slow to keep many encoding threads busy
    chunk_bytes: int = 0  # how large its chunks may be, if they are larger than usual


class UnreadableError(Exception):
    """The rest of a file can't be read. `line` counts from the end of the last chunk."""

    def __init__(self, problem: object, line: int | None = 0) -> None:
        super().__init__(str(problem))
        self.line = line


class Checksum:
    """XXH128 of the first `size` bytes of a file. SHA-256 is slower than the tokenizer."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self.at_end = False
        self._path = path
        self._hash = xxhash.xxh3_128()
        self._lock = threading.Lock()

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, data: bytes | memoryview) -> None:
        """Takes the result of each read. An empty one is the end of the file."""
        self._hash.update(data)
        self.size += len(data)
        self.at_end = len(data) == 0

    def read_until(self, size: int | None, advance: Advance = lambda _: None) -> None:
        """Reads the file itself, up to `size` or to its end."""
        with self._lock, self._path.open("rb", buffering=0) as file:
            file.seek(self.size)
            while not self.at_end and (size is None or self.size < size):
                self.add(file.read(1 << 20 if size is None else min(1 << 20, size - self.size)))
                advance(0)  # Report progress, since the other ranks wait for each report.

    def keep_up(self, size: int) -> None:
        """As `read_until`, unless there is little to read or another thread is at it."""
        if size - self.size >= Source.chunk_bytes and not self._lock.locked():
            self.read_until(size)


def no_documents(faults: list[Fault], length: int) -> Documents:
    return Documents(pa.nulls(0, pa.large_binary()), np.empty(0, np.int64), faults, length)
