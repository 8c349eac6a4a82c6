"""Collects a result chunk by chunk, in the input's kind of array or in the caller's own."""

import numpy as np
import torch
from torch import Tensor

from hotops.pq._io.source import Array, Source
from hotops.pq._io.transfer import Downloader


class Output:
    def __init__(
        self, source: Source, out: Array | None, dtype: torch.dtype, *row_shape: int
    ) -> None:
        self._source = source
        self._out = out
        self._dtype = dtype
        self._row_shape = row_shape
        self._parts: list[Tensor] = []
        self._target = None
        if out is not None:
            self._target = self._checked_target(out)
        elif source.count is not None:
            self._target = self._allocate(source.count)
        self._on_host = (source if self._target is None else self._target).device.type == "cpu"
        self._downloader = Downloader()

    @property
    def row_download(self) -> int:
        """The bytes that each row sends to the host."""
        return self._dtype.itemsize * int(np.prod(self._row_shape)) if self._on_host else 0

    def put(self, first_row: int, result: Tensor) -> None:
        if self._on_host:
            for arrived in self._downloader.put(first_row, result):
                self._store(*arrived)
        else:
            self._store(first_row, result)

    def finish(self) -> Array:
        for arrived in self._downloader.flush():
            self._store(*arrived)
        target = self._target
        if target is None:
            target = torch.cat([self._allocate(0), *self._parts])
        elif len(target) != self._source.count:
            raise self._wrong_length(len(target), str(self._source.count))
        if self._out is not None:
            return self._out
        return target.numpy() if self._source.is_numpy else target

    def _store(self, first_row: int, result: Tensor) -> None:
        if self._target is None:
            self._parts.append(self._allocate(len(result)).copy_(result))
        elif first_row + len(result) > len(self._target):
            raise self._wrong_length(len(self._target), "more")
        else:
            self._target[first_row : first_row + len(result)].copy_(result)

    def _allocate(self, count: int) -> Tensor:
        return allocate((count, *self._row_shape), self._dtype, self._source.device)

    def _checked_target(self, out: Array) -> Tensor:
        if not isinstance(out, Tensor | np.ndarray):
            raise TypeError(f"expected out to be an array or tensor, but got {type(out).__name__}")
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError("expected out to be writable, but it is read-only")
        target = out if isinstance(out, Tensor) else torch.from_numpy(out)
        if target.dtype != self._dtype:
            expected = str(self._dtype).removeprefix("torch.")
            raise TypeError(f"expected out to have the dtype {expected}, but got {out.dtype}")
        if target.dim() == 0 or target.shape[1:] != self._row_shape:
            shape = ", ".join(map(str, ("rows", *self._row_shape)))
            raise ValueError(f"expected out of shape [{shape}], but got {list(target.shape)}")
        if self._source.count not in (None, len(target)):
            raise self._wrong_length(len(target), str(self._source.count))
        return target

    def _wrong_length(self, length: int, count: str) -> ValueError:
        return ValueError(f"out has {length} rows, but {self._source.name} has {count}")


def prediction_outputs(
    source: Source, out: Array | tuple[Array, Array] | None, distance_dtype: torch.dtype | None
) -> list[Output]:
    """For the labels and, if they have a dtype, the distances."""
    dtypes = (torch.int32,) if distance_dtype is None else (torch.int32, distance_dtype)
    given = (None,) * len(dtypes) if out is None else out if isinstance(out, tuple) else (out,)
    if len(given) != len(dtypes):
        raise ValueError("expected out to be a pair with return_distances, else one array")
    return [Output(source, array, dtype) for array, dtype in zip(given, dtypes, strict=True)]


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages, which makes the first write to gigabytes several times faster.
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))
