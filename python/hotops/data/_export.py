"""Writes a run's tokens once more, as the files that Megatron and nanoGPT read."""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hotops._atomic import replacing
from hotops.data._folder import EXPORTS
from hotops.data._shards import StoredDocuments

_STEP = 1 << 22
# Megatron's preprocess_data.py chooses uint16 below this vocabulary size, and int32 otherwise.
_MEGATRON_NARROW_VOCABULARY = 65_500
_MEGATRON_DTYPE_CODES = {"<u2": 8, "<i4": 4}


def check_exports(names: Iterable[str], vocab_size: int) -> None:
    if "nanogpt" in names and vocab_size > 1 << 16:
        raise ValueError(
            f"--export nanogpt: nanoGPT reads uint16, but the tokenizer has {vocab_size:,} ids. "
            "The .bin file of --export megatron has the same layout, in int32"
        )


def export(
    folder: Path, name: str, stored: StoredDocuments, vocab_size: int, report: Callable[[], object]
) -> None:
    """Does nothing if the files are there. Calls `report` often."""
    paths = [folder / file for file in EXPORTS[name]]
    if all(path.exists() for path in paths):
        return
    is_narrow = name == "nanogpt" or vocab_size < _MEGATRON_NARROW_VOCABULARY
    dtype = np.dtype("<u2" if is_narrow else "<i4")
    with replacing(paths[0]) as partial, partial.open("wb") as file:
        for shard in stored.between(0, len(stored)):
            for start in range(0, len(shard.ids), _STEP):
                file.write(shard.ids[start : start + _STEP].astype(dtype, copy=False).data)
                report()
    if name == "megatron":
        _write_megatron_index(paths[1], stored, dtype)


def _write_megatron_index(path: Path, stored: StoredDocuments, dtype: np.dtype[Any]) -> None:
    """Version 1 of IndexedDataset's .idx, with one sequence for each document."""
    count = len(stored)
    with replacing(path) as partial, partial.open("wb") as file:
        code = _MEGATRON_DTYPE_CODES[dtype.str]
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1))
        # Each sequence's length.
        for shard in stored.between(0, count):
            lengths = np.diff(shard.offsets)
            if lengths.max() >= 1 << 31:
                raise ValueError(f"{path}: Megatron's documents have fewer than 2^31 tokens")
            file.write(lengths.astype("<i4").data)
        # The byte of the .bin at which each starts.
        earlier = 0
        for shard in stored.between(0, count):
            file.write(((earlier + shard.offsets[:-1]) * dtype.itemsize).astype("<i8").data)
            earlier += len(shard.ids)
        # The sequence at which each document starts, and then their number.
        for start in range(0, count + 1, _STEP):
            file.write(np.arange(start, min(start + _STEP, count + 1), dtype="<i8").data)
