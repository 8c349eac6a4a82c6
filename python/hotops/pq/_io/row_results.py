"""Collects one value for each row from all ranks, into .npy files that rank 0 writes."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import DTypeLike, NDArray

from hotops._lockstep import Lockstep
from hotops.pq._io.together import NewFiles

_VALUES_PER_MESSAGE = 1 << 24


class RowResults:
    """The ranks share `count` rows equally. `own` are this rank's."""

    def __init__(self, ranks: Lockstep, count: int, new: NewFiles) -> None:
        self._ranks = ranks
        self._new = new
        self._bounds = [count * rank // ranks.size for rank in range(ranks.size + 1)]
        self._held: dict[Path, NDArray[Any]] = {}
        self.own = range(self._bounds[ranks.rank], self._bounds[ranks.rank + 1])

    def array(self, path: Path, dtype: DTypeLike) -> NDArray[Any]:
        """To fill with the own rows' values. A lone process fills the file itself."""
        if self._ranks.group is None:
            return self._new.array(path, dtype, len(self.own))
        self._held[path] = np.empty(len(self.own), dtype)
        return self._held[path]

    def collect(self) -> None:
        """Call it inside the ranks' `failing_together`."""
        ranks = self._ranks
        for path, values in self._held.items():
            if not ranks.leads:
                with ranks.collective():
                    for message in _messages(values):
                        dist.send(message, 0, ranks.group)
                continue
            whole = self._new.array(path, values.dtype, self._bounds[-1])
            whole[: len(values)] = values
            with ranks.collective():
                for rank, (start, stop) in enumerate(itertools.pairwise(self._bounds[1:]), 1):
                    for message in _messages(whole[start:stop]):
                        dist.recv(message, rank, ranks.group)


def _messages(values: NDArray[Any]) -> Iterator[torch.Tensor]:
    for start in range(0, len(values), _VALUES_PER_MESSAGE):
        yield torch.from_numpy(values[start : start + _VALUES_PER_MESSAGE])
