"""k-means in all subspaces at once, on integer sums that don't depend on their order."""

import math

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hotops._arguments import checked_bool
from hotops._atomic import FilePath
from hotops.pq._codebook import checked_codewords
from hotops.pq._io.checkpoint import Checkpoint, checked_iterations_done
from hotops.pq._io.model_file import Arrays, Fields, stored_array
from hotops.pq._io.source import Source, UnusableRowError
from hotops.pq._io.stream import Stream
from hotops.pq._run import Run
from hotops.pq._sampling import ENCODER_SAMPLE, RowDraw
from hotops.pq._shard import Shard

_SAMPLE_ROWS = 65_536
_REVIVAL_PIECES = 4096
_ROW_BITS = 40


def train_encoder(
    source: Source,
    shard: Shard,
    run: Run,
    *,
    m: int,
    k: int,
    iterations: int,
    seed: int,
    path: FilePath | None,
) -> tuple[Tensor, int]:
    """The codewords, and how many iterations ran."""
    stream = Stream(source, run, row_work=k * source.width, row_scratch=64 + 32 * m)
    stream.keep_resident(reserved_bytes=4 * _SAMPLE_ROWS * source.width * 4)
    codewords, scales = _start(stream, shard, m, k, seed)

    def restore(state: Fields, arrays: Arrays) -> tuple[Tensor, int, bool]:
        saved = checked_codewords(stored_array(arrays, "codewords", "float32", codewords.shape))
        done = checked_iterations_done(state["done"], iterations)
        return (
            torch.from_numpy(saved).to(run.device),
            done,
            checked_bool("settled", state["settled"]),
        )

    done, settled, checkpoint = 0, False, None
    if path is not None:
        settings = {"m": m, "k": k, "seed": seed, "rows": shard.total_rows}
        checkpoint = Checkpoint(shard.ranks, path, "PQEncoder", settings, codewords, scales)
        codewords, done, settled = checkpoint.load(restore) or (codewords, done, settled)

    while done < iterations and not settled:
        done += 1
        updated = _iterate(stream, shard, codewords, scales, seed, done, iterations)
        settled, codewords = torch.equal(updated, codewords), updated
        if checkpoint is not None:
            state = {"done": done, "settled": settled}
            checkpoint.save(state, {"codewords": codewords.contiguous().numpy(force=True)})
    return codewords, done


