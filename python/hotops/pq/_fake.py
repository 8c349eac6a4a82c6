"""What the PQ ops return, for the compiler and the meta device."""

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)


def _pq_encode(rows: Tensor, codewords: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[0], codewords.shape[0]), dtype=torch.uint8)


def _pq_decode(codes: Tensor, codewords: Tensor) -> Tensor:
    m, _, piece_width = codewords.shape
    return codes.new_empty((codes.shape[0], m * piece_width), dtype=torch.float32)


def _pq_assign(codes: Tensor, codewords: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    count = codes.shape[0]
    return codes.new_empty(count, dtype=torch.int32), codes.new_empty(count, dtype=torch.float32)


torch.library.register_fake("hotops::pq_encode", _pq_encode)
torch.library.register_fake("hotops::pq_decode", _pq_decode)
torch.library.register_fake("hotops::pq_assign", _pq_assign)
