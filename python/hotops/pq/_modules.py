"""The trained steps as torch modules, over their ATen ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotops.pq import _fake  # noqa: F401  (registers the fake kernels)
from hotops.pq._codebook import for_encoding
from hotops.pq._io.source import row_dtype
from hotops.pq._padding import Padding
from hotops.pq._passes import look_up
from hotops.pq._rescaling import Rescaling


class _CodewordModule(torch.nn.Module):
    """Its buffers keep their dtype when a model is cast, as rounding them would change codes."""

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


class RescalingEncoderModule(_CodewordModule):
    """The module of an encoder with float64 codewords."""

    rescaled_codewords: Tensor
    offsets: Tensor
    scales: Tensor

    def __init__(self, codewords: Tensor) -> None:
        super().__init__(codewords)
        rescaled, rescaling = for_encoding(codewords, codewords.device)
        assert rescaling is not None
        self.register_buffer("rescaled_codewords", rescaled)
        self.register_buffer("offsets", rescaling.offsets)
        self.register_buffer("scales", rescaling.scales)

    def forward(self, rows: Tensor) -> Tensor:
        """The uint8 codes [n, m] of rows [n, width]."""
        rescaled = Rescaling(self.offsets, self.scales).apply(rows)
        codes: Tensor = torch.ops.hotops.pq_encode(rescaled, self.rescaled_codewords)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """The float64 rows [n, width] that uint8 codes [n, m] stand for."""
        return look_up(codes, self.codewords)


class PaddingEncoderModule(torch.nn.Module):
    """The module of an encoder whose pieces differ in width."""

    # Where the given columns lie in a padded row. It also keeps another width's state from loading.
    columns: Tensor

    def __init__(self, encoder: EncoderModule | RescalingEncoderModule, padding: Padding) -> None:
        super().__init__()
        self.encoder = encoder
        self._width, self._m = padding.width, padding.m
        every_column = torch.arange(padding.padded_width, device=encoder.codewords.device)
        self.register_buffer("columns", padding.remove(every_column[None])[0])

    def forward(self, rows: Tensor) -> Tensor:
        """The uint8 codes [n, m] of rows [n, width]."""
        codes: Tensor = self.encoder(Padding(self._width, self._m).add(rows))
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """The rows [n, width] that uint8 codes [n, m] stand for."""
        return self.encoder.decode(codes).index_select(1, self.columns)


class KMeansModule(_CodewordModule):
    centers: Tensor

    def __init__(self, codewords: Tensor, centers: Tensor) -> None:
        super().__init__(codewords)
        self.register_buffer("centers", centers)

    def forward(self, codes: Tensor) -> Tensor:
        """The int32 labels [n] of uint8 codes [n, m]."""
        labels: Tensor = torch.ops.hotops.pq_assign(codes, self.codewords, self.centers)[0]
        return labels
