"""A fit's first pass: a sample, each column's range, and whether float32 can hold the data."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hotops.pq import _precision
from hotops.pq._io.checksum import ValueChecksum
from hotops.pq._io.source import UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._rescaling import MAX_VALUE, Rescaling, is_tiny
from hotops.pq._sampling import SURVEY_SAMPLE, RowDraw
from hotops.pq._shard import Shard

SomeStream = TypeVar("SomeStream", bound=Stream)

# Enough to estimate a column's median, or the typical distance to a codeword.
_SMALL_SAMPLE_ROWS = 4096


class _BadRow(NamedTuple):
    """Raising an error that a local variable holds would keep the data in a reference cycle."""

    row: int
    content: str


class Survey(NamedTuple):
    """The first three describe the rows of all ranks."""

    sample: Tensor  # in random order
    low: Tensor
    high: Tensor
    checksum: Tensor  # of this rank's rows; 0 unless it was asked for
    inexact: Tensor  # for each column, whether it has a float64 value that float32 rounds
    too_large: _BadRow | None  # the first row whose squares would overflow float32

    @property
    def magnitudes(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


@dataclass(frozen=True)
class Surveyor:
    """Refuses data with fewer than `k` rows."""

    shard: Shard
    k: int
    sample_rows: int
    seed: int
    checksum: bool

    def survey(self, stream: Stream, dtype: torch.dtype = torch.float32) -> Survey:
        shard, width, device = self.shard, stream.width, stream.run.device
        # Below this no sum of squared differences overflows float32.
        limit = math.sqrt(torch.finfo(torch.float32).max / width) / 4
        low = torch.full((width,), math.inf, dtype=dtype, device=device)
        high = -low
        none = low.new_empty((0, width))
        sample = RowDraw(shard, self.sample_rows, self.seed, SURVEY_SAMPLE, none)
        sums = ValueChecksum(device, skip=not self.checksum)
        inexact, too_large = torch.zeros(width, dtype=torch.bool, device=device), None
        for first_row, rows in stream.chunks("Sampling"):
            low = torch.minimum(low, rows.amin(0).to(dtype))
            high = torch.maximum(high, rows.amax(0).to(dtype))
            if not float(torch.maximum(-low, high).amax()) <= limit:
                if unusable := _first_row_beyond(MAX_VALUE, first_row, rows):
                    raise UnusableRowError(*unusable)
                too_large = too_large or _first_row_beyond(limit, first_row, rows)
            if rows.dtype == torch.float64 and not inexact.all():
                inexact |= (rows.float() != rows).any(0)
            sample.offer(first_row, rows)
            sums.add(shard.start + first_row, rows)
        if shard.total_rows < self.k:
            raise ValueError(
                f"expected at least k = {self.k} rows to fit on, but got {shard.total_rows}"
            )
        low, high = -shard.maximum(-low), shard.maximum(high)
        return Survey(sample.rows(), low, high, sums.total, inexact, too_large)

    def fit_to_float32(
        self,
        m: int,
        make_stream: Callable[[Rescaling | None], SomeStream],
        seed_codewords: Callable[[Tensor], Tensor],
    ) -> tuple[SomeStream, Rescaling | None, Survey]:
        """Surveys the data, which is rescaled only if float32 would otherwise merge its rows.

        Args:
            m: How many pieces of a row get a scale of their own.
            seed_codewords: Gives codewords for a sample. Their errors tell which differences
                matter. It is called only if some are at risk.
        """
        shard = self.shard
        stream = make_stream(None)
        source, run = stream.source, stream.run
        plain = self.survey(stream)
        if not any(shard.ranks.exchange(plain.too_large is not None)) and self._float32_suffices(
            stream, plain, functools.partial(seed_codewords, plain.sample)
        ):
            return stream, None, plain
        del stream  # frees the rows that it keeps on the GPU

        wide = Stream(source, run, row_work=source.width, row_scratch=64, convert=Tensor.double)
        small = replace(self, sample_rows=_SMALL_SAMPLE_ROWS, checksum=False)
        exact = small.survey(wide, torch.float64)
        extremes = torch.stack([exact.low, exact.high])
        rescaling = Rescaling.around(exact.sample.cpu(), m, extremes.cpu()).to(run.device)

        stream = make_stream(rescaling)
        rescaled = self.survey(stream)
        sample, codewords = rescaled.sample[:_SMALL_SAMPLE_ROWS], seed_codewords(rescaled.sample)
        loss = _precision.rounding_loss(source, shard, run, sample, codewords, rescaling)
        if loss.share > _precision.TOLERABLE_LOSS:
            # Among floats, a huge value is usually a placeholder, so its row is the best clue.
            if plain.too_large and not source.holds_integers:
                raise UnusableRowError(*plain.too_large)
            raise ValueError(loss.message)
        return stream, rescaling, rescaled

    def _float32_suffices(
        self, stream: Stream, survey: Survey, seed_codewords: Callable[[], Tensor]
    ) -> bool:
        """Tries the cheap tests first, so that ordinary data needs no further pass."""
        source, run, shard = stream.source, stream.run, self.shard
        magnitudes = survey.magnitudes
        wide_integers = any(not x.is_floating_point and x.itemsize > 2 for x in source.dtypes)
        inexact = survey.inexact | (magnitudes >= 2**24) if wide_integers else survey.inexact
        inexact = shard.maximum(inexact.int()).bool()
        sample = survey.sample[:_SMALL_SAMPLE_ROWS]
        at_risk = inexact | is_tiny(torch.vstack([sample, survey.low, survey.high])).any(0)
        if not at_risk.any():
            return True
        codewords = seed_codewords()
        rounding = torch.where(inexact, magnitudes * 2**-23, 0)
        if _precision.is_surely_harmless(sample, codewords, at_risk, rounding):
            return True
        unchanged = Rescaling.identity(len(codewords), source.width).to(run.device)
        loss = _precision.rounding_loss(source, shard, run, sample, codewords, unchanged)
        return loss.share <= _precision.HARMLESS_LOSS


def _first_row_beyond(limit: float, first_row: int, rows: Tensor) -> _BadRow | None:
    beyond = ~(rows.double().abs() <= limit)
    if not beyond.any():
        return None
    row, column = divmod(int(beyond.view(torch.uint8).argmax()), rows.shape[1])
    return _BadRow(
        first_row + row, f"{rows[row, column].item()}, but expected a number within ±{limit:.1e}"
    )
