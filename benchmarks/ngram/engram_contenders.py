"""The Engram layer and its table's optimizer: ours, and the same in plain torch."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from common.records import OURS
from hotops.ngram import Engram, SparseRowAdam
from ngram.hash_peers import hash_in_torch

CONV_EPS = 1e-5
GATE_FLOOR = 1e-6

Forward = Callable[[Engram, Tensor, Tensor], Tensor]


def rms_norm(x: Tensor, gain: Tensor, eps: float = torch.finfo(torch.float32).eps) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps) * gain


def table_rows(layer: Engram, ids: Tensor) -> Tensor:
    return hash_in_torch(layer.embedding.hasher, ids)[:, :, 0]


def key_and_value(layer: Engram, ids: Tensor) -> tuple[Tensor, Tensor]:
    rows = F.embedding(table_rows(layer, ids), layer.embedding.weight).flatten(2)
    key = layer.key_proj(rows).unflatten(2, (layer.branches, -1))
    return rms_norm(key, layer.key_norm), layer.value_proj(rows)


def conv1d(x: Tensor, taps: Tensor, dilation: int) -> Tensor:
    channels, weight = x.flatten(2).mT, taps.flatten(0, 1)[:, None]
    padding = (taps.shape[2] - 1) * dilation
    output = F.conv1d(channels, weight, padding=padding, dilation=dilation, groups=len(weight))
    return output[:, :, : x.shape[1]].mT.unflatten(2, x.shape[2:])


def sum_of_shifts(x: Tensor, taps: Tensor, dilation: int) -> Tensor:
    padded = F.pad(x, (0, 0, 0, 0, (taps.shape[2] - 1) * dilation, 0))
    first, *others = (
        padded.narrow(1, index * dilation, x.shape[1]) * tap
        for index, tap in enumerate(taps.unbind(2))
    )
    return sum(others, first)


def engram_in_torch(
    layer: Engram,
    hidden: Tensor,
    ids: Tensor,
    convolve: Callable[[Tensor, Tensor, int], Tensor] = conv1d,
) -> Tensor:
    key, value = key_and_value(layer, ids)
    score = (rms_norm(hidden, layer.query_norm) * key).sum(3) / math.sqrt(layer.hidden_size)
    gate = (score.sign() * score.abs().clamp_min(GATE_FLOOR).sqrt()).sigmoid()
    gated = gate[..., None] * value[:, :, None]
    conv_input = rms_norm(gated, layer.conv_norm, CONV_EPS)
    return gated + F.silu(convolve(conv_input, layer.conv_weight, layer.dilation))


@dataclasses.dataclass(frozen=True)
class Contender:
    forward: Forward
    sparse: bool = False
    rowwise: bool = False
    compiled: bool = False

    def optimizer(self, tables: Iterable[Tensor]) -> torch.optim.Optimizer:
        if self.sparse:
            return SparseRowAdam(tables, rowwise=self.rowwise)
        return torch.optim.Adam(tables, fused=True)


CONTENDERS = {
    OURS: Contender(Engram.__call__, sparse=True),
    f"{OURS}-rowwise": Contender(Engram.__call__, sparse=True, rowwise=True),
    f"{OURS}-dense": Contender(Engram.__call__),
    "eager": Contender(engram_in_torch),
    "compile": Contender(engram_in_torch, compiled=True),
    "compile-shifts": Contender(
        functools.partial(engram_in_torch, convolve=sum_of_shifts), compiled=True
    ),
}


class Trial:
    """One contender's own copy of a layer, and the three parts of a step on one batch."""

    def __init__(
        self, contender: Contender, layer: Engram, hidden: Tensor, ids: Tensor, upstream: Tensor
    ) -> None:
        self.layer = copy.deepcopy(layer).to(hidden.dtype)
        self.layer.embedding.sparse = contender.sparse
        self.table = self.layer.embedding.weight
        self.optimizer = contender.optimizer([self.table])
        self.hidden = hidden.detach().requires_grad_()
        self.ids, self._upstream = ids, upstream
        self._forward = contender.forward
        if contender.compiled:
            self._forward = torch.compile(contender.forward, fullgraph=True, dynamic=False)

    def forward(self) -> None:
        self.output = self.hidden.grad = None
        self.layer.zero_grad()
        self.output = self._forward(self.layer, self.hidden, self.ids)

    def backward(self) -> None:
        self.output.backward(self._upstream)

    def update(self) -> None:
        self.optimizer.step()

    def step(self) -> None:
        self.forward()
        self.backward()
        self.update()
