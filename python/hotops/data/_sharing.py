"""Shares out a corpus's files among the ranks, and follows them all on one progress bar."""

import time
from typing import Any

from tqdm import tqdm

from hotops._lockstep import Lockstep

_REPORT_SECONDS = 1.0


def own_files(sizes: list[int], ranks: Lockstep) -> list[int]:
    """Each rank gets a run of files: those whose middles lie in its share of the bytes."""
    total, start, owned = max(1, sum(sizes)), 0, []
    for index, size in enumerate(sizes):
        owner = min((2 * start + size) * ranks.size // (2 * total), ranks.size - 1)
        if owner == ranks.rank:
            owned.append(index)
        start += size
    return owned


class Progress:
    """The ranks meet now and then to report, which is also when they learn of a failure."""

    def __init__(self, ranks: Lockstep, bar: "tqdm[Any]") -> None:
        self._ranks = ranks
        self._bar = bar
        self._unreported = 0
        self._last_report = time.monotonic()

    def advance(self, count: int) -> None:
        self._bar.update(count)
        self._unreported += count

    def report_if_due(self) -> None:
        if time.monotonic() - self._last_report >= _REPORT_SECONDS:
            self._report(done=False)

    def wait_for_the_others(self) -> None:
        while not self._report(done=True):
            pass

    def _report(self, *, done: bool) -> bool:
        counts, are_done = zip(*self._ranks.exchange((self._unreported, done)), strict=True)
        self._bar.update(sum(counts) - self._unreported)
        self._unreported, self._last_report = 0, time.monotonic()
        return all(are_done)
