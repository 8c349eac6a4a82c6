"""Drop-in replacements for functions of torch.nn.functional, with torch's arguments first."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from hotops._native import _C
from hotops._private_api import implicit_softmax_dim, legacy_reduction
from hotops.nn._distributed import _sharded_ops, any_dtensor
from hotops.nn._fast_path import is_tracing
from hotops.nn._moe import moe
from hotops.nn._post_training import linear_kl_div, linear_log_probs, stable_head

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "apply_rotary",
    "cross_entropy",
    "dropout",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_probs",
    "moe",
    "rms_norm",
    "softmax",
    "swiglu",
]

_ops = torch.ops.hotops

# The dropout kernel rounds p to a multiple of 2^-16. Closer than this to 0 or 1, that would change
# the share of dropped or of kept elements by more than 0.8%.
_EXTREME_DROPOUT = 2.0**-10


def _constant(shape: Sequence[int]) -> Sequence[int]:
    """Under `torch.jit.trace` a shape's sizes are tensors, which a custom op can't take."""
    return [int(size) for size in shape] if is_tracing() else shape


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Layer norm. `out_dtype` is the result's dtype, converted in the same kernel."""
    if any_dtensor(input, weight, bias):
        return _sharded_ops.norm(
            _ops.layer_norm.default, input, normalized_shape, [weight, bias], eps, out_dtype
        )
    if not (is_compiling() or is_tracing() or has_torch_function_variadic(input, weight, bias)):
        try:
            return _C.layer_norm(input, normalized_shape, weight, bias, eps, out_dtype)
        except TypeError:
            pass  # Call the op below instead, whose error names the bad argument.
    output: Tensor = _ops.layer_norm.default(
        input, _constant(normalized_shape), weight, bias, eps, out_dtype
    )
    return output


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMS norm with a gain of `weight + weight_offset`, or of 1 without a weight."""
    if any_dtensor(input, weight):
        return _sharded_ops.norm(
            _ops.rms_norm.default, input, normalized_shape, [weight], eps, weight_offset, out_dtype
        )
    output: Tensor = _ops.rms_norm.default(
        input, _constant(normalized_shape), weight, eps, weight_offset, out_dtype
    )
    return output


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The layer norm of `x + residual`, and that sum, from one kernel."""
    if any_dtensor(x, residual, weight, bias):
        return _sharded_ops.add_norm(
            _ops.add_layer_norm.default,
            x,
            residual,
            normalized_shape,
            [weight, bias],
            eps,
            out_dtype,
        )
    normed, total = _ops.add_layer_norm.default(
        x, residual, _constant(normalized_shape), weight, bias, eps, out_dtype
    )
    return normed, total


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum, from one kernel."""
    if any_dtensor(x, residual, weight):
        options = eps, weight_offset, out_dtype
        return _sharded_ops.add_norm(
            _ops.add_rms_norm.default, x, residual, normalized_shape, [weight], *options
        )
    normed, total = _ops.add_rms_norm.default(
        x, residual, _constant(normalized_shape), weight, eps, weight_offset, out_dtype
    )
    return normed, total


def apply_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotary embedding (RoPE) of `q` and `k`, each [batch, heads, seq, dim].

    `cos` and `sin` are [seq, width] or [batch, seq, width]. Only the first `width` columns are
    rotated. Column i is paired with column i + width / 2 or, with `interleaved`, its neighbour.
    """
    if any_dtensor(q, k, cos, sin):
        return _sharded_ops.apply_rotary(q, k, cos, sin, interleaved)
    q, k = _ops.apply_rotary.default(q, k, cos, sin, interleaved)
    return q, k


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    is_causal: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Softmax of `scale * input`.

    With `is_causal` the input is [..., queries, keys]. The last query sees every key, and each
    query before it one key fewer.
    """
    if dim is None and is_causal:
        dim = -1
    elif dim is None and is_compiling():  # The compiler cannot trace torch's warning.
        dim = 0 if input.dim() in (0, 1, 3) else 1
    elif dim is None:
        dim = implicit_softmax_dim("softmax", input.dim(), _stacklevel)
    if any_dtensor(input):
        return _sharded_ops.softmax(input, dim, dtype, is_causal, scale)
    output: Tensor = _ops.softmax.default(input, dim, dtype, is_causal, scale)
    return output


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: int | Tensor | None = None,
) -> Tensor:
    """Dropout that stores no mask, unless `p` is within 2^-10 of 0 or 1.

    The mask depends on `seed` and each element's row-major index alone, on any device. Without a
    seed, one is drawn from torch's generator.
    """
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout: expected p between 0 and 1, but got {p}")
    if not training or p == 0.0:
        return input
    seed_tensor = None if seed is None else _seed_tensor(seed, input.device)
    op = _sharded_ops.dropout if any_dtensor(input) else _ops.dropout.default
    is_extreme = p < _EXTREME_DROPOUT or 1 - _EXTREME_DROPOUT < p < 1
    output = (
        _extreme_dropout(op, input, p, seed_tensor) if is_extreme else op(input, p, seed_tensor)
    )
    return input.copy_(output) if inplace else output


def _extreme_dropout(
    op: Callable[..., Tensor], input: Tensor, p: float, seed: Tensor | None
) -> Tensor:
    """Makes the rare outcome a coincidence of several draws, each of probability 2^-8 or more."""
    rare = min(p, 1 - p)
    draws = min(math.ceil(-math.log2(rare) / 8), 8)  # Below 2^-64 it never happens anyway.
    ones = torch.stack([torch.ones_like(input)] * draws, -1)
    happens = op(ones, rare ** (1 / draws), seed).amax(-1) == 0
    return input.contiguous() * (~happens if p < 0.5 else happens) * (1 / (1 - p))


def _seed_tensor(seed: int | Tensor, device: torch.device) -> Tensor:
    if is_compiling() and isinstance(seed, np.ndarray):  # The compiler makes NumPy scalars arrays.
        seed = torch.as_tensor(seed)
    if isinstance(seed, Tensor):
        return seed if seed.is_floating_point() else seed.long()
    if isinstance(seed, np.integer):
        seed = int(seed)
    if not isinstance(seed, (int, torch.SymInt)):
        raise TypeError(f"dropout: expected seed to be an integer or a tensor, but got {seed!r}")
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"dropout: expected seed to be an integer of 64 bits, but got {seed}")
    return torch.full(
        (1,), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device
    )


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """GELU, exact or with `approximate="tanh"`."""
    if any_dtensor(input):
        return _sharded_ops.gelu(input, approximate)
    output: Tensor = _ops.gelu.default(input, approximate)
    return output


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, they are the two halves of `gate`'s last dim."""
    if any_dtensor(gate, up):
        return _sharded_ops.gated(_ops.swiglu.default, gate, up)
    output: Tensor = _ops.swiglu.default(gate, up)
    return output


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`. Without `up`, they are the two halves of `gate`'s last dim."""
    if any_dtensor(gate, up):
        return _sharded_ops.gated(_ops.geglu.default, gate, up, approximate)
    output: Tensor = _ops.geglu.default(gate, up, approximate)
    return output


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    if not is_compiling():
        return legacy_reduction(size_average, reduce)
    if reduce is None or reduce:
        return "mean" if size_average is None or size_average else "sum"
    return "none"


def cross_entropy(
    input: Tensor,
    target: Tensor,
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
) -> Tensor:
    """Cross-entropy, accumulated in float32.

    `softcap` first replaces the logits by `softcap * tanh(input / softcap)`. `z_loss` adds that
    multiple of each token's squared log-sum-exp, weighted like its loss. `overwrite_logits` stores
    the gradient in `input`, whose values are then undefined; without a gradient it does nothing.
    """
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    if any_dtensor(input, target, weight):
        from hotops.nn._distributed import _sharded_loss

        options = _sharded_loss.Options(reduction, ignore_index, label_smoothing, z_loss, softcap)
        return _sharded_loss.cross_entropy(input, target, weight, options)
    overwrites = overwrite_logits and torch.is_grad_enabled() and input.requires_grad
    op = _ops.cross_entropy_overwrite.default if overwrites else _ops.cross_entropy.default
    loss: Tensor = op(
        input, target, weight, reduction, ignore_index, label_smoothing, z_loss, softcap
    )
    return loss


def _grid_logits(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    """Logits of shape [tokens, classes, *out_features], at least as precise as `out_dtype`."""
    grid, features = linear_weight.shape[:-1], linear_weight.shape[-1]
    expected = "linear_cross_entropy: expected"
    if input.dim() != 2 or input.shape[1] != features:
        raise ValueError(
            f"{expected} an input of shape [tokens, {features}] for a linear_weight of shape "
            f"{list(linear_weight.shape)}, but got {list(input.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != grid:
        raise ValueError(
            f"{expected} a linear_bias of shape {list(grid)}, but got {list(linear_bias.shape)}"
        )
    if out_dtype is not None and not out_dtype.is_floating_point:
        raise ValueError(f"{expected} a floating-point out_dtype, but got {out_dtype}")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
    wide = torch.promote_types(logits.dtype, out_dtype or logits.dtype)
    return logits.view(input.shape[0], *grid).to(wide)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, a chunk of tokens at a time.

    `input` is [..., features] and `target` is [...]. An `ignore_index` of None means -100.
    `out_dtype` is the dtype of the loss, which is accumulated in float32. `options` tunes torch's
    own chunks, and has no effect here.
    """
    if ignore_index is None:
        ignore_index = -100
    if any_dtensor(input, linear_weight, target, linear_bias, weight):
        from hotops.nn._distributed import _sharded_loss

        settings = _sharded_loss.Options(reduction, ignore_index, label_smoothing, z_loss, softcap)
        return _sharded_loss.linear_cross_entropy(
            input, linear_weight, target, linear_bias, weight, settings, out_dtype
        )
    if linear_weight.dim() > 2:  # There is no fused op for several targets per token.
        logits = _grid_logits(input, linear_weight, linear_bias, out_dtype)
        if weight is not None:
            weight = weight.to(torch.promote_types(weight.dtype, logits.dtype))
        unfused = cross_entropy(
            logits,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            softcap=softcap,
        )
        return unfused.to(out_dtype or unfused.dtype)
    linear_weight, linear_bias = stable_head(linear_weight, linear_bias)
    loss: Tensor = _ops.linear_cross_entropy.default(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        z_loss,
        softcap,
        out_dtype,
    )
    return loss
