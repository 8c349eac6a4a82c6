"""Reads the documents of text, JSON Lines and Parquet files, a little at a time."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from hotops.data._compressed import DECOMPRESSORS

# The line or row at which it starts, counted from 1, and its UTF-8.
Document: TypeAlias = tuple[int, bytes]
# Is told how many more of a file's bytes have been read.
Advance: TypeAlias = Callable[[int], object]

SUFFIXES = {
    "text": (".txt", ".text", ".md"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq"),
}
_READ_BYTES = 1 << 20
# UTF-16 without a byte-order mark is often valid UTF-8, and only its NULs give it away.
_BYTES_WITHOUT_NUL = 1024
_PARQUET_ROWS = 256
_ARROW_TEXT_TYPE = re.compile("(large_)?(string|binary)(_view)?|null")
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class ReadOptions:
    field: str
    documents: str  # of a text file: "file", "paragraph" or "line"
    encoding: str | None  # None is UTF-8, unless the file looks like another
    max_bytes: int


@dataclass(frozen=True)
class Source:
    """One input file. Any fault in it is a ValueError that names the place."""

    path: Path
    format: str
    options: ReadOptions

    def documents(self, advance: Advance) -> Iterator[Document]:
        if self.format == "parquet":
            return self._parquet_rows(advance)
        if self.format == "jsonl":
            return self._json_lines(advance)
        readers = {"file": self._whole, "paragraph": self._paragraphs, "line": self._lines}
        return readers[self.options.documents](advance)

    def fault(self, number: int, problem: object) -> ValueError:
        unit = "row" if self.format == "parquet" else "line"
        return ValueError(f"{self.path}: {unit} {number}: {problem}")

    def _too_long(self, number: int) -> ValueError:
        is_divisible = self.format == "text" and self.options.documents != "line"
        return self.fault(
            number,
            f"the document is longer than {self.options.max_bytes:,} bytes. "
            + ("Divide the file with --documents, or raise" if is_divisible else "Raise")
            + " --max-document-bytes",
        )

    def _open_text(self, raw: io.RawIOBase) -> TextIO:
        stream = io.BufferedReader(raw, _READ_BYTES)
        if decompress := DECOMPRESSORS.get(self.path.suffix.lower()):
            if not stream.peek(1):
                raise self.fault(1, "the compressed file is empty, without even a header")
            stream = decompress(stream)
        # Undecodable bytes pass as surrogates, so that they are found with their line.
        return io.TextIOWrapper(stream, self.options.encoding or "utf-8", "surrogateescape")

    def _blocks(self, advance: Advance) -> Iterator[Document]:
        """Runs of whole lines, each line end made a line feed. Only a line too long is cut."""
        advice = f"Name the file's --encoding, if it isn't {self.options.encoding or 'utf-8'}"
        suspect_bytes = 0 if self.options.encoding else _BYTES_WITHOUT_NUL
        number, size = 1, 0
        with _MeteredFile(self.path, advance) as raw, self._open_text(raw) as file:
            try:
                while text := file.read(_READ_BYTES) + file.readline(self.options.max_bytes + 2):
                    block = (text.removeprefix(_BYTE_ORDER_MARK) if number == 1 else text).encode()
                    if (nul := block.find(0, 0, max(0, suspect_bytes - size))) >= 0:
                        raise self.fault(
                            number + block.count(b"\n", 0, nul),
                            "a NUL this early marks a binary file or another encoding, such as "
                            "utf-16-le or utf-16-be. Name its --encoding, even if it is utf-8",
                        )
                    yield number, block
                    number, size = number + block.count(b"\n"), size + len(block)
            except UnicodeEncodeError as error:
                before = error.object[: error.start].split("\n")
                byte = ord(error.object[error.start]) & 0xFF
                problem = f"cannot decode byte 0x{byte:02X} in column {len(before[-1]) + 1}"
                raise self.fault(number + len(before) - 1, f"{problem}. {advice}") from None
            except UnicodeError as error:
                raise self.fault(number, f"cannot decode from here on: {error}. {advice}") from None
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise self.fault(number, f"cannot read from here on: {error}") from None

    def _whole(self, advance: Advance) -> Iterator[Document]:
        text = io.BytesIO()
        for _, block in self._blocks(advance):
            text.write(block)
            if text.tell() > self.options.max_bytes:
                raise self._too_long(1)
        if text.tell() > 0:
            yield 1, text.getvalue()

    def _lines(self, advance: Advance) -> Iterator[Document]:
        """Those that aren't blank, without their ends."""
        limit = self.options.max_bytes
        for first, block in self._blocks(advance):
            for number, line in enumerate(block.split(b"\n"), first):
                if len(line) > limit:
                    raise self._too_long(number)
                if line and not line.isspace():
                    yield number, line

    def _paragraphs(self, advance: Advance) -> Iterator[Document]:
        first, last, text = 0, -1, bytearray()
        for number, line in self._lines(advance):
            if number == last + 1:
                text += b"\n" + line
            else:
                if text:
                    yield first, bytes(text)
                first, text = number, bytearray(line)
            last = number
            if len(text) > self.options.max_bytes:
                raise self._too_long(first)
        if text:
            yield first, bytes(text)

    def _json_lines(self, advance: Advance) -> Iterator[Document]:
        for number, line in self._lines(advance):
            # Files that were joined end to end have byte-order marks on later lines too.
            if record := line.decode().removeprefix(_BYTE_ORDER_MARK).rstrip():
                try:
                    yield number, _text_in_record(record, self.options.field)
                except RecursionError:
                    raise self.fault(number, "the JSON is nested too deeply") from None
                except ValueError as error:
                    raise self.fault(number, error) from None

    def _parquet_rows(self, advance: Advance) -> Iterator[Document]:
        for number, text in enumerate(_parquet_column(self.path, self.options.field, advance), 1):
            if text is None:
                raise self.fault(number, f"expected text in {self.options.field!r}, got null")
            if len(text) > self.options.max_bytes:
                raise self._too_long(number)
            yield number, text