def _start(stream: Stream, shard: Shard, m: int, k: int, seed: int) -> tuple[Tensor, Tensor]:
    """The k-means++ codewords, and each column's fixed-point scale."""
    width = stream.source.width
    # Below this no sum of squared differences overflows float32.
    limit = math.sqrt(torch.finfo(torch.float32).max / width) / 4
    low = torch.full((width,), math.inf, dtype=torch.float32, device=stream.run.device)
    high = -low
    sample = RowDraw(shard, _SAMPLE_ROWS, seed, ENCODER_SAMPLE, low.new_empty((0, width)))
    for first_row, rows in stream.chunks("Sampling"):
        low = torch.minimum(low, rows.amin(0).float())
        high = torch.maximum(high, rows.amax(0).float())
        if not torch.maximum(-low, high).amax() <= limit:
            raise _unusable_row(first_row, rows, limit)
        sample.offer(first_row, rows)
    low, high = -shard.maximum(-low), shard.maximum(high)
    count = shard.total_rows
    if count < k:
        raise ValueError(f"expected at least k = {k} rows to fit on, but got {count}")

    pieces = sample.rows().reshape(-1, m, width // m).transpose(0, 1).contiguous()
    none_live = pieces.new_zeros((m, k), dtype=torch.bool)
    blank = pieces.new_zeros((m, k, width // m))
    codewords = _seed(stream.run, pieces, blank, none_live, seed, 0)
    # No residual exceeds its column's range, so `count` of them sum to less than 2^61.
    _, range_bits = np.frexp((high.double() - low.double()).numpy(force=True))
    scales = np.ldexp(1.0, 61 - count.bit_length() - range_bits)
    return codewords, torch.from_numpy(scales).to(stream.run.device)


def _seed(run: Run, pieces: Tensor, old: Tensor, live: Tensor, seed: int, iteration: int) -> Tensor:
    """Draws the codewords that aren't live. A CPU goes in steps, so that it sees Ctrl-C."""
    step = len(pieces) if pieces.is_cuda else torch.get_num_threads()
    starts = range(0, len(pieces), step)
    seeded = []
    for first in tqdm(starts, "Choosing codewords", leave=False, disable=not run.verbose):
        group = (tensor[first : first + step] for tensor in (pieces, old, live))
        seeded.append(torch.ops.hotops._pq_seed(*group, seed, iteration, first))
    return torch.cat(seeded)


def _unusable_row(first_row: int, rows: Tensor, limit: float) -> UnusableRowError:
    row, column = (~(rows.float().abs() <= limit)).nonzero()[0].tolist()
    return UnusableRowError(
        first_row + row, f"{rows[row, column].item()}, but expected a number within ±{limit:.1e}"
    )


def _iterate(
    stream: Stream,
    shard: Shard,
    codewords: Tensor,
    scales: Tensor,
    seed: int,
    iteration: int,
    iterations: int,
) -> Tensor:
    m, k, piece_width = codewords.shape
    sums = codewords.new_zeros((m, k, piece_width + 1), dtype=torch.int64)
    largest_errors = codewords.new_zeros(m)
    for _, rows in stream.chunks(f"Training the encoder, {iteration}/{iterations}"):
        codes, errors = torch.ops.hotops._pq_encode(rows, codewords)
        torch.ops.hotops._pq_add_residuals(rows, codes, codewords, scales, sums)
        largest_errors = torch.maximum(largest_errors, errors.amax(0))
    shard.add_up(sums)
    shard.maximum(largest_errors)

    counts = sums[..., -1:]
    shifts = sums[..., :-1].double() / counts.clamp(min=1).double() / scales.view(m, 1, -1)
    updated = (codewords.double() + shifts).float()

    live = counts[..., 0] > 0
    (wanting,) = torch.where(~live.all(1) & (largest_errors > 0))
    if len(wanting) > 0:
        pieces = _worst_pieces(stream, shard, codewords, wanting)
        updated[wanting] = _seed(
            stream.run, pieces, updated[wanting], live[wanting], seed, iteration
        )
    return updated


def _worst_pieces(stream: Stream, shard: Shard, codewords: Tensor, subspaces: Tensor) -> Tensor:
    """The worst-encoded pieces of all rows: float32 [subspaces, pieces, piece width]."""
    m, _, piece_width = codewords.shape
    keys = subspaces.new_empty((len(subspaces), 0))
    pieces = codewords.new_empty((len(subspaces), 0, piece_width))
    places = torch.arange(len(subspaces), device=subspaces.device)[:, None]
    for first_row, rows in stream.chunks("Reviving codewords"):
        _, errors = torch.ops.hotops._pq_encode(rows, codewords)
        # An error's bits sort as it does, and the row below them leaves no ties.
        new_keys = (errors.view(torch.int32).T[subspaces] >> 8).long()
        new_keys <<= _ROW_BITS
        start = shard.start + first_row
        new_keys |= torch.arange(start, start + len(rows), device=rows.device)
        new_keys, worst = new_keys.topk(min(_REVIVAL_PIECES, len(rows)))
        new_pieces = rows.reshape(len(rows), m, piece_width)[worst, subspaces[:, None]].float()

        keys = torch.cat([keys, new_keys], 1)
        keys, worst = keys.topk(min(_REVIVAL_PIECES, keys.shape[1]))
        pieces = torch.cat([pieces, new_pieces], 1)[places, worst]
    return shard.first_by_key(-keys, pieces, _REVIVAL_PIECES)
