"""Cuts all ranks' documents into the shards that one process would have written.

Rank 0's full shards are right already. The ranks write the others together, and their own shards
stay until the manifest is there, so that a run which stops here loses nothing.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hotops._lockstep import Lockstep
from hotops.data._folder import Note, delete_shards
from hotops.data._ranks import Progress
from hotops.data._shards import Shard, ShardWriter, StoredDocuments


def merge_shards(
    folder: Path,
    shards: Sequence[Sequence[Shard]],
    shard_tokens: int,
    new_writer: Callable[[int], ShardWriter],
    ranks: Lockstep,
    progress: Progress,
) -> list[Shard]:
    """Takes each rank's shards. `new_writer` is given the number of its first shard."""
    if not any(shards[1:]):
        return list(shards[0])
    final = [shard for shard in shards[0] if shard["tokens"] >= shard_tokens]
    rest = [shard for theirs in shards for shard in theirs][len(final) :]
    stored = StoredDocuments(folder, rest)
    if ranks.leads:
        Note(folder, "merge").write(len(final))
    # Only the leader may look at its short last shard, which it is about to replace.
    starts = ranks.from_leader(_starts(stored, shard_tokens) if ranks.leads else [])
    count = len(starts) - 1
    first, last = (-(-count * rank // ranks.size) for rank in (ranks.rank, ranks.rank + 1))
    with new_writer(len(final) + first) as writer:
        for documents in stored.between(starts[first], starts[last]):
            writer.add(documents)
            progress.advance(0)
    progress.barrier()
    return final + [shard for theirs in ranks.exchange(writer.shards) for shard in theirs]


def undo_merge(folder: Path) -> None:
    """Leaves rank 0 only its own shards, if a run was stopped after `merge_shards` began."""
    note = Note(folder, "merge")
    if (count := note.read()) is not None:
        delete_shards(folder, rank=0, first=count)
        note.path.unlink()


def _starts(stored: StoredDocuments, shard_tokens: int) -> list[int]:
    """The first document of each new shard, and then the number of documents."""
    starts, earlier = [0], 0
    full = shard_tokens  # where the current new shard is full, from the start of the old one
    for shard in stored.between(0, len(stored)):
        while (end := int(np.searchsorted(shard.offsets, full))) < len(shard.offsets):
            starts.append(earlier + end)
            full = int(shard.offsets[end]) + shard_tokens
        earlier += len(shard)
        full -= int(shard.offsets[-1])
    return starts if starts[-1] == len(stored) else [*starts, len(stored)]
