"""One pass over a whole source: encoding, decoding, or assigning codes to centres."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hotops.pq._codebook import for_encoding
from hotops.pq._io.output import Output
from hotops.pq._io.source import Array, Source, UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._io.transfer import Downloader
from hotops.pq._padding import Padding, without_padding
from hotops.pq._rescaling import Rescaling
from hotops.pq._run import Run

METHODS = ("auto", "tree", "dense")

_BINARY_THRESHOLD = 0.6


def encode(source: Source, run: Run, codewords: Tensor, out: Array | None) -> Array:
    """`source` is from the encoder's `_source`, so its padded width is that of the codewords."""
    output = Output(source, out, torch.uint8, len(codewords))
    codewords, rescaling = for_encoding(codewords, run.device)
    for first_row, codes, _ in _encodings(
        source, run, codewords, rescaling, 12 * len(codewords), output.row_download
    ):
        output.put(first_row, codes)
    return output.finish()


def encoding_error(source: Source, run: Run, codewords: Tensor) -> float:
    """The sum of the rows' squared distances to their decoded codes."""
    codewords, rescaling = for_encoding(codewords, run.device)
    scales = 1.0 if rescaling is None else rescaling.scales.T
    chunks = _encodings(source, run, codewords, rescaling, 36 * len(codewords), 0)
    sums = (_row_sums(errors.double() / scales / scales).tolist() for _, _, errors in chunks)
    return math.fsum(itertools.chain.from_iterable(sums))


def _encodings(
    source: Source,
    run: Run,
    codewords: Tensor,
    rescaling: Rescaling | None,
    row_scratch: int,
    row_download: int,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each chunk's first row, codes, and squared error of each piece."""
    m, k, _ = codewords.shape
    stream = Stream(
        source,
        run,
        row_work=k * source.width,
        row_scratch=row_scratch,
        row_download=row_download,
        convert=None if rescaling is None else rescaling.apply,
    )
    bad_rows = Downloader()
    for first_row, rows in stream.chunks("Encoding"):
        codes, errors = torch.ops.hotops._pq_encode(rows, codewords)
        largest, piece = errors.flatten().max(0)
        _raise_for_bad_row(bad_rows.put(first_row, torch.where(largest.isinf(), piece // m, -1)))
        yield first_row, codes, errors
    _raise_for_bad_row(bad_rows.flush())


def _raise_for_bad_row(findings: list[tuple[int, Tensor]]) -> None:
    for first_row, row in findings:
        if row >= 0:
            raise UnusableRowError(
                first_row + int(row),
                "NaN, infinity or a value whose squared distance to the codewords overflows",
            )


def decode(
    source: Source,
    run: Run,
    codewords: Tensor,
    padding: Padding | None,
    out: Array | None,
    *,
    binary: bool,
    rounded: bool,
) -> Array:
    m, _, piece_width = codewords.shape
    width = m * piece_width
    dtype = torch.int8 if binary else torch.int64 if rounded else codewords.dtype
    if binary:
        codewords = (codewords >= _BINARY_THRESHOLD).float()
    elif rounded:
        if (largest := float(codewords.abs().amax())) >= 2**63:
            raise ValueError(
                f"int64 can't hold a codeword's value of {largest:.3g}: pass round=False"
            )
        codewords = codewords.round()
    codewords = codewords.to(run.device)
    output = Output(source, out, dtype, width if padding is None else padding.width)
    stream = Stream(
        source, run, row_work=width, row_scratch=28 * width, row_download=output.row_download
    )
    for first_row, codes in stream.chunks("Decoding"):
        output.put(first_row, without_padding(look_up(codes, codewords), padding).to(dtype))
    return output.finish()


def look_up(codes: Tensor, codewords: Tensor) -> Tensor:
    """The rows that `codes` stand for, in the codewords' dtype."""
    # The op only copies bits, so a float64 value can pass through it as two float32 values.
    rows: Tensor = torch.ops.hotops.pq_decode(codes, codewords.view(torch.float32))
    return rows.view(codewords.dtype)


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Of each row to its counterpart, in float64, with the same bits for any device and chunk."""
    differences = rows.double() - others
    return _row_sums(differences.mul_(differences))


def _row_sums(terms: Tensor) -> Tensor:
    """Overwrites `terms`. Tensor.sum would choose its order of addition by device and shape."""
    while (width := terms.shape[1]) > 1:
        half = width // 2
        terms[:, :half] += terms[:, width - half :]
        terms = terms[:, : width - half]
    return terms[:, 0]


def code_stream(source: Source, run: Run, clusters: int, row_download: int) -> Stream:
    # The scratch is sized for drawing distinct codes, which needs more than a search.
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
