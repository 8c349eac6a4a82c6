"""Reads files and folders of vectors as one table.

A format is a line in `_ARRAY_READERS` or `_TABLE_READERS`: a function that checks a file and
returns its `Vectors`.
"""

import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotops.data._blocks import check_not_a_pointer
from hotops.data._compressed import DECOMPRESSORS
from hotops.data._formats import warn
from hotops.data._source import UnreadableError
from hotops.data._walk import files_under, some_names
from hotops.pq._io.array_files import flat_npy_length, read_bin, read_npy, read_vecs
from hotops.pq._io.source import UnusableRowError
from hotops.pq._io.table_files import read_arrow, read_parquet
from hotops.pq._io.vectors import Vectors, rows_in

_ARRAY_READERS: dict[str, Callable[[Path], Vectors]] = {
    ".npy": read_npy,
    ".fvecs": partial(read_vecs, "<f4"),
    ".bvecs": partial(read_vecs, "u1"),
    ".fbin": partial(read_bin, "<f4"),
    ".f16bin": partial(read_bin, "<f2"),
    ".u8bin": partial(read_bin, "u1"),
    ".i8bin": partial(read_bin, "i1"),
}
_TABLE_READERS: dict[str, Callable[[Path, Sequence[str]], Vectors]] = {
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), read_arrow),
}
SUFFIXES = (*_ARRAY_READERS, *_TABLE_READERS)

# Decoding a table takes longer than many an iteration, so rows up to this size are decoded once.
_KEPT_BYTES = 2 << 30


