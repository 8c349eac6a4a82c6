"""The start of the encoder's training: k-means++ on a sample of the data."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hotops.pq._io.checksum import ValueChecksum
from hotops.pq._io.source import Source
from hotops.pq._io.stream import Stream
from hotops.pq._rescaling import Rescaling
from hotops.pq._run import Run
from hotops.pq._shard import Shard
from hotops.pq._survey import Survey, Surveyor

_SAMPLE_ROWS = 65_536


class Start(NamedTuple):
    """If there is a rescaling, the stream's rows and the codewords are rescaled."""

    stream: Stream
    rescaling: Rescaling | None
    codewords: Tensor
    sum_scales: Tensor  # each column's fixed-point scale for the sums of residuals
    checksum: Tensor  # of this rank's rows; 0 unless it was asked for


def choose_start(
    source: Source, shard: Shard, run: Run, m: int, k: int, seed: int, *, checksum: bool
) -> Start:
    """Seeds the codewords. The data is rescaled only if float32 would otherwise merge its rows."""
    width = source.width
    scratch = 64 + 32 * m + (ValueChecksum.SCRATCH_BYTES * width if checksum else 0)

    def make_stream(rescaling: Rescaling | None) -> Stream:
        convert = None if rescaling is None else rescaling.apply
        stream = Stream(source, run, row_work=k * width, row_scratch=scratch, convert=convert)
        stream.keep_resident(reserved_bytes=4 * _SAMPLE_ROWS * width * 4)
        return stream

    @functools.lru_cache(1)
    def first_codewords(sample: Tensor) -> Tensor:
        pieces = sample.reshape(len(sample), m, -1).transpose(0, 1).contiguous()
        none_live = pieces.new_zeros((m, k), dtype=torch.bool)
        unset = pieces.new_zeros((m, k, pieces.shape[2]))
        return draw_codewords(run, pieces, unset, none_live, seed, 0)

    surveyor = Surveyor(shard, k, _SAMPLE_ROWS, seed, checksum)
    stream, rescaling, survey = surveyor.fit_to_float32(m, make_stream, first_codewords)
    codewords = first_codewords(survey.sample)
    return Start(stream, rescaling, codewords, _sum_scales(survey, shard), survey.checksum)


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


def _sum_scales(survey: Survey, shard: Shard) -> Tensor:
    # No residual exceeds its column's range, so those of all rows sum to less than 2^61.
    _, range_bits = np.frexp((survey.high.double() - survey.low.double()).numpy(force=True))
    scales = np.ldexp(1.0, 61 - shard.total_rows.bit_length() - range_bits)
    return torch.from_numpy(scales).to(survey.low.device)
