"""Copies between host and GPU that overlap the kernels of the current stream."""

import functools
import itertools

import torch
from torch import Tensor

from hotops.pq._io.join import HOST_JOINING, Joining

STAGING_BYTES = 32 << 20
# A step on the GPU costs the host as much as copying some 15 MB does.
_JOINED_BYTES = 64 << 20


@functools.cache
def _side_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    # The allocator caches memory by stream, so a new stream at each call would find none.
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Uploader:
    """Moves tables to a device. From host to GPU, one pinned buffer fills while another is sent."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots = itertools.cycle(range(2))
        self._in_flight: dict[int, tuple[Tensor, torch.cuda.Event]] = {}
        self._lent: Tensor | None = None

    def joining(self) -> Joining:
        """Host rows are copied to pinned memory anyway, so chunks are joined by that copy."""
        if self._device.type != "cuda":
            return HOST_JOINING
        return Joining(_JOINED_BYTES // 2, _JOINED_BYTES, self._lend)

    def __call__(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self._device.type != "cuda" or rows.device.type != "cpu":
            return rows.to(self._device, dtype)
        compute = torch.cuda.current_stream(self._device)
        side = _side_stream(self._device, "to the GPU")
        with torch.cuda.stream(side):
            uploaded = torch.empty(rows.shape, dtype=dtype, device=self._device)
            is_ready = rows.is_contiguous() and rows.dtype == dtype
            if is_ready and self._lent is not None and rows.data_ptr() == self._lent.data_ptr():
                # Through the allocator's own tensor, which it then keeps until the copy is done.
                uploaded.copy_(_viewed_as(uploaded, self._lent), non_blocking=True)
            elif is_ready and rows.is_pinned():
                # Blocking, as the caller may refill its buffer; it waits for the side stream only.
                uploaded.copy_(rows)
            else:
                step = max(1, STAGING_BYTES // (rows.shape[1] * dtype.itemsize))
                for start in range(0, len(rows), step):
                    self._send(rows[start : start + step], uploaded[start : start + step], side)
        compute.wait_stream(side)
        uploaded.record_stream(compute)
        return uploaded

    def _lend(self, size: int) -> Tensor:
        self._lent = _pinned_bytes(size)
        return self._lent

    def _send(self, part: Tensor, target: Tensor, side: torch.cuda.Stream) -> None:
        slot = next(self._slots)
        buffer = None
        if slot in self._in_flight:
            buffer, sent = self._in_flight[slot]
            sent.synchronize()
        if buffer is None or len(buffer) < target.nbytes:
            buffer = _pinned_bytes(target.nbytes)
        staged = _viewed_as(target, buffer)
        torch.ops.hotops._pq_stage(staged, part)
        target.copy_(staged, non_blocking=True)
        self._in_flight[slot] = buffer, side.record_event()


def _pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _viewed_as(like: Tensor, buffer: Tensor) -> Tensor:
    return buffer[: like.nbytes].view(like.dtype).view(like.shape)


class Downloader:
    """Brings results to the host. GPU results come one step late, to avoid a wait.

    Both methods return what has arrived, each result after its first row. A callback would make a
    reference cycle with its owner, and keep whole tables alive until Python collects garbage.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[int, Tensor, torch.cuda.Event]] = []

    def put(self, first_row: int, result: Tensor) -> list[tuple[int, Tensor]]:
        if not result.is_cuda:
            return [(first_row, result)]
        side = _side_stream(result.device, "to the host")
        side.wait_stream(torch.cuda.current_stream(result.device))
        with torch.cuda.stream(side):
            # torch's pinned allocator caches, so this reuses the same two buffers.
            staged = torch.empty(result.shape, dtype=result.dtype, device="cpu", pin_memory=True)
            staged.copy_(result, non_blocking=True)
        result.record_stream(side)
        copied = side.record_event()
        earlier = self.flush()
        self._pending.append((first_row, staged, copied))
        return earlier

    def flush(self) -> list[tuple[int, Tensor]]:
        if not self._pending:
            return []
        first_row, staged, copied = self._pending.pop()
        copied.synchronize()
        return [(first_row, staged)]
