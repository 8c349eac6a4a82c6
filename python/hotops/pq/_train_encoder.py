"""k-means in all subspaces at once, on integer sums that don't depend on their order."""

import torch
from torch import Tensor

from hotops._arguments import checked_bool
from hotops.pq._codebook import as_codewords, as_rows, checked_codewords
from hotops.pq._io.checkpoint import Checkpoint, LockedPath, checked_iterations_done
from hotops.pq._io.model_file import Arrays, Fields, stored_array
from hotops.pq._io.source import Source
from hotops.pq._io.stream import Stream
from hotops.pq._run import Run
from hotops.pq._seeding import choose_start, draw_codewords
from hotops.pq._shard import Shard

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
    path: LockedPath | None,
) -> tuple[Tensor, int]:
    """The codewords, in float64 if the data had to be rescaled, and how many iterations ran."""
    stream, rescaling, codewords, scales, checksum = choose_start(
        source, shard, run, m, k, seed, checksum=path is not None
    )

    def restore(state: Fields, arrays: Arrays) -> tuple[Tensor, int, bool]:
        saved = checked_codewords(stored_array(arrays, "codewords", "float32", codewords.shape))
        done = checked_iterations_done(state["done"], iterations)
        return (
            saved.to(run.device, torch.float32),
            done,
            checked_bool("settled", state["settled"]),
        )

    done, settled, checkpoint = 0, False, None
    if path is not None:
        settings = {"m": m, "k": k, "seed": seed, "rows": shard.total_rows}
        inputs = [codewords, scales, *(rescaling or ())]
        total = int(shard.add_up(checksum.view(1)))
        checkpoint = Checkpoint(shard.ranks, path, "PQEncoder", settings, inputs, total)
        codewords, done, settled = checkpoint.load(restore) or (codewords, done, settled)

    while done < iterations and not settled:
        done += 1
        updated = _iterate(stream, shard, codewords, scales, seed, done, iterations)
        settled, codewords = torch.equal(updated, codewords), updated
        if checkpoint is not None:
            state = {"done": done, "settled": settled}
            checkpoint.save(state, {"codewords": codewords.contiguous().numpy(force=True)})
    if rescaling is not None:
        codewords = as_codewords(rescaling.undo(as_rows(codewords)), m)
    return codewords, done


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
    (with_unused,) = torch.where(~live.all(1) & (largest_errors > 0))
    if len(with_unused) > 0:
        pieces = _worst_pieces(stream, shard, codewords, with_unused)
        updated[with_unused] = draw_codewords(
            stream.run, pieces, updated[with_unused], live[with_unused], seed, iteration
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
        # Non-negative floats sort like their bits. The row index in the low bits breaks ties.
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
