"""Moves text among bytes, pyarrow, NumPy and torch without a copy.

`pa.array` and `to_numpy` would do much of this, but they import pandas if it is installed.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

# A large_binary array. pyarrow has no type annotations.
Texts: TypeAlias = Any


def texts_at(data: Any, offsets: Sequence[int] | NDArray[np.int64]) -> Texts:
    """The texts `data[offsets[i] : offsets[i + 1]]`."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def texts_from(texts: Sequence[bytes | None]) -> Texts:
    offsets = np.cumsum([0, *(len(text or b"") for text in texts)])
    is_valid = np.packbits([text is not None for text in texts], bitorder="little")
    buffers = map(pa.py_buffer, (is_valid, offsets, b"".join(filter(None, texts))))
    return pa.Array.from_buffers(pa.large_binary(), len(texts), list(buffers))


def offsets_of(texts: Texts) -> NDArray[np.int64]:
    if len(texts) == 0:
        return np.zeros(1, np.int64)
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)


def bytes_of(texts: Texts) -> Any:
    """The texts end to end, as a pyarrow buffer."""
    offsets = offsets_of(texts)
    return (texts.buffers()[2] or pa.py_buffer(b""))[int(offsets[0]) : int(offsets[-1])]


def take(texts: Texts, indices: NDArray[Any]) -> Texts:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(indices, np.int64))]
    return texts.take(pa.Array.from_buffers(pa.int64(), len(indices), buffers))


def joined(columns: Sequence[Texts], separator: str) -> Texts:
    """Each row's texts as one, or null if any of them is."""
    if len(columns) == 1:
        return columns[0]
    return pc.binary_join_element_wise(*columns, texts_from([separator.encode()])[0])


def column_texts(column: Any) -> Texts:
    """A table's column of any string or binary type."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(column.type.index_type, pa.large_binary()))
    column = column.cast(pa.large_binary())
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def null_rows(texts: Texts) -> NDArray[np.bool_]:
    if texts.null_count == 0:
        return np.zeros(len(texts), np.bool_)
    return flags_of(texts.is_null())


def flags_of(booleans: Any) -> NDArray[np.bool_]:
    return np.frombuffer(booleans.cast(pa.uint8()).buffers()[1] or b"", np.bool_, len(booleans))


def is_utf8(texts: Texts) -> bool:
    try:
        texts.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def byte_tensor(data: Any) -> torch.Tensor:
    """For an op that only reads it. `torch.frombuffer` would warn of read-only memory."""
    if len(data) == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    array = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    return from_dlpack(array)
