"""Finds each code's nearest centre over a whole source."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hotops.pq._run import Run
from hotops.pq._source import Source
from hotops.pq._stream import Stream

METHODS = ("auto", "tree", "dense")


def code_stream(source: Source, run: Run, clusters: int, row_download: int) -> Stream:
    # The scratch is that of drawing distinct codes, which needs more than a search.
    return Stream(
        source,
        run,
        row_work=clusters * source.width,
        row_scratch=96 + 4 * source.width,
        row_download=row_download,
    )


def assignments(
    stream: Stream, codewords: Tensor, centers: Tensor, method: str, description: str
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Each chunk's first row, codes, labels and distances."""
    index = torch.classes.hotops._PqIndex(codewords, centers, method, stream.run.index_budget)
    for first_row, codes in stream.chunks(description):
        labels, distances = index.search(codes)
        yield first_row, codes, labels, distances
