"""Divides a corpus's files among the ranks, and shows their progress on one bar."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from hotops._lockstep import Lockstep

_REPORT_SECONDS = 1.0


def balanced_owners(sizes: Sequence[int], world_size: int) -> list[int]:
    """Each file's rank: the one whose share of all the bytes holds the middle of the file."""
    total = max(1, sum(sizes))
    return [
        min((2 * end - size) * world_size // (2 * total), world_size - 1)
        for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)
    ]


def resumed_owners(paths: Sequence[str], stopped: Sequence[tuple[str, int]]) -> list[int]:
    """Each file's rank, given each file's path and rank in the run that was stopped.

    Balancing again could move a file, whose size has changed, away from its shards.
    """
    if len(paths) == len(stopped):
        return [rank for _, rank in stopped]
    # A new file goes to the rank of the file before it.
    known = dict(stopped)
    return list(itertools.accumulate((known.get(path, 0) for path in paths), max))


class Progress:
    """The ranks report about once a second, which is also when they learn of a failure."""

    def __init__(self, ranks: Lockstep, bar: "tqdm[Any]") -> None:
        self._ranks = ranks
        self._bar = bar
        self._unreported = 0
        self._last_report = time.monotonic()

    def advance(self, count: int) -> None:
        self._bar.update(count)
        self._unreported += count
        if time.monotonic() - self._last_report >= _REPORT_SECONDS:
            self._report(done=False)

    def barrier(self) -> None:
        while not self._report(done=True):
            pass

    def _report(self, *, done: bool) -> bool:
        counts, are_done = zip(*self._ranks.exchange((self._unreported, done)), strict=True)
        self._bar.update(sum(counts) - self._unreported)
        self._unreported, self._last_report = 0, time.monotonic()
        return all(are_done)
