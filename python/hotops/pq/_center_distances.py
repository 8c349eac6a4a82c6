"""Each original vector's distance to the centre that it was given, perhaps by way of its code."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._cluster_options import Model, metric_of
from hotops.pq._io.output import Output
from hotops.pq._io.source import Data, Source
from hotops.pq._io.stream import Stream
from hotops.pq._kmeans import PQKMeans
from hotops.pq._passes import look_up, squared_distances
from hotops.pq._run import Device, plan_run


def center_distances(
    model: Model,
    vectors: Data,
    labels: NDArray[Any],
    out: NDArray[Any],
    *,
    device: Device,
    memory_budget: int | None,
    batch_size: int = 0,
    verbose: bool = False,
) -> None:
    """Fills `out` with squared distances, or with 1 - cosine."""
    if isinstance(model, PQKMeans):
        source = model.encoder._source("vectors", vectors, rereads=False)
        codewords, centers = model._model_tensors()
    else:
        source = Source("vectors", vectors, rereads=False)
        codewords, centers = None, torch.from_numpy(model.cluster_centers_)
    run = plan_run(source, device, memory_budget, batch_size, verbose)
    centers = centers.to(run.device)
    codewords = None if codewords is None else codewords.to(run.device)
    dtype = torch.from_numpy(out).dtype
    output = Output(source, out, dtype)
    stream = Stream(
        source,
        run,
        row_work=source.width,
        row_scratch=48 * source.width,
        row_download=output.row_download,
        convert=Tensor.double,
    )
    for first_row, rows in stream.chunks("Measuring distances"):
        nearest = centers[
            torch.from_numpy(labels[first_row : first_row + len(rows)]).to(run.device)
        ]
        if codewords is not None:
            nearest = look_up(nearest, codewords)
        if metric_of(model) == "cosine":
            distances = squared_distances(*map(torch.ops.hotops._pq_normalize, (rows, nearest))) / 2
        else:
            distances = squared_distances(rows, nearest)
        output.put(first_row, distances.to(dtype))
    output.finish()
