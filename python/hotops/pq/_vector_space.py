"""How a source's rows become the float32 vectors that a flat index compares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from hotops.pq._codebook import as_rows, for_encoding
from hotops.pq._io.source import Source, UnusableRowError
from hotops.pq._io.stream import GPU_BYTES, Stream
from hotops.pq._padding import Padding, without_padding
from hotops.pq._passes import look_up
from hotops.pq._rescaling import Rescaling
from hotops.pq._run import Run

METRICS = ("l2", "cosine")

Distances = TypeVar("Distances", float, Tensor)

# The index multiplies this many 16-bit values in the time of one of Stream's units of work.
_PRODUCTS_IN_A_UNIT = 16


@dataclass(frozen=True)
class Decoder:
    """What PQ codes stand for."""

    codewords: Tensor
    padding: Padding | None

    def __call__(self, codes: Tensor) -> Tensor:
        return without_padding(look_up(codes, self.codewords), self.padding)

    @property
    def rows(self) -> Tensor:
        """Vectors that hold every codeword."""
        return without_padding(as_rows(self.codewords), self.padding)


@dataclass(frozen=True)
class VectorSpace:
    """Its tensors are on the computing device.

    Args:
        metric: Under "cosine" the vectors have length 1, so a squared distance is 2 - 2 cos.
        decoder: If the rows are codes.
        rescaling: For Euclidean data that float32 can't hold as it is. It has one piece.
    """

    metric: str
    decoder: Decoder | None = None
    rescaling: Rescaling | None = None

    @classmethod
    def around(
        cls, centers: Tensor, metric: str, decoder: Decoder | None, device: torch.device
    ) -> tuple["VectorSpace", Tensor]:
        """The space that suits `centers`, which are on the CPU, and the centres in that space."""
        if metric == "cosine":
            if len(zero := (~centers.any(1)).nonzero()) > 0:
                raise ValueError(f"centre {int(zero[0])} holds only zeros, which have no cosine")
            return cls(metric, decoder), torch.ops.hotops._pq_normalize(centers.to(device))
        vectors, rescaling = for_encoding(centers[None], device)
        return cls(metric, decoder, rescaling), vectors[0]

    def width(self, source: Source) -> int:
        return source.width if self.decoder is None else self.decoder.rows.shape[1]

    @property
    def distance_dtype(self) -> torch.dtype:
        return torch.float32 if self.rescaling is None else torch.float64

    def in_own_units(self, distances: Distances) -> Distances:
        """The index's distances as squared Euclidean ones of the data, or as 1 - cos."""
        if self.metric == "cosine":
            return distances * 0.5
        if self.rescaling is None:
            return distances
        unit = 1 / float(self.rescaling.scales)
        return distances * unit * unit

    def unsquared(self, distances: Tensor) -> Tensor:
        """As `in_own_units` and of `distance_dtype`, but Euclidean distances are not squared."""
        if self.metric == "cosine":
            return self.in_own_units(distances)
        # By way of float64, the root is correctly rounded on every device.
        roots = distances.double().sqrt_().float()
        return roots if self.rescaling is None else roots.double() / self.rescaling.scales


class VectorStream(Stream):
    """Its chunks are the space's vectors, in a dtype that the kernels read as float32."""

    def __init__(
        self,
        source: Source,
        run: Run,
        space: VectorSpace,
        clusters: int,
        *,
        row_scratch: int = 0,
        row_download: int = 0,
        gpu_bytes: int = GPU_BYTES,
    ) -> None:
        self.space = space
        width, is_coded = space.width(source), space.decoder is not None
        super().__init__(
            source,
            run,
            row_work=max(1, clusters // _PRODUCTS_IN_A_UNIT) * width,
            row_scratch=row_scratch + 96 + (40 if is_coded else 12) * width,
            row_download=row_download,
            convert=None if is_coded or space.rescaling is None else space.rescaling.apply,
            gpu_bytes=gpu_bytes,
        )

    @property
    def width(self) -> int:
        return self.space.width(self.source)

    @property
    def yields_stored_float32(self) -> bool:
        is_unchanged = self.space.decoder is None and self.space.metric == "l2"
        return is_unchanged and super().yields_stored_float32

    def chunks(self, description: str) -> Iterator[tuple[int, Tensor]]:
        space = self.space
        # Decoding and normalising come last, so that the GPU keeps the rows in their small form.
        for first_row, rows in super().chunks(description):
            if space.decoder is not None:
                rows = space.decoder(rows)
                rows = rows if space.rescaling is None else space.rescaling.apply(rows)
            yield first_row, self._normalized(first_row, rows) if space.metric == "cosine" else rows

    def _normalized(self, first_row: int, rows: Tensor) -> Tensor:
        unit_rows: Tensor = torch.ops.hotops._pq_normalize(rows)
        if unit_rows.sum().isnan():
            row = int(unit_rows.isnan().any(1).nonzero()[0])
            content = "NaN or infinity" if rows[row].any() else "only zeros, which have no cosine"
            raise UnusableRowError(first_row + row, content, self.source.name)
        return unit_rows
