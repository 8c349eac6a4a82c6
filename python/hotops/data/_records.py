"""Reads the documents of text, JSON Lines and Parquet files, a little at a time."""

import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeAlias

from hotops._atomic import FilePath
from hotops.data._compressed import DECOMPRESSORS

# The line or row at which a document starts, counted from 1, and its UTF-8.
Record: TypeAlias = tuple[int, bytes]
# Called with the number of a file's bytes that have been read since the last call.
Advance: TypeAlias = Callable[[int], object]

_READ_BYTES = 1 << 20
# UTF-16 without a byte-order mark is often valid UTF-8, and only its NULs give it away.
_BYTES_WITHOUT_NUL = 1024
_PARQUET_ROWS = 256
_ARROW_TEXT_TYPE = re.compile("(large_)?(string|binary)(_view)?|null")
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    documents: str = "file"  # of a text file: "file", "paragraph" or "line"
    encoding: str | None = None  # None is UTF-8, and refuses a file that looks like UTF-16
    max_bytes: int = 2**62

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise ValueError(
                f"--encoding: expected a text encoding, got {self.encoding!r}"
            ) from None


class ReadMeter:
    """Follows the bytes that have been read from a file, for the progress bar and for resuming."""

    def __init__(self, advance: Advance = lambda _: None) -> None:
        self.advance = advance
        self.sha256 = hashlib.sha256()
        self.size = 0
        self.at_end = False

    def add(self, data: bytes | memoryview) -> None:
        """Takes the result of each read. An empty one is the end of the file."""
        self.sha256.update(data)
        self.size += len(data)
        self.at_end = len(data) == 0

    def add_file(self, file: BinaryIO, limit: int | None = None) -> None:
        while not self.at_end and self.size != limit:
            self.add(
                file.read(_READ_BYTES if limit is None else min(_READ_BYTES, limit - self.size))
            )
            self.advance(0)  # Report progress, since the other ranks wait for each report.


