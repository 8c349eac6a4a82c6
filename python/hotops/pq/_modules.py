"""The trained steps as torch modules, over their ATen ops."""

import torch
from torch import Tensor

from hotops.pq import _fake  # noqa: F401  (registers the fake kernels)


class EncoderModule(torch.nn.Module):
    codewords: Tensor

    def __init__(self, codewords: Tensor) -> None:
        super().__init__()
        self.register_buffer("codewords", codewords)

    def forward(self, rows: Tensor) -> Tensor:
        """The uint8 codes [n, m] of rows [n, width]."""
        codes: Tensor = torch.ops.hotops.pq_encode(rows, self.codewords)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 rows [n, width] that uint8 codes [n, m] stand for."""
        rows: Tensor = torch.ops.hotops.pq_decode(codes, self.codewords)
        return rows


class KMeansModule(torch.nn.Module):
    codewords: Tensor
    centers: Tensor

    def __init__(self, codewords: Tensor, centers: Tensor) -> None:
        super().__init__()
        self.register_buffer("codewords", codewords)
        self.register_buffer("centers", centers)

    def forward(self, codes: Tensor) -> Tensor:
        """The int32 labels [n] of uint8 codes [n, m]."""
        labels: Tensor = torch.ops.hotops.pq_assign(codes, self.codewords, self.centers)[0]
        return labels
