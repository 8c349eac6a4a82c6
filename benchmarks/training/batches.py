"""Turns rows of token ids into a model's arguments, as transformers' collators do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

IGNORED = -100

Batch = dict[str, Tensor]
# Takes the rows, and how many tokens of each row are real.
Collate = Callable[[Tensor, Sequence[int]], Batch]


def full(ids: Tensor, _lengths: Sequence[int] = ()) -> Batch:
    return {"input_ids": ids, "labels": ids}


def completions(ids: Tensor, _lengths: Sequence[int]) -> Batch:
    """The first three quarters of each row are a prompt, which has no labels."""
    labels = ids.clone()
    labels[:, : ids.shape[1] * 3 // 4] = IGNORED
    return {"input_ids": ids, "labels": labels}


def padded(ids: Tensor, lengths: Sequence[int]) -> Batch:
    real = _positions(ids) < torch.tensor(lengths)[:, None]
    return {
        "input_ids": ids.where(real, 0),
        "attention_mask": real.long(),
        "labels": ids.where(real, IGNORED),
    }


def packed(ids: Tensor, lengths: Sequence[int]) -> Batch:
    """One row, in which only `position_ids` shows where a document starts."""
    real = _positions(ids) < torch.tensor(lengths)[:, None]
    row, positions = ids[real][None], _positions(ids)[real][None]
    labels = row.where(positions > 0, IGNORED)
    return {"input_ids": row, "position_ids": positions, "labels": labels}


def to_device(batch: Batch, device: str) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def _positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1]).expand_as(ids)