@dataclass(frozen=True)
class Source:
    """One input file. Any fault in it is a ValueError that names the place."""

    path: Path
    format: str
    options: ReadOptions

    @property
    def reader(self) -> str:
        """The format and options that decide how the file is read, for comparing on resume."""
        values = [getattr(self.options, name) for name in FORMATS[self.format].options]
        return repr([self.format, self.path.suffix.lower(), *values])

    def documents(self, meter: ReadMeter) -> Iterator[Record]:
        return FORMATS[self.format].read(self, meter)

    def sha256(self, size: int | None, advance: Advance) -> str:
        """The checksum of the file's first `size` bytes, or of the whole file."""
        meter = ReadMeter(advance)
        with self.path.open("rb") as file:
            meter.add_file(file, size)
        return meter.sha256.hexdigest()

    def place(self, number: int) -> str:
        return f"{self.path}: {FORMATS[self.format].unit} {number}"

    def error(self, number: int, problem: object) -> ValueError:
        return ValueError(f"{self.place(number)}: {problem}")

    def _too_long(self, number: int) -> ValueError:
        is_divisible = self.format == "text" and self.options.documents != "line"
        return self.error(
            number,
            f"the document is longer than {self.options.max_bytes:,} bytes. "
            + ("Divide the file with --documents, or raise" if is_divisible else "Raise")
            + " --max-document-bytes",
        )

    def _open_text(self, raw: io.RawIOBase) -> TextIO:
        stream = io.BufferedReader(raw, _READ_BYTES)
        if decompress := DECOMPRESSORS.get(self.path.suffix.lower()):
            if not stream.peek(1):
                raise self.error(1, "the compressed file is empty, without even a header")
            stream = decompress(stream)
        # Undecodable bytes pass as surrogates, so that they are found with their line.
        return io.TextIOWrapper(stream, self.options.encoding or "utf-8", "surrogateescape")

    def _blocks(self, meter: ReadMeter) -> Iterator[Record]:
        """Blocks of whole lines that end in LF. A line is split only if it is over the limit."""
        advice = f"Name the file's --encoding, if it isn't {self.options.encoding or 'utf-8'}"
        suspect_bytes = 0 if self.options.encoding else _BYTES_WITHOUT_NUL
        number, size = 1, 0
        with _MeteredFile(self.path, meter) as raw, self._open_text(raw) as file:
            try:
                while text := file.read(_READ_BYTES) + file.readline(self.options.max_bytes + 2):
                    block = (text.removeprefix(_BYTE_ORDER_MARK) if number == 1 else text).encode()
                    if (nul := block.find(0, 0, max(0, suspect_bytes - size))) >= 0:
                        raise self.error(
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
                raise self.error(number + len(before) - 1, f"{problem}. {advice}") from None
            except UnicodeError as error:
                raise self.error(number, f"cannot decode from here on: {error}. {advice}") from None
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise self.error(number, f"cannot read from here on: {error}") from None

    def _text(self, meter: ReadMeter) -> Iterator[Record]:
        readers = {"file": self._whole, "paragraph": self._paragraphs, "line": self._lines}
        return readers[self.options.documents](meter)

    def _whole(self, meter: ReadMeter) -> Iterator[Record]:
        text = io.BytesIO()
        for _, block in self._blocks(meter):
            text.write(block)
            if text.tell() > self.options.max_bytes:
                raise self._too_long(1)
        if text.tell() > 0:
            yield 1, text.getvalue()

    def _lines(self, meter: ReadMeter) -> Iterator[Record]:
        """The lines that aren't blank, without their line ends."""
        limit = self.options.max_bytes
        for first, block in self._blocks(meter):
            for number, line in enumerate(block.split(b"\n"), first):
                if len(line) > limit:
                    raise self._too_long(number)
                if line and not line.isspace():
                    yield number, line

    def _paragraphs(self, meter: ReadMeter) -> Iterator[Record]:
        first, last, text = 0, -1, bytearray()
        for number, line in self._lines(meter):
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

    def _json_lines(self, meter: ReadMeter) -> Iterator[Record]:
        for number, line in self._lines(meter):
            # Files that were joined end to end have byte-order marks on later lines too.
            if record := line.decode().removeprefix(_BYTE_ORDER_MARK).rstrip():
                try:
                    yield number, _text_in_record(record, self.options.field)
                except RecursionError:
                    raise self.error(number, "the JSON is nested too deeply") from None
                except ValueError as error:
                    raise self.error(number, error) from None

    def _parquet_rows(self, meter: ReadMeter) -> Iterator[Record]:
        for number, text in enumerate(_parquet_column(self.path, self.options.field, meter), 1):
            if text is None:
                raise self.error(number, f"expected text in {self.options.field!r}, got null")
            if len(text) > self.options.max_bytes:
                raise self._too_long(number)
            yield number, text


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    options: tuple[str, ...]  # the ReadOptions that its reader uses, besides max_bytes
    unit: str  # what a record's number counts
    read: Callable[[Source, ReadMeter], Iterator[Record]]


FORMATS = {
    "text": Format((".txt", ".text", ".md"), ("documents", "encoding"), "line", Source._text),
    "jsonl": Format(
        (".jsonl", ".ndjson", ".json"), ("field", "encoding"), "line", Source._json_lines
    ),
    "parquet": Format((".parquet", ".pq"), ("field",), "row", Source._parquet_rows),
}


def format_of(path: Path) -> str:
    """Goes by the suffix, with no default: JSON read as plain text would give wrong shards."""
    name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
    for key, format in FORMATS.items():
        if name.lower().endswith(format.suffixes):
            return key
    raise ValueError(
        f"{path}: cannot tell the format from the name. Pass --format {' or '.join(FORMATS)}; "
        f"text and jsonl may be compressed as {', '.join(DECOMPRESSORS)}"
    )


def read_text(path: FilePath, encoding: str | None = None) -> str:
    """The text of a plain, .gz, .bz2 or .xz file, in UTF-8 unless `encoding` names another.

    Drops a leading byte-order mark, and reads CRLF and CR as LF. A damaged file, or one in
    another encoding, is a ValueError that names the line.
    """
    source = Source(Path(path), "text", ReadOptions(encoding=encoding))
    return "".join(text.decode() for _, text in source.documents(ReadMeter()))


class _MeteredFile(io.FileIO):
    """Shows the meter a file's bytes as they are stored, before any decompression."""

    def __init__(self, path: Path, meter: ReadMeter) -> None:
        super().__init__(path)
        self._meter = meter

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._meter.add(memoryview(buffer)[:count])
        self._meter.advance(count)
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


def _parquet_column(path: Path, field: str, meter: ReadMeter) -> Iterator[bytes | None]:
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
            # pyarrow reads only parts of the file, and out of order.
            raw.seek(0)
            meter.add_file(raw)
            rows = 0
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
                yield from batch.column(field).cast(pa.large_binary()).to_pylist()
                meter.advance(int(row_bytes * len(batch)))
                rows += len(batch)
            if rows != (claimed := file.metadata.num_rows):
                raise ValueError(f"the footer claims {claimed:,} rows, but {field!r} has {rows:,}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
