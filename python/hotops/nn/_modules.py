"""The ops as modules. Where torch has one, ours has its arguments, parameters and state dict.

`hotops.patch` assigns these classes to existing torch modules without running `__init__`, so each
added option also has a class attribute as its default.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer
from torch.types import Device

from hotops.nn import functional
from hotops.nn._fast_path import are_trained, can_bypass_linear, is_eager_training
from hotops.nn._fp8 import check_fp8_devices, fp8_linear
from hotops.nn._sublayer import sublayer


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on hotops's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` with a gain of `weight + weight_offset`, which starts at 1."""

    weight_offset = 0.0

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.weight_offset = weight_offset
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1.0 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(
            x, self.normalized_shape, self.weight, self.eps, weight_offset=self.weight_offset
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight_offset={self.weight_offset}"


class Linear(nn.Linear):
    """`torch.nn.Linear`, with fewer kernels around the matmuls of its backward pass.

    With `fp8`, all three matmuls run in FP8. A GPU then needs compute capability 8.9.
    """

    fp8 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8 = fp8
        if fp8:
            check_fp8_devices([self.weight])

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if self.fp8:
            return fp8_linear(input, weight, bias)
        biases = [] if bias is None else [bias]
        is_ours = is_eager_training(input) and are_trained([weight, *biases])
        results = sublayer(input, [(weight, bias, None, False)]) if is_ours else []
        return results[0] if results else nn.functional.linear(input, weight, bias)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", fp8=True" if self.fp8 else "")


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` of `scale * input`. `is_causal` hides later keys, along the last dim."""

    is_causal = False
    scale = 1.0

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
        if isinstance(input, Proxy) and (path := _traced_path(self, input)):
            # Stay a module call, as torch's does, so that the traced model follows `eval()`.
            options = {} if seed is None else {"seed": seed}
            call: Tensor = input.tracer.create_proxy("call_module", path, (input,), options)
            return call
        return functional.dropout(input, self.p, self.training, self.inplace, seed=seed)


def _traced_path(module: nn.Module, proxy: Proxy) -> str:
    """The module's name in the model that torch.fx is tracing, or "" if it has none."""
    tracer = proxy.tracer
    return tracer.path_of_module(module) if isinstance(tracer, Tracer) else ""


class GELU(nn.GELU):
    """`torch.nn.GELU` on hotops's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, self.approximate)


class SwiGLU(nn.Module):
    """`silu(gate) * up`. Without `up`, they are the two halves of the last dim."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return functional.swiglu(gate, up)


class GeGLU(nn.Module):
    """`gelu(gate) * up`. Without `up`, they are the two halves of the last dim."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return functional.geglu(gate, up, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class MoE(nn.Module):
    """The experts of a mixture, without a router. The options are those of `functional.moe`."""

    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        activation: str = "silu",
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.gated = gated
        self.interleaved = interleaved
        self.limit = limit
        self.alpha = alpha
        self.up_offset = up_offset

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        width = 2 * intermediate_size if gated else intermediate_size
        self.gate_up_weight = parameter(width, hidden_size)
        self.down_weight = parameter(hidden_size, intermediate_size)
        self.register_parameter("gate_up_bias", parameter(width) if bias else None)
        self.register_parameter("down_bias", parameter(hidden_size) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each projection starts as a `torch.nn.Linear` does."""
        layers = (self.gate_up_weight, self.gate_up_bias), (self.down_weight, self.down_bias)
        for weight, bias in layers:
            bound = 1 / math.sqrt(max(weight.shape[-1], 1))
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, input: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return functional.moe(
            input,
            self.gate_up_weight,
            self.down_weight,
            expert_ids,
            expert_weights,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            gated=self.gated,
            interleaved=self.interleaved,
            limit=self.limit,
            alpha=self.alpha,
            up_offset=self.up_offset,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, "
            f"bias={self.down_bias is not None}, activation={self.activation!r}, gated={self.gated}"
        )


class RotaryEmbedding(nn.Module):
    """RoPE: rotates pair i of a head's first `dim` columns by `position * base ** (-2i / dim)`.

    The angles are computed at each call, on the input's device, so `half()` can't round them.
    """

    def __init__(self, dim: int, *, base: float = 10_000.0, interleaved: bool = False) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise ValueError(f"RotaryEmbedding: expected an even dim of 2 or more, but got {dim}")
        if not base > 0:
            raise ValueError(f"RotaryEmbedding: expected a positive base, but got {base}")
        self.dim = dim
        self.base = base
        self.interleaved = interleaved

    def forward(
        self, q: Tensor, k: Tensor, position_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`q` and `k` are [batch, heads, seq, head_dim]; `position_ids`, [seq] or [batch, seq]."""
        if q.dim() != 4 or q.shape[3] < self.dim:
            raise ValueError(
                f"RotaryEmbedding: expected q of shape [batch, heads, seq, {self.dim} or more], "
                f"but got {list(q.shape)}"
            )
        batch, _, seq, _ = q.shape
        if position_ids is None:
            position_ids = torch.arange(seq, device=q.device)
        elif position_ids.shape not in ((seq,), (1, seq), (batch, seq)):
            raise ValueError(
                f"RotaryEmbedding: expected position_ids of shape [{seq}] or [{batch}, {seq}], "
                f"but got {list(position_ids.shape)}"
            )
        pairs = self.dim // 2
        dtype = torch.promote_types(q.dtype, torch.float32)
        frequencies = torch.logspace(
            0, 1 / pairs - 1, pairs, self.base, dtype=dtype, device=q.device
        )
        # Broadcasting repeats each angle for both columns of its pair, which saves a kernel launch.
        twice = (
            frequencies[:, None].expand(-1, 2) if self.interleaved else frequencies.expand(2, -1)
        )
        angles = (position_ids[..., None, None] * twice).flatten(-2)
        return functional.apply_rotary(
            q, k, angles.cos(), angles.sin(), interleaved=self.interleaved
        )

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, with the extra options of `functional.cross_entropy`."""

    z_loss = 0.0
    softcap: float | None = None
    overwrite_logits = False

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


class LinearCrossEntropyLoss(nn.Module):
    """A linear layer, `self.linear`, and its cross-entropy, without holding all the logits.

    The arguments are those of torch 2.13's class, then `functional.cross_entropy`'s extras.
    `options` tunes torch's own chunks, and has no effect here.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.linear = nn.Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )
        self.num_classes = num_classes
        self.out_features = tuple(out_features)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.options = options
        self.z_loss = z_loss
        self.softcap = softcap

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.out_features:  # There is no fused op for several targets per token.
            if input.dim() != 2:
                raise ValueError(
                    "LinearCrossEntropyLoss: with out_features, expected input of shape "
                    f"[tokens, in_features], but got {list(input.shape)}"
                )
            logits = self.linear(input).unflatten(1, (self.num_classes, *self.out_features))
            return self._loss_of(logits, target)
        if not can_bypass_linear(self.linear):
            # An adapter or a hook acts only if the layer is called.
            classes_at = min(1, input.dim() - 1)
            if target.is_floating_point():
                target = target.movedim(-1, classes_at)
            return self._loss_of(self.linear(input).movedim(-1, classes_at), target)
        return functional.linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
        )

    def _loss_of(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits,
            target,
            self.weight,
            ignore_index=-100 if self.ignore_index is None else self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
        )