class VectorFiles:
    """Files that are read in order as one table. Each is open only while it is being read.

    Args:
        paths: Files and folders.
        columns: The columns of Parquet and Arrow files to join. None are needed if only one holds
            vectors.
        outputs: The files that the job writes. None of them may be an input.
        warns: Whether to list the files in a folder that are left out.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Sequence[str] = (),
        *,
        outputs: Collection[Path] = (),
        warns: bool = True,
    ) -> None:
        if len(set(columns)) < len(columns):
            raise ValueError(f"expected each --column once, but got {list(columns)!r:.200}")
        written = {path.resolve() for path in outputs}
        self.paths: list[Path] = []
        others: list[Path] = []
        for path in paths:
            found, left_out = _files_in(path, written, warns) if path.is_dir() else ([path], [])
            self.paths += found
            others += left_out
        for path in self.paths:
            if path.resolve() in written:
                raise ValueError(
                    f"{path}: each output needs a file of its own, apart from the inputs"
                )
        self._files = [_VectorFile(path, columns) for path in self.paths]
        if columns and not any(path.suffix.lower() in _TABLE_READERS for path in self.paths):
            raise ValueError("--column applies to Parquet and Arrow files, but no input is one")
        self.width = self._common_width()
        self._check_same_columns()
        for path in others:
            if flat_npy_length(path) == self.width:
                raise ValueError(
                    f"{path}: its {self.width} values may be a vector. If so, save it with the "
                    f"shape [1, {self.width}]. If not, move it out of the folder"
                )
        self.shapes = [(file.vectors.count, self.width) for file in self._files]
        self._starts = np.cumsum([0, *(rows for rows, _ in self.shapes)])
        self.count = int(self._starts[-1])

    def chunks(self, rows: range, *, keep: bool = False) -> Callable[[], Iterator[NDArray[Any]]]:
        """A source of chunks that holds `rows`, which are numbered through all the files.

        `keep` is for a source that is read many times. It then holds up to 2 GiB of the rows that
        it has decoded from Parquet and Arrow files.
        """
        kept: dict[int, list[NDArray[Any]]] = {}
        room = _KEPT_BYTES if keep else 0

        def read_and_keep(index: int, own: range) -> Iterator[NDArray[Any]]:
            nonlocal room
            file, chunks = self._files[index], []
            for chunk in file.read(own):
                size = len(own) * self.width * chunk.itemsize
                if file.vectors.columns and size <= room:
                    # A view would hold on to the rows around it, or to the file's map.
                    chunks.append(chunk := chunk.copy())
                yield chunk
            if chunks:
                kept[index], room = chunks, room - size

        def read() -> Iterator[NDArray[Any]]:
            if not rows:
                yield np.empty((0, self.width), np.uint8)
            for index, first_row in enumerate(self._starts[:-1].tolist()):
                if own := rows_in(rows, first_row, self.shapes[index][0]):
                    yield from kept.get(index) or read_and_keep(index, own)

        return read

    @contextmanager
    def naming_bad_rows(self, rows: range) -> Iterator[None]:
        """Turns an error about a row of `chunks(rows)` into one that names its file."""
        try:
            yield
        except UnusableRowError as error:
            row = rows[error.row]
            index = self._starts.searchsorted(row, side="right") - 1
            raise ValueError(
                f"{self.paths[index]}: row {row - self._starts[index]} holds {error.content}"
            ) from None

    def _common_width(self) -> int:
        widths = [(file.path, width) for file in self._files if (width := file.vectors.width)]
        if not widths:
            raise ValueError(f"{self.paths[0]}: the table has no rows")
        first, expected = widths[0]
        for path, width in widths:
            if width != expected:
                raise ValueError(
                    f"{path}: expected {expected} columns as in {first}, but got {width}"
                )
        return expected

    def _check_same_columns(self) -> None:
        """Columns that were chosen file by file may hold unrelated vectors."""
        tables = [(file.path, names) for file in self._files if (names := file.vectors.columns)]
        for path, names in tables:
            if names != tables[0][1]:
                raise ValueError(
                    f"{path}: expected the vectors in the column {tables[0][1][0]!r} as in "
                    f"{tables[0][0]}, but they are in {names[0]!r}"
                )


def _files_in(folder: Path, written: set[Path], warns: bool) -> tuple[list[Path], list[Path]]:
    """The files to read, and those that are left out although the job doesn't write them."""
    files, others = files_under(folder, _holds_vectors)
    others = [path for path in others if path.resolve() not in written]
    names = some_names(folder, others)
    if not files:
        found = f", only {names}" if others else ""
        raise ValueError(
            f"{folder}: the folder has no file of vectors ({', '.join(SUFFIXES)}){found}"
        )
    examples = {path.suffix.lower(): path for path in reversed(files)}
    if warns and others:
        warn(f"{folder}: left out as metadata or as holding no vectors: {names}")
    if warns and len(examples) > 1:  # They may be copies of each other.
        names = some_names(folder, sorted(examples.values()))
        warn(f"{folder}: reading files of several formats, such as {names}")
    return files, others


def _holds_vectors(path: Path) -> bool:
    """Labels and ids don't. A compressed file may, so it is refused later and not left out."""
    name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
    return name.lower().endswith(SUFFIXES) and flat_npy_length(path) is None


class _VectorFile:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._version = self._current_version()
        suffix = path.suffix.lower()
        with self._naming():
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError("expected a regular file, but this is a device or pipe")
            if path.stat().st_size == 0:
                raise ValueError("the file is empty")
            if suffix not in SUFFIXES:
                advice = ". Unpack the file" * (suffix in DECOMPRESSORS)
                raise ValueError(f"expected a name that ends in {', '.join(SUFFIXES)}{advice}")
            with path.open("rb") as file:
                check_not_a_pointer(file.read(256))
            if suffix in _TABLE_READERS:
                self.vectors = _TABLE_READERS[suffix](path, columns)
            else:
                self.vectors = _ARRAY_READERS[suffix](path)

    def read(self, rows: range) -> Iterator[NDArray[Any]]:
        with self._naming():
            self._check_unchanged()
            yield from self.vectors.read(rows)
            self._check_unchanged()

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnreadableError, ValueError) as error:
            raise ValueError(f"{self.path}: {str(error).strip()}") from None

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ValueError("the file changed while the job was reading it")

    def _current_version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns
