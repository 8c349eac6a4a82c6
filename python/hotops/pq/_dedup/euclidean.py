"""Makes float32 vectors of rows of any dtype and range, keeping their Euclidean distances."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hotops.pq._io.source import UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._precision import HARMLESS_LOSS
from hotops.pq._rescaling import HUGE, MAX_VALUE, TINY, Rescaling, is_tiny, scale_for

_HASH_BITS = 24
# Odd, and with bits that look random: 2^64 over the golden ratio, as an int64.
_HASH_FACTOR = 0x9E3779B97F4A7C15 - 2**64


class Narrowing:
    """For rows that float32 can't hold as they are.

    Shifting and scaling can still round different rows to one vector. So each vector ends in a hash
    of its row, which is too small to matter at any threshold but 0.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        offsets = torch.where(low.abs() > 16 * (high - low), low, 0)
        scale = scale_for(torch.maximum(high - offsets, offsets - low).amax())
        self._rescaling = Rescaling(offsets[None], scale.view(1, 1))
        self.scale = float(scale)

    def __call__(self, rows: Tensor) -> Tensor:
        # Adding 0 makes the two zeros equal. Integer sums wrap, in any order.
        bits = (rows.double() + 0).view(torch.int64)
        bits = bits + torch.arange(rows.shape[1], device=rows.device) * _HASH_FACTOR
        for _ in range(2):
            bits = (bits ^ (bits >> 32)) * _HASH_FACTOR
        hashes = (bits.sum(1, keepdim=True) >> (64 - _HASH_BITS)).float() * (TINY / 2**_HASH_BITS)
        return torch.cat([self._rescaling.apply(rows), hashes], 1)

    def check(self, stream: Stream, threshold: float) -> None:
        """Refuses a threshold that the rounding would blur."""
        for first_row, rows in stream.chunks("Checking precision"):
            errors = self._rescaling.undo(self._rescaling.apply(rows)) - rows.double()
            largest, row = (errors * self.scale).norm(dim=1).max(0)
            if (error := (float(largest) + TINY) / self.scale) > HARMLESS_LOSS * threshold:
                raise UnusableRowError(
                    first_row + int(row),
                    f"values that float32 blurs by {error:.2g}, which is too coarse for the "
                    f"threshold {threshold:g}. Replace any outliers, or raise the threshold",
                )


def narrowing_for(chunks: Iterable[tuple[int, Tensor]]) -> Narrowing | None:
    """Checks all values. Returns None if a cast to float32 is enough."""
    ranges: list[Tensor] = []
    is_plain = True
    for first_row, rows in chunks:
        values = rows.double()
        sizes = values.abs()
        if rows.is_floating_point():
            usable, content = sizes <= MAX_VALUE, f"NaN, infinity or a value beyond {MAX_VALUE:g}"
        else:
            usable, content = sizes < 2**53, "an integer beyond 2^53. Subtract its column's offset"
        if not usable.all():
            raise UnusableRowError(first_row + int((~usable).nonzero()[0, 0]), content)
        is_plain = (
            is_plain and not ((values.float() != values) | is_tiny(sizes) | (sizes > HUGE)).any()
        )
        ranges = list(torch.cat([values, *(x[None] for x in ranges)]).aminmax(dim=0))
    return None if is_plain else Narrowing(*ranges)
