"""What the PQ ops return, for the compiler and the meta device."""

import torch
from torch import Tensor

from hotops._fake import register_fake


@register_fake("hotops::pq_encode")
def _pq_encode(rows: Tensor, codewords: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[0], codewords.shape[0]), dtype=torch.uint8)


@register_fake("hotops::pq_decode")
def _pq_decode(codes: Tensor, codewords: Tensor) -> Tensor:
    m, _, piece_width = codewords.shape
    return codes.new_empty((codes.shape[0], m * piece_width), dtype=torch.float32)


@register_fake("hotops::pq_assign")
def _pq_assign(codes: Tensor, codewords: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    count = codes.shape[0]
    return codes.new_empty(count, dtype=torch.int32), codes.new_empty(count, dtype=torch.float32)