def format_of(path: Path) -> str:
    """Never a guess: JSON that was read as plain text would give wrong shards and no error."""
    name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
    for format, suffixes in SUFFIXES.items():
        if name.lower().endswith(suffixes):
            return format
    raise ValueError(
        f"{path}: cannot tell the format from the name. Pass --format {' or '.join(SUFFIXES)}; "
        f"the first two may be compressed as {', '.join(DECOMPRESSORS)}"
    )


class _MeteredFile(io.FileIO):
    """Counts below the decompressor, and works on a pipe, which has no position to ask for."""

    def __init__(self, path: Path, advance: Advance) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._advance(count)
        return count


def _text_in_record(line: str, field: str) -> bytes:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object a line: {error.msg} (column {error.colno})"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object a line, got {json.dumps(record):.60}")
    if field not in record:
        raise ValueError(f"no {field!r} among the fields {list(record)!r:.200}. Name the --field")
    if not isinstance(text := record[field], str):
        raise ValueError(f"expected text in {field!r}, got {json.dumps(text):.60}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise ValueError(f"{field!r} holds the unpaired surrogate \\u{code:04x}") from None


def _parquet_column(path: Path, field: str, advance: Advance) -> Iterator[bytes | None]:
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        # Without the first two options, a row group's whole column is read at once.
        with (
            path.open("rb") as raw,
            ParquetFile(
                raw, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            names = file.schema_arrow.names
            if names.count(field) != 1:
                raise ValueError(
                    f"expected one {field!r} among the columns {names!r:.200}. Name the --field"
                )
            kind = file.schema_arrow.field(field).type
            values = kind.value_type if pa.types.is_dictionary(kind) else kind
            if not _ARROW_TEXT_TYPE.fullmatch(str(values)):
                raise ValueError(f"expected text in {field!r}, got {kind}")
            row_bytes = path.stat().st_size / max(file.metadata.num_rows, 1)
            rows = 0
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
                yield from batch.column(field).cast(pa.large_binary()).to_pylist()
                advance(int(row_bytes * len(batch)))
                rows += len(batch)
            if rows != (claimed := file.metadata.num_rows):
                raise ValueError(f"the footer claims {claimed:,} rows, but {field!r} has {rows:,}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
