"""How far the original vectors lie from the centres that their codes were assigned to.

The inertia of a fit on codes leaves out what encoding lost, which can be most of the error.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hotops._arguments import checked_int
from hotops._lockstep import Group, Lockstep
from hotops.pq._io.source import Data, Source, UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._passes import encode, look_up, squared_distances
from hotops.pq._run import Device, plan_run
from hotops.pq._shard import Shard

if TYPE_CHECKING:
    from hotops.pq._kmeans import PQKMeans

SAMPLE_ROWS = 100_000

_SLICE_ROWS = 1 << 18


def sampling_step(count: int, sample_rows: int = SAMPLE_ROWS) -> int:
    """`real_error` measures the rows whose number is a multiple of this."""
    return max(1, count // sample_rows)


def real_error(
    kmeans: "PQKMeans",
    vectors: Data,
    *,
    sample_rows: int = SAMPLE_ROWS,
    device: Device = "auto",
    memory_budget: int | None = None,
    batch_size: int = 0,
    process_group: Group = None,
) -> float:
    """The mean squared distance from a vector to the decoded centre of its code's cluster.

    It is measured on evenly spaced rows, at least `sample_rows` of them if there are as many. With
    a `process_group`, every rank passes its own rows and gets the figure for all rows.
    """
    ranks = Lockstep(process_group)
    with ranks.failing_together():
        codewords, centers = kmeans._model_tensors()
        source = kmeans.encoder._source("vectors", vectors, rereads=True)
        run = plan_run(source, device, memory_budget, batch_size, verbose=False)
        ranks.agree(sample_rows=checked_int("sample_rows", sample_rows, 1))
        source.count_rows()
        shard = Shard(ranks, source, run.device)
        if shard.total_rows == 0:
            raise ValueError("expected vectors to have at least one row, but it has none")
        step = sampling_step(shard.total_rows, sample_rows)
        own = range(source.count or 0)[-shard.start % step :: step]
        sample = kmeans.encoder._source("vectors", lambda: _sampled(source, own), rereads=True)
        try:
            codes = encode(sample, run, codewords, None)
        except UnusableRowError as error:
            raise UnusableRowError(own[error.row], error.content, source.name) from None
        labels = kmeans.predict(codes, device=run.device, memory_budget=memory_budget)
        codewords, centers = codewords.to(run.device), centers.to(run.device)

        width = sample.width
        distances = torch.empty(len(own), dtype=torch.float64, device=run.device)
        stream = Stream(sample, run, row_work=width, row_scratch=32 * width, convert=Tensor.double)
        for first_row, rows in stream.chunks("Measuring the error"):
            span = slice(first_row, first_row + len(rows))
            nearest = look_up(centers[labels[span].to(run.device)], codewords)
            distances[span] = squared_distances(rows, nearest)
        distances, _ = shard.concatenated(distances)
    return math.fsum(distances.tolist()) / len(distances)


def _sampled(source: Source, rows: range) -> Iterator[Tensor]:
    """Strided views, so that a memory-mapped file is read only where it is sampled."""
    yield torch.empty((0, source.given_width), dtype=source.first_dtype, device=source.device)
    for first_row, chunk in source.slices(_SLICE_ROWS):
        yield chunk[(rows.start - first_row) % rows.step :: rows.step]
