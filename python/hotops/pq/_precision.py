"""Measures whether float32 would merge rows that the encoder should tell apart.

Nearly all float64 data is rounded on its way to float32, and that is harmless. It matters when the
rounding is about as large as the differences between the rows that share a codeword, since those
are the differences that training must see.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.pq._codebook import as_codewords, as_rows
from hotops.pq._io.source import Source
from hotops.pq._io.stream import Stream
from hotops.pq._rescaling import FLOAT64_NOISE, SMALLEST_DIFFERENCE, Rescaling
from hotops.pq._run import Run
from hotops.pq._shard import Shard

# Limits for RoundingLoss.share. Above the first the data is rescaled, and if it is then still above
# the second it is refused.
HARMLESS_LOSS, TOLERABLE_LOSS = 1 / 16, 1 / 2


class RoundingLoss(NamedTuple):
    """The worst case: float32 hides `share` of the differences among one codeword's rows."""

    share: float
    message: str  # names the column and its values


def is_surely_harmless(
    sample: Tensor, codewords: Tensor, at_risk: Tensor, rounding: Tensor
) -> bool:
    """A quick test that spares ordinary data the pass of `rounding_loss`.

    `at_risk` marks the columns that float32 rounds or that hold tiny values. `rounding` bounds
    each column's rounding error.
    """
    hidden = rounding.view(len(codewords), -1).amax(1).double() + SMALLEST_DIFFERENCE
    coarse = _largest_errors(sample, codewords) > (256 * hidden).square()
    return bool((coarse | ~at_risk.view(len(codewords), -1).any(1)).all())


def rounding_loss(
    source: Source, shard: Shard, run: Run, sample: Tensor, codewords: Tensor, rescaling: Rescaling
) -> RoundingLoss:
    """Encodes all rows, and compares each codeword's rows with what float32 makes of them.

    `sample` and `codewords` are rescaled. The codewords were seeded from the sample.
    """
    sizes, (low, least_error), (high, most_error) = _ranges_by_code(
        source, shard, run, sample, codewords, rescaling
    )
    column_low, column_high = low.amin(1, keepdim=True), high.amax(1, keepdim=True)
    # Rows that are all rounded by the same amount keep their differences.
    lost = (most_error - least_error).clamp(min=0)
    differences = torch.maximum(high - low, lost)
    holds_integers = all(shard.ranks.exchange(source.holds_integers or source.count == 0))
    if not holds_integers:
        lost = torch.where(differences > FLOAT64_NOISE * (column_high - column_low), lost, 0)
    underflows = differences * rescaling.scales[:, None].cpu() < SMALLEST_DIFFERENCE
    lost = torch.where(underflows, differences, lost)

    # k-means wouldn't split a codeword's rows if their squared error is far below the average
    # codeword's, so a few close outliers or near-duplicates don't count.
    diameters = differences.amax(2)
    average = (sizes * diameters.square()).sum(1, keepdim=True) / (sizes > 0).sum(1, keepdim=True)
    worth_seeing = torch.maximum(diameters, (average / sizes).sqrt())
    shares = as_rows(torch.where(lost > 0, lost / worth_seeing[..., None], 0))

    code, column = divmod(int(shares.argmax()), source.width)
    value, difference = (float(as_rows(table)[code, column]) for table in (low, differences))
    span = float(column_high.flatten()[column] - column_low.flatten()[column])
    given = column if source.padding is None else source.padding.given_column(column)
    cause = f"column {given} has values near {value:.6g} that differ by only {difference:.2g}"
    if holds_integers and abs(value) > 2**53:
        advice = ", and beyond 2^53 even float64 skips integers. Subtract that column's offset"
    else:
        advice = (
            f", and others up to {span:.2g} away, so no shift or scale helps. Replace its outliers "
            "or standardise the columns; if such differences are noise, round them away"
        )
    message = f"float32 would merge distinct rows: {cause}{advice}"
    return RoundingLoss(float(shares[code, column]), message)


def _largest_errors(sample: Tensor, codewords: Tensor) -> Tensor:
    errors: Tensor = torch.ops.hotops._pq_encode(sample, codewords)[1]
    return errors.amax(0)


def _ranges_by_code(
    source: Source, shard: Shard, run: Run, sample: Tensor, codewords: Tensor, rescaling: Rescaling
) -> tuple[Tensor, Tensor, Tensor]:
    """Each codeword's row count [m, k], then the minima and maxima of its rows, on the CPU.

    Those two are [2, m, k, piece width]: of the values, and of their rounding errors.
    """
    m, k, piece_width = codewords.shape
    width = source.width
    # An outlier that the sample missed would make its codeword's rows look well spread.
    # Such pieces are counted under the spare code k.
    error_limit = 4 * _largest_errors(sample, codewords)
    sizes = codewords.new_zeros((k + 1, m), dtype=torch.int64)
    minima = codewords.new_full((2, k + 1, width), math.inf, dtype=torch.float64)
    maxima = -minima
    stream = Stream(source, run, row_work=k * width, row_scratch=64 * width, convert=lambda x: x)
    for _, rows in stream.chunks("Checking precision"):
        values, narrowed = rows.double(), rescaling.apply(rows)
        rounding = values - rescaling.undo(narrowed) + _float64_rounding(rows, values)
        codes, errors = torch.ops.hotops._pq_encode(narrowed, codewords)
        codes = torch.where(errors <= error_limit, codes.long(), k)
        sizes.scatter_add_(0, codes, torch.ones_like(codes))
        codes = codes.repeat_interleave(piece_width, 1)
        for least, most, table in zip(minima, maxima, (values, rounding), strict=True):
            least.scatter_reduce_(0, codes, table, "amin")
            most.scatter_reduce_(0, codes, table, "amax")
    minima, maxima = (
        torch.stack([as_codewords(table[:k], m) for table in pair.cpu()])
        for pair in (-shard.maximum(-minima), shard.maximum(maxima))
    )
    return shard.add_up(sizes)[:k].T.cpu(), minima, maxima


def _float64_rounding(rows: Tensor, rounded: Tensor) -> Tensor | float:
    """`rows - rounded` for integers beyond 2^53, whose two halves are exact in float64."""
    if rows.dtype not in (torch.int64, torch.uint64):
        return 0.0
    bits = rows.view(torch.int64)
    upper = bits >> 32 if rows.dtype == torch.int64 else (bits >> 32) & 0xFFFFFFFF
    return (upper.double() * 2.0**32 - rounded) + (bits & 0xFFFFFFFF)
