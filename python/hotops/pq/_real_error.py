"""How far the original vectors lie from the centres that their codes were assigned to.

The inertia of a fit on codes leaves out what encoding lost, which can be most of the error.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotops._arguments import checked_int
from hotops.pq._center_distances import center_distances
from hotops.pq._io.source import Data, Source, UnusableRowError
from hotops.pq._kmeans import PQKMeans
from hotops.pq._passes import encode
from hotops.pq._run import Device, plan_run

SAMPLE_ROWS = 100_000

_SLICE_ROWS = 1 << 18


def sampling_step(count: int, sample_rows: int = SAMPLE_ROWS) -> int:
    """`real_error` measures the rows whose number is a multiple of this."""
    return max(1, count // sample_rows)


def real_error(
    kmeans: PQKMeans,
    vectors: Data,
    *,
    sample_rows: int = SAMPLE_ROWS,
    device: Device = "auto",
    memory_budget: int | None = None,
    batch_size: int = 0,
) -> float:
    """The mean squared distance from a vector to the decoded centre of its code's cluster.

    It is measured on evenly spaced rows, at least `sample_rows` of them if there are as many.
    """
    codewords, _ = kmeans._model_tensors()
    source = kmeans.encoder._source("vectors", vectors, rereads=True)
    run = plan_run(source, device, memory_budget, batch_size, verbose=False)
    if (count := source.count_rows()) == 0:
        raise ValueError("expected vectors to have at least one row, but it has none")
    rows = range(0, count, sampling_step(count, checked_int("sample_rows", sample_rows, 1)))
    sampled = partial(_sampled, source, rows)
    sample = kmeans.encoder._source("vectors", sampled, rereads=True)
    try:
        codes = encode(sample, run, codewords, None)
    except UnusableRowError as error:
        raise UnusableRowError(rows[error.row], error.content, source.name) from None
    labels = kmeans.predict(codes, device=run.device, memory_budget=memory_budget)
    distances = np.empty(len(rows))
    limits: dict[str, Any] = {"memory_budget": memory_budget, "batch_size": batch_size}
    center_distances(
        kmeans, sampled, labels.numpy(force=True), distances, device=run.device, **limits
    )
    return math.fsum(distances) / len(distances)


def _sampled(source: Source, rows: range) -> Iterator[Tensor]:
    """Strided views, so that a memory-mapped file is read only where it is sampled."""
    yield torch.empty((0, source.given_width), dtype=source.first_dtype, device=source.device)
    for first_row, chunk in source.slices(_SLICE_ROWS):
        yield chunk[-first_row % rows.step :: rows.step]
