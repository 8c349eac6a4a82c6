"""Checks of the texts, ids, devices and thread counts that the tokenizer's interfaces take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hotops._arguments import checked_int

Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
Device: TypeAlias = str | int | torch.device | None
Item = TypeVar("Item")

SIDES = ("left", "right")


def is_table(value: object) -> bool:
    """Whether it is a mapping or a data frame. Iterating over one gives names, not its texts."""
    return isinstance(value, Mapping) or hasattr(type(value), "columns")


def checked_texts(name: str, texts: Iterable[Item]) -> Iterable[Item]:
    if isinstance(texts, str | bytes):
        raise TypeError(f"{name}: expected a list of texts, got one text; pass [text]")
    if is_table(texts):
        raise TypeError(
            f"{name}: expected a list of texts, got a {type(texts).__name__}; "
            'pass its column of texts, such as table["text"]'
        )
    if not isinstance(texts, Iterable):
        raise TypeError(f"{name}: expected a list of texts, got {type(texts).__name__}")
    return texts


def checked_batch(name: str, texts: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(checked_texts(name, texts))


def checked_ids(ids: Ids) -> NDArray[np.int64]:
    array = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
    if array.ndim != 1 or (array.size > 0 and array.dtype.kind not in "iu"):
        raise TypeError(
            f"ids: expected one sequence of integers, got {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.int64, copy=False)


def chosen_gpu(device: Device, name: str = "device") -> torch.device | None:
    """The GPU with its index, or None for the CPU."""
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    if device is None or kind == "cpu":
        return None
    if kind != "cuda":
        raise ValueError(f"{name}: expected 'cpu' or a CUDA device, got {device!r}")
    count = torch.cuda.device_count()
    if count == 0:
        raise ValueError(f"{name}: got {device!r}, but torch finds no GPU")
    index = device if isinstance(device, int) else torch.device(device).index
    if index is None:
        index = torch.cuda.current_device()
    return torch.device("cuda", checked_int(f"the index of {name}", index, 0, count - 1))


def thread_count(num_threads: int | None, name: str = "num_threads") -> int:
    threads = torch.get_num_threads() if num_threads is None else num_threads
    return checked_int(name, threads, 1, 4096)
