"""The trained steps as torch modules, over their ATen ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotops.pq import _fake  # noqa: F401  (registers the fake kernels)
from hotops.pq._io.source import row_dtype


class _CodewordModule(torch.nn.Module):
    """Its codewords stay float32 when a model is cast, as rounding them would change codes."""

    codewords: Tensor

    def __init__(self, codewords: Tensor) -> None:
        super().__init__()
        self.register_buffer("codewords", codewords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> torch.nn.Module:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        return self


class EncoderModule(_CodewordModule):
    def forward(self, rows: Tensor) -> Tensor:
        """The uint8 codes [n, m] of rows [n, width]."""
        codes: Tensor = torch.ops.hotops.pq_encode(rows.to(row_dtype(rows.dtype)), self.codewords)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 rows [n, width] that uint8 codes [n, m] stand for."""
        rows: Tensor = torch.ops.hotops.pq_decode(codes, self.codewords)
        return rows


class KMeansModule(_CodewordModule):
    centers: Tensor

    def __init__(self, codewords: Tensor, centers: Tensor) -> None:
        super().__init__(codewords)
        self.register_buffer("centers", centers)

    def forward(self, codes: Tensor) -> Tensor:
        """The int32 labels [n] of uint8 codes [n, m]."""
        labels: Tensor = torch.ops.hotops.pq_assign(codes, self.codewords, self.centers)[0]
        return labels
