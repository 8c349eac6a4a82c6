"""Subclasses of torch's modules: the same arguments, parameters and state dicts."""

from torch import Tensor, nn

from hotops.nn import functional


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on hotops's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` of `scale * input`. `is_causal` hides later keys, along the last dim."""

    def __init__(
        self, dim: int | None = None, *, is_causal: bool = False, scale: float = 1.0
    ) -> None:
        super().__init__(dim)
        self.is_causal = is_causal
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(
            input, self.dim, _stacklevel=5, is_causal=self.is_causal, scale=self.scale
        )

    def extra_repr(self) -> str:
        return f"dim={self.dim}, is_causal={self.is_causal}, scale={self.scale}"


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` that stores no mask. A `seed` in the call fixes the mask."""

    def forward(self, input: Tensor, *, seed: int | Tensor | None = None) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace, seed=seed)


class GELU(nn.GELU):
    """`torch.nn.GELU` on hotops's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, self.approximate)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, with the extra options of `functional.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        z_loss: float = 0.0,
        softcap: float | None = None,
        overwrite_logits: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.z_loss = z_loss
        self.softcap = softcap
        self.overwrite_logits = overwrite_logits

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            overwrite_logits=self.overwrite_logits,
        )
