"""Passes over a source, in chunks on the computing device."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from hotops.pq._io.source import Source, is_dense_float32
from hotops.pq._io.transfer import STAGING_BYTES, Uploader
from hotops.pq._run import Run

# One chunk is being computed, one is being uploaded, and one is not yet freed.
_CHUNKS_IN_FLIGHT = 3
# What `convert` needs for each value: an upload in the source's dtype, and float64 temporaries.
_CONVERSION_BYTES = 48
# Padding keeps the upload beside its padded copy.
_PADDING_BYTES = 8
# The work limits keep a chunk near a second at worst, as Ctrl-C is seen only between chunks.
_GPU_ROWS, GPU_BYTES, _GPU_WORK = 1 << 24, 256 << 20, 1 << 43
_CPU_ROWS, _CPU_BYTES, _CPU_THREAD_WORK = 1 << 18, 32 << 20, 1 << 32


class Stream:
    """Cuts a source into chunks that suit the device and the budget.

    Args:
        row_work: The most table look-ups or multiplications that one row costs.
        row_scratch: The bytes of temporaries that one row needs.
        row_download: The bytes of one row's largest result that goes to the host.
        convert: Turns a chunk on the device, still in the source's own dtype, into the chunk to
            yield. Without it, chunks are cast to a dtype that the kernels read. Either way, they
            have the source's padding.
        gpu_bytes: The most that one chunk on a GPU may hold.
    """

    def __init__(
        self,
        source: Source,
        run: Run,
        *,
        row_work: int,
        row_scratch: int,
        row_download: int = 0,
        convert: Callable[[Tensor], Tensor] | None = None,
        gpu_bytes: int = GPU_BYTES,
    ) -> None:
        self.source = source
        self.run = run
        self.upload = Uploader(run.device)
        self._resident: list[tuple[int, Tensor]] = []
        self._resident_budget = self._room = 0
        self._convert = convert

        if convert is not None:
            row_scratch += _CONVERSION_BYTES * source.width
        if source.padding is not None:
            row_scratch += _PADDING_BYTES * source.width
        row_cost = _CHUNKS_IN_FLIGHT * source.row_bytes + row_scratch
        if run.chunk_budget < row_cost:
            raise ValueError(f"a memory_budget of {run.budget} bytes is too small for one row")
        limits = [run.chunk_budget // row_cost, run.batch_size or _GPU_ROWS]
        if run.device.type == "cuda":
            limits += [_GPU_ROWS, gpu_bytes // source.row_bytes, _GPU_WORK // row_work]
            limits.append(STAGING_BYTES // max(1, row_download))
        else:
            work = _CPU_THREAD_WORK * torch.get_num_threads()
            limits += [_CPU_ROWS, _CPU_BYTES // source.row_bytes, work // row_work]
        self._chunk_rows = max(1, min(limits))
        self._working_bytes = self._chunk_rows * row_cost

    @property
    def width(self) -> int:
        """Of the chunks."""
        return self.source.width

    def keep_resident(self, reserved_bytes: int) -> None:
        """Lets the next pass leave its uploads on the GPU, if they fit beside `reserved_bytes`."""
        self._room = self.run.budget - self._working_bytes - reserved_bytes
        if self.uploads and (self.source.count or 0) * self.source.row_bytes <= self._room:
            self._resident_budget = self._room

    @property
    def spare_bytes(self) -> int:
        """What is left of the budget after `keep_resident` and a pass."""
        return self._room - sum(chunk.nbytes for _, chunk in self._resident)

    @property
    def yields_stored_float32(self) -> bool:
        """Whether the chunks are contiguous float32 that lies on the device anyway."""
        if self._resident:
            return all(is_dense_float32(chunk) for _, chunk in self._resident)
        is_unchanged = self._convert is None and self.source.padding is None
        return (
            is_unchanged and self.source.is_dense_float32 and self.source.device == self.run.device
        )

    @property
    def uploads(self) -> bool:
        return self.run.device.type == "cuda" and self.source.device.type == "cpu"

    def chunks(self, description: str) -> Iterator[tuple[int, Tensor]]:
        """One pass: each chunk, after the index of its first row."""
        return self.paced(self._resident or self._read(), description)

    def paced(
        self, chunks: Iterable[tuple[int, Tensor]], description: str
    ) -> Iterator[tuple[int, Tensor]]:
        """Shows the progress of a pass over `chunks`."""
        with tqdm(
            desc=description,
            total=self.source.count,
            unit=" rows",
            unit_scale=True,
            leave=False,
            disable=not self.run.verbose,
        ) as bar:
            previous = None
            for first_row, chunk in chunks:
                yield first_row, chunk
                if chunk.is_cuda:
                    # Staying one chunk ahead of the GPU bounds the memory and the queued work.
                    queued = torch.cuda.current_stream(chunk.device).record_event()
                    if previous is not None:
                        previous.synchronize()
                    previous = queued
                bar.update(len(chunk))

    def _read(self) -> Iterator[tuple[int, Tensor]]:
        room, self._resident_budget = self._resident_budget, 0
        kept = []
        for first_row, rows in self.source.slices(self._chunk_rows, self.upload.joining()):
            dtype = self.source.kernel_dtype(rows.dtype) if self._convert is None else rows.dtype
            chunk = self.upload(rows, dtype)
            if self.source.padding is not None:
                chunk = self.source.padding.add(chunk)
            if self._convert is not None:
                chunk = self._convert(chunk)
            room -= chunk.nbytes
            if room >= 0:
                kept.append((first_row, chunk))
            else:
                kept.clear()
            yield first_row, chunk
        self._resident = kept
