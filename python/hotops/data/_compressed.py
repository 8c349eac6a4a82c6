"""Decompresses .gz, .bz2 and .xz files, and refuses damage in any of their streams."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from typing import Any, BinaryIO

_READ_BYTES = 1 << 16


class _JoinedStreams(io.RawIOBase):
    """bz2.open and lzma.open take padding or a damaged later stream for the end of the file."""

    def __init__(self, file: BinaryIO, new_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                if not (data := self._start_of_next_stream()):
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("the compressed file is cut short")
            if output := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(output)] = output
                return len(output)

    def _start_of_next_stream(self) -> bytes:
        start: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (data := self._file.read(_READ_BYTES)):
            start = data.lstrip(b"\0")
        return start


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda file: io.BufferedReader(_JoinedStreams(file, bz2.BZ2Decompressor)),
    ".xz": lambda file: io.BufferedReader(_JoinedStreams(file, lzma.LZMADecompressor)),
}
