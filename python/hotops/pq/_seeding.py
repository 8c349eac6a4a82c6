"""The start of the encoder's training: a survey of the data, and k-means++ on a sample of it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hotops.pq import _precision
from hotops.pq._io.checksum import ValueChecksum
from hotops.pq._io.source import Source, UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._rescaling import MAX_VALUE, Rescaling, is_tiny
from hotops.pq._run import Run
from hotops.pq._sampling import ENCODER_SAMPLE, RowDraw
from hotops.pq._shard import Shard

_SAMPLE_ROWS = 65_536
# Enough to estimate a column's median, or the typical distance to a codeword.
_SMALL_SAMPLE_ROWS = 4096


class Start(NamedTuple):
    """If there is a rescaling, the stream's rows and the codewords are rescaled."""

    stream: Stream
    rescaling: Rescaling | None
    codewords: Tensor
    sum_scales: Tensor  # each column's fixed-point scale for the sums of residuals
    checksum: Tensor  # of this rank's rows; 0 unless it was asked for


class _Survey(NamedTuple):
    """The result of one pass. The first three describe the rows of all ranks."""

    sample: Tensor
    low: Tensor
    high: Tensor
    checksum: Tensor
    inexact: Tensor  # for each column, whether it has a float64 value that float32 rounds
    too_large: UnusableRowError | None  # the first row whose squares would overflow float32


def choose_start(
    source: Source, shard: Shard, run: Run, m: int, k: int, seed: int, *, checksum: bool
) -> Start:
    """Seeds the codewords. The data is rescaled only if float32 would otherwise merge its rows."""
    width = source.width
    scratch = 64 + 32 * m + (ValueChecksum.SCRATCH_BYTES * width if checksum else 0)

    def surveyed(rescaling: Rescaling | None) -> tuple[Stream, _Survey]:
        convert = None if rescaling is None else rescaling.apply
        stream = Stream(source, run, row_work=k * width, row_scratch=scratch, convert=convert)
        stream.keep_resident(reserved_bytes=4 * _SAMPLE_ROWS * width * 4)
        return stream, _survey(stream, shard, _SAMPLE_ROWS, torch.float32, seed, checksum)

    stream, plain = surveyed(None)
    if shard.total_rows < k:
        raise ValueError(f"expected at least k = {k} rows to fit on, but got {shard.total_rows}")
    if not any(shard.ranks.exchange(plain.too_large is not None)):
        codewords = _first_codewords(run, plain.sample, m, k, seed)
        if _float32_suffices(source, shard, run, plain, codewords):
            return Start(stream, None, codewords, _sum_scales(plain, shard), plain.checksum)
    del stream  # frees the rows that it keeps on the GPU

    rescaling = _choose_rescaling(source, shard, run, m, seed)
    stream, rescaled = surveyed(rescaling)
    codewords = _first_codewords(run, rescaled.sample, m, k, seed)
    sample = rescaled.sample[:_SMALL_SAMPLE_ROWS]
    loss = _precision.rounding_loss(source, shard, run, sample, codewords, rescaling)
    if loss.share > _precision.TOLERABLE_LOSS:
        # Among floats, a huge value is usually a placeholder, so its row is the best clue.
        raise loss.error if source.holds_integers else plain.too_large or loss.error
    return Start(stream, rescaling, codewords, _sum_scales(rescaled, shard), rescaled.checksum)


def draw_codewords(
    run: Run, pieces: Tensor, old: Tensor, live: Tensor, seed: int, iteration: int
) -> Tensor:
    """Replaces the codewords that aren't `live` by k-means++ draws from `pieces`."""
    # The CPU takes a few subspaces at a time, so that Ctrl-C is noticed between them.
    step = len(pieces) if pieces.is_cuda else torch.get_num_threads()
    starts = range(0, len(pieces), step)
    seeded = []
    for first in tqdm(starts, "Choosing codewords", leave=False, disable=not run.verbose):
        group = (tensor[first : first + step] for tensor in (pieces, old, live))
        seeded.append(torch.ops.hotops._pq_seed(*group, seed, iteration, first))
    return torch.cat(seeded)


