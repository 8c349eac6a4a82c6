"""Reads a text file's bytes: decompressed, as UTF-8, and without a byte-order mark."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hotops.data._compressed import DECOMPRESSORS
from hotops.data._source import Checksum, Source, UnreadableError

# UTF-16 without a byte-order mark is often valid UTF-8, and only its NULs give it away.
_BYTES_WITHOUT_NUL = 1024
# Only for naming the cause when a file isn't what its name says.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "bzip2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "LZ4": rb"\x04\x22\x4d\x18",
    "ZIP": rb"PK\x03\x04",
    "Parquet": rb"PAR1\x15",
    "Arrow": rb"ARROW1\0\0|\xff\xff\xff\xff",
}
_LFS_POINTER = rb"version https://git-lfs\S+\r?\noid sha256:"


def check_not_a_pointer(start: bytes) -> None:
    if re.match(_LFS_POINTER, start):
        raise UnreadableError("this is only a Git LFS pointer. Fetch the data: git lfs pull", None)


def check_signature(start: bytes, expected: str) -> None:
    check_not_a_pointer(start)
    for kind, signature in _SIGNATURES.items():
        if kind != expected and re.match(signature, start):
            raise UnreadableError(
                f"expected {expected}, but the content is {kind}. Unpack the file, or give it the "
                "suffix or the --format of its content",
                None,
            )


def is_transcoded(source: Source) -> bool:
    return codecs.lookup(source.options.encoding or "utf-8").name != "utf-8"


def is_slow_to_read(source: Source) -> bool:
    return source.path.suffix.lower() in DECOMPRESSORS or is_transcoded(source)


def encoding_advice(source: Source) -> str:
    return f"Name the file's --encoding, if it isn't {source.options.encoding or 'utf-8'}"


def read_blocks(source: Source, checksum: Checksum) -> Iterator[bytes]:
    """Blocks that may end anywhere, even inside a character. A CRLF that is cut loses its LF."""
    blocks = _decompressed(source, checksum)
    if is_transcoded(source):
        blocks = _transcoded(source, blocks)
    start, blocks = peeked(blocks, _BYTES_WITHOUT_NUL)
    if source.options.encoding is None:
        _refuse_wide_text(start)
    skipped = len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0
    follows_cr = False
    for block in without_start(blocks, skipped):
        yield block[1:] if follows_cr and block.startswith(b"\n") else block
        follows_cr = block.endswith(b"\r")


def with_lf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def peeked(blocks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the blocks again."""
    first, start = [], b""
    for block in blocks:
        first.append(block)
        start += block[: size - len(start)]
        if len(start) == size:
            break
    return start, itertools.chain(iter(first), blocks)  # An iterator lets go of its list.


def without_start(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    for block in blocks:
        if len(block) > size:
            yield block[size:]
        size = max(0, size - len(block))


def _decompressed(source: Source, checksum: Checksum) -> Iterator[bytes]:
    kind, decompress = DECOMPRESSORS.get(source.path.suffix.lower(), ("text", None))
    with io.BufferedReader(_CheckedFile(source.path, checksum)) as file:
        try:
            check_signature(file.peek(), kind)
            if decompress and checksum.size == 0:
                raise UnreadableError("the compressed file is empty, without even a header")
            stream = decompress(file) if decompress else file
            while block := stream.read(source.chunk_bytes):
                yield block
        except (UnreadableError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise UnreadableError(f"cannot read from here on: {error}") from None


def _transcoded(source: Source, blocks: Iterator[bytes]) -> Iterator[bytes]:
    # Undecodable bytes pass as surrogates, so that they are found with their line.
    try:
        for text in codecs.iterdecode(blocks, source.options.encoding or "", "surrogateescape"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        advice = encoding_advice(source)
        raise UnreadableError(f"cannot decode from here on: {error}. {advice}") from None


def _refuse_wide_text(start: bytes) -> None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-32" if start.startswith(codecs.BOM_UTF32_LE) else "utf-16"
        raise UnreadableError(
            f"cannot decode this byte-order mark as utf-8. Pass --encoding {encoding}"
        )
    if (nul := start.find(0)) >= 0:
        raise UnreadableError(
            "a NUL this early marks a binary file or another encoding, such as utf-16-le or "
            "utf-16-be. Name its --encoding, even if it is utf-8",
            with_lf(start[:nul]).count(b"\n"),
        )


class _CheckedFile(io.FileIO):
    """Adds a file's bytes to its checksum as they are stored, before any decompression."""

    def __init__(self, path: Path, checksum: Checksum) -> None:
        super().__init__(path)
        self._checksum = checksum

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._checksum.add(memoryview(buffer)[:count])
        return count
