"""Decompresses files, and refuses damage in any of their streams."""

import bz2
import importlib
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa

try:
    from isal import igzip as gzip  # Three times as fast as zlib, but not on every platform.
except ImportError:
    import gzip  # type: ignore[no-redef]

_READ_BYTES = 1 << 20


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


def _zstandard(file: io.BufferedReader) -> Any:
    try:
        pa.input_stream(pa.py_buffer(file.peek()), "zstd").read(1)
    except OSError as error:
        if "too much memory" in str(error):
            return _long_window_zstandard(file)
    return pa.input_stream(file, "zstd", _READ_BYTES)


def _long_window_zstandard(file: BinaryIO) -> Any:
    """pyarrow can't be told to accept a window above 128 MiB, as `zstd --long=31` writes."""
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    try:
        zstd = importlib.import_module(f"{package}.zstd")
    except ImportError:
        raise OSError(
            "a Zstandard window above 128 MiB needs: pip install backports.zstd"
        ) from None
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


# By suffix: the format's name, and what opens it.
DECOMPRESSORS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".zst": ("Zstandard", _zstandard),
    ".zstd": ("Zstandard", _zstandard),
    ".bz2": ("bzip2", lambda file: io.BufferedReader(_JoinedStreams(file, bz2.BZ2Decompressor))),
    ".xz": ("xz", lambda file: io.BufferedReader(_JoinedStreams(file, lzma.LZMADecompressor))),
}
