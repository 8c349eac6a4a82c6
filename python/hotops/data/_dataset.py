"""Folders of token shards as a dataset of fixed-length runs."""

import copy
import hashlib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hotops._arguments import checked_int, checked_share
from hotops._native import _C
from hotops.data._shard_folder import ShardFolder
from hotops.tokenizer import Tokenizer

_Path: TypeAlias = str | os.PathLike[str]

# In the order in which RunReader writes them.
KEYS = ("input_ids", "position_ids", "labels")

_MAX_RUNS = 2**62
_FINGERPRINT_RUNS = 16


class TokenDataset(Dataset[dict[str, Tensor]]):
    """The shards that `python -m hotops tokenize` wrote, cut into runs of `sequence_length` tokens.

    Item i has the int64 `input_ids`, `position_ids` and `labels` of the i-th run. Positions restart
    at each document and at the start of the run, and the label there is -100. Labels are not
    shifted, as transformers expects.

    `folder` may also be a list of folders, or a dict from each folder to its weight. Their runs are
    interleaved.
    """

    def __init__(
        self, folder: _Path | Sequence[_Path] | Mapping[Any, float], sequence_length: int
    ) -> None:
        self.sequence_length = checked_int("sequence_length", sequence_length, 1)
        weights = _checked_weights(folder) if isinstance(folder, Mapping) else None
        paths = [folder] if isinstance(folder, str | os.PathLike) else weights or folder
        # A set is refused because its order, and so that of the runs, differs between processes.
        if not isinstance(paths, Sequence | Mapping) or not all(map(_is_path, paths)):
            raise TypeError(
                "expected folder to be a path, a list of them or a dict from each to its weight, "
                f"but got {folder!r:.80}"
            )
        self._folders = [ShardFolder(path) for path in paths]
        if not self._folders:
            raise ValueError("expected at least one folder, but got none")
        for each in self._folders:
            self._folders[0].check_same_ids(each)
            if each.tokens < self.sequence_length:
                raise ValueError(
                    f"{each.path}: the shards hold {each.tokens:,} tokens, too few for one "
                    f"sequence of {self.sequence_length:,}"
                )
        self.vocab_size = max(each.vocab_size for each in self._folders)
        self._weights = list(weights.values()) if weights else None
        self._select([range(each.tokens // self.sequence_length) for each in self._folders])

    def split(self, share: float) -> tuple["TokenDataset", "TokenDataset"]:
        """A dataset to train on, and one of the last `share` of each folder's runs to hold out."""
        if not 0 < checked_share("share", share) < 1:
            raise ValueError(f"expected share to be above 0 and below 1, but got {share}")
        counts = [max(1, round(share * len(runs))) for runs in self._runs]
        for folder, runs, count in zip(self._folders, self._runs, counts, strict=True):
            if count == len(runs):
                raise ValueError(
                    f"{folder.path}: holding out {share} of its {len(runs):,} runs leaves nothing "
                    "to train on. Use more text or a smaller share"
                )
        training, held_out = copy.copy(self), copy.copy(self)
        training._select([runs[:-count] for runs, count in zip(self._runs, counts, strict=True)])
        held_out._select([runs[-count:] for runs, count in zip(self._runs, counts, strict=True)])
        return training, held_out

    def tokenizer(self) -> Tokenizer:
        """Loads the tokenizer that made the shards."""
        return self._folders[0].tokenizer()

    def __len__(self) -> int:
        return sum(self._runs_an_epoch)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Tensor]:
        size = len(self)
        place = checked_int("the index", index, -_MAX_RUNS, _MAX_RUNS)
        if not -size <= place < size:
            raise IndexError(f"index {place} is out of range for a dataset of {size:,} runs")
        row = np.empty((len(KEYS), self.sequence_length), np.int64)
        self._reader.read([(place % size, 1)], None, 0, row)
        return dict(zip(KEYS, map(torch.from_numpy, row), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the memory maps. A worker process makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reader = self._new_reader()

    def _select(self, runs: list[range]) -> None:
        """Sets which runs of each folder the dataset has."""
        self._runs, counts = runs, list(map(len, runs))
        self._runs_an_epoch = _weighted_runs(counts, self._weights) if self._weights else counts
        self._reader = self._new_reader()

    def _new_reader(self) -> _C.RunReader:
        streams = [
            (folder.shards, folder.token_bytes, folder.vocab_size, runs.start, len(runs), count)
            for folder, runs, count in zip(
                self._folders, self._runs, self._runs_an_epoch, strict=True
            )
        ]
        return _C.RunReader(streams, self.sequence_length)

    def _identity(self) -> dict[str, Any]:
        """What a loader's order depends on. Moving or resharding a folder doesn't change it."""
        places = [(i * len(self) // _FINGERPRINT_RUNS, 1) for i in range(_FINGERPRINT_RUNS)]
        sample = np.empty((len(KEYS), len(places), self.sequence_length), np.int64)
        self._reader.read(places, None, 0, sample)
        return {
            "sequence_length": self.sequence_length,
            "tokens": str([folder.tokens for folder in self._folders]),
            "runs_an_epoch": str(self._runs_an_epoch),
            "fingerprint": hashlib.sha256(sample.data).hexdigest()[:16],
        }


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _checked_weights(weights: Mapping[Any, Any]) -> dict[_Path, Fraction]:
    """Leaves out the folders of weight 0."""
    for path, weight in weights.items():
        if not isinstance(weight, numbers.Real):
            raise TypeError(f"expected the weight of {path} to be a number, but got {weight!r}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"expected the weight of {path} to be finite and at least 0, but got {weight}"
            )
    if not any(weights.values()):
        raise ValueError(f"expected a folder with a weight above 0, but got {weights}")
    return {path: Fraction(float(weight)) for path, weight in weights.items() if weight}


def _weighted_runs(runs: Sequence[int], weights: Sequence[Fraction]) -> list[int]:
    """Each folder's runs in the shortest epoch that has these proportions and holds every run."""
    scale = max(count / weight for count, weight in zip(runs, weights, strict=True))
    counts = [round(scale * weight) for weight in weights]
    if sum(counts) > _MAX_RUNS:
        raise ValueError("the weights are too far apart: an epoch would have over 2**62 runs")
    return counts
