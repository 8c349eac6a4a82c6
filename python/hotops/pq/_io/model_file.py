"""Reads and writes versioned safetensors files: models and checkpoints."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from hotops._atomic import FilePath, replacing

Fields: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, NDArray[Any]]
Loaded = TypeVar("Loaded")

_HEADER_KEY = "hotops.pq"
_VERSION = 1
_CLASSES = ("KMeans", "PQEncoder", "PQKMeans")
# A pickle, then joblib's compressors: zlib, gzip, bz2, xz, lzma and lz4.
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_COMPRESSED_STARTS = (b"x\x01", b"x^", b"x\x9c", b"x\xda", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_JOBLIB_STARTS = (*_PICKLE_STARTS, *_COMPRESSED_STARTS, b"]\x00\x00", b'\x04"M\x18')


def serialized(kind: str, fields: Fields, arrays: Arrays) -> bytes:
    header = json.dumps({"version": _VERSION, "kind": kind, "fields": fields})
    return safetensors.numpy.save(arrays, {_HEADER_KEY: header})


def save(path: FilePath, kind: str, fields: Fields, arrays: Arrays) -> None:
    with replacing(path) as partial:
        partial.write_bytes(serialized(kind, fields, arrays))


def load(path: FilePath, kind: str, build: Callable[[Fields, Arrays], Loaded]) -> Loaded:
    """Builds an object from the file, and puts its path in any error about it."""
    with _opened(path) as (file, header):
        if (held := header["kind"]) != kind:
            advice = f": open it with {held}.load" * (held in _CLASSES)
            raise ValueError(f"expected a {kind}, but the file holds a {held}{advice}")
        names = file.keys()
        return build(header["fields"], {name: file.get_tensor(name) for name in names})


def kind_of(path: FilePath) -> str:
    """What the file holds: a class's name, perhaps followed by " checkpoint"."""
    with _opened(path) as (_, header):
        return str(header["kind"])


@contextmanager
def _opened(path: FilePath) -> Iterator[tuple[Any, Fields]]:
    """The safetensors file and our header. An error in the block gets the file's path."""
    with open(path, "rb") as file:
        start = file.read(9)
    try:
        # safetensors starts with an 8-byte length, which could match by chance, and then "{".
        if start.startswith(_JOBLIB_STARTS) and not start.endswith(b"\0{"):
            raise ValueError(
                "this is a joblib or pickle file, which hotops never loads as it can run code. "
                "Open it with chelombus, pass its codewords to PQEncoder.from_codewords and set "
                "PQKMeans.cluster_centers_"
            )
        with safetensors.safe_open(path, "numpy") as tensors:
            yield tensors, _header(tensors.metadata() or {})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: not a whole safetensors file ({error})") from None
    except KeyError as error:
        raise ValueError(f"{path}: {error} is missing") from None
    except RecursionError:
        raise ValueError(f"{path}: the header's JSON is nested too deeply") from None
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _header(metadata: dict[str, str]) -> Fields:
    if _HEADER_KEY not in metadata:
        raise ValueError("this safetensors file was not written by hotops.pq")
    header: Fields = json.loads(metadata[_HEADER_KEY])
    if header["version"] != _VERSION:
        raise ValueError(
            f"expected format version {_VERSION}, but got {header['version']!r}: "
            "a newer hotops may read it"
        )
    return header


def stored_floats(arrays: Arrays, name: str) -> NDArray[Any]:
    """Codewords and centres are float32, or float64 if their data had to be rescaled."""
    return stored_array(arrays, name, "float64" if arrays[name].dtype == "float64" else "float32")


def stored_array(
    arrays: Arrays, name: str, dtype: str, shape: tuple[int, ...] | None = None
) -> NDArray[Any]:
    array = arrays[name]
    if array.dtype != dtype:
        raise ValueError(f"expected {name} to have the dtype {dtype}, but got {array.dtype}")
    if shape not in (None, array.shape):
        raise ValueError(f"expected {name} to have the shape {shape}, but got {array.shape}")
    return array
