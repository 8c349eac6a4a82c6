"""One pass over a whole source: encoding, decoding, or assigning codes to centres."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hotops.pq._codebook import for_encoding
from hotops.pq._io.output import Output
from hotops.pq._io.source import Array, Source, UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._io.transfer import Downloader
from hotops.pq._padding import Padding, without_padding
from hotops.pq._run import Run

METHODS = ("auto", "tree", "dense")

_BINARY_THRESHOLD = 0.6


def encode(source: Source, run: Run, codewords: Tensor, out: Array | None) -> Array:
    """`source` is from the encoder's `_source`, so its padded width is that of the codewords."""
    m, k, _ = codewords.shape
    output = Output(source, out, torch.uint8, m)
    codewords, rescaling = for_encoding(codewords, run.device)
    stream = Stream(
        source,
        run,
        row_work=k * source.width,
        row_scratch=12 * m,
        row_download=output.row_download,
        convert=None if rescaling is None else rescaling.apply,
    )
    bad_rows = Downloader(_raise_for_bad_row)
    for first_row, rows in stream.chunks("Encoding"):
        codes, errors = torch.ops.hotops._pq_encode(rows, codewords)
        largest, piece = errors.flatten().max(0)
        bad_rows.put(first_row, torch.where(largest.isinf(), piece // m, -1))
        output.put(first_row, codes)
    bad_rows.flush()
    return output.finish()


def _raise_for_bad_row(first_row: int, row: Tensor) -> None:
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
    terms = rows.double() - others
    terms *= terms
    # Tensor.sum chooses its order of addition by the device and the shape.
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