def _survey(
    stream: Stream, shard: Shard, sample_rows: int, dtype: torch.dtype, seed: int, checksum: bool
) -> _Survey:
    width, device = stream.source.width, stream.run.device
    # Below this no sum of squared differences overflows float32.
    limit = math.sqrt(torch.finfo(torch.float32).max / width) / 4
    low = torch.full((width,), math.inf, dtype=dtype, device=device)
    high = -low
    sample = RowDraw(shard, sample_rows, seed, ENCODER_SAMPLE, low.new_empty((0, width)))
    sums = ValueChecksum(device, skip=not checksum)
    inexact, too_large = torch.zeros(width, dtype=torch.bool, device=device), None
    for first_row, rows in stream.chunks("Sampling"):
        low = torch.minimum(low, rows.amin(0).to(dtype))
        high = torch.maximum(high, rows.amax(0).to(dtype))
        if not torch.maximum(-low, high).amax() <= limit:
            if unusable := _first_row_beyond(MAX_VALUE, first_row, rows):
                raise unusable
            too_large = too_large or _first_row_beyond(limit, first_row, rows)
        if rows.dtype == torch.float64 and not inexact.all():
            inexact |= (rows.float() != rows).any(0)
        sample.offer(first_row, rows)
        sums.add(shard.start + first_row, rows)
    low, high = -shard.maximum(-low), shard.maximum(high)
    return _Survey(sample.rows(), low, high, sums.total, inexact, too_large)


def _first_row_beyond(limit: float, first_row: int, rows: Tensor) -> UnusableRowError | None:
    beyond = ~(rows.double().abs() <= limit)
    if not beyond.any():
        return None
    row, column = divmod(int(beyond.view(torch.uint8).argmax()), rows.shape[1])
    return UnusableRowError(
        first_row + row, f"{rows[row, column].item()}, but expected a number within ±{limit:.1e}"
    )


def _first_codewords(run: Run, sample: Tensor, m: int, k: int, seed: int) -> Tensor:
    pieces = sample.reshape(len(sample), m, -1).transpose(0, 1).contiguous()
    none_live = pieces.new_zeros((m, k), dtype=torch.bool)
    return draw_codewords(
        run, pieces, pieces.new_zeros((m, k, pieces.shape[2])), none_live, seed, 0
    )


def _float32_suffices(
    source: Source, shard: Shard, run: Run, survey: _Survey, codewords: Tensor
) -> bool:
    """Tries the cheap tests first, so that ordinary data needs no further pass."""
    magnitudes = torch.maximum(-survey.low, survey.high)
    wide_integers = any(not kind.is_floating_point and kind.itemsize > 2 for kind in source.dtypes)
    inexact = survey.inexact | (magnitudes >= 2**24) if wide_integers else survey.inexact
    inexact = shard.maximum(inexact.int()).bool()
    sample = survey.sample[:_SMALL_SAMPLE_ROWS]
    at_risk = inexact | is_tiny(torch.vstack([sample, survey.low, survey.high])).any(0)
    if not at_risk.any():
        return True
    rounding = torch.where(inexact, magnitudes * 2**-23, 0)
    if _precision.is_surely_harmless(sample, codewords, at_risk, rounding):
        return True
    unchanged = Rescaling.identity(len(codewords), source.width).to(run.device)
    loss = _precision.rounding_loss(source, shard, run, sample, codewords, unchanged)
    return loss.share <= _precision.HARMLESS_LOSS


def _choose_rescaling(source: Source, shard: Shard, run: Run, m: int, seed: int) -> Rescaling:
    stream = Stream(source, run, row_work=source.width, row_scratch=64, convert=Tensor.double)
    survey = _survey(stream, shard, _SMALL_SAMPLE_ROWS, torch.float64, seed, checksum=False)
    extremes = torch.stack([survey.low, survey.high])
    return Rescaling.around(survey.sample.cpu(), m, extremes.cpu()).to(run.device)


def _sum_scales(survey: _Survey, shard: Shard) -> Tensor:
    # No residual exceeds its column's range, so those of all rows sum to less than 2^61.
    _, range_bits = np.frexp((survey.high.double() - survey.low.double()).numpy(force=True))
    scales = np.ldexp(1.0, 61 - shard.total_rows.bit_length() - range_bits)
    return torch.from_numpy(scales).to(survey.low.device)
