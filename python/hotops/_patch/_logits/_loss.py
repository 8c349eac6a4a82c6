"""Cross-entropy of logits that are still in their normal form."""

from typing import Any

import torch
from torch import Tensor

from hotops._patch._logits._form import Form, without_autocast
from hotops.nn import functional
from hotops.nn._fast_path import autocast_dtype, is_ordinary


def can_fuse(form: Form, target: object, options: dict[str, Any]) -> bool:
    """Whether `fused_loss` covers this call of torch's `cross_entropy`."""
    sizes = list(form.shape)
    if form.class_dim + len(sizes) != min(1, len(sizes) - 1):
        return False
    del sizes[form.class_dim]
    weight = options.get("weight")
    return (
        isinstance(target, Tensor)
        and is_ordinary(target)
        and target.dtype == torch.int64
        and list(target.shape) == sizes
        and (weight is None or is_ordinary(weight))
        and options.get("size_average") is None
        and options.get("reduce") is None
    )


def fused_loss(
    form: Form, target: Tensor, options: dict[str, Any], rows: Tensor | None = None
) -> Tensor:
    """`rows` are the only tokens to run the head on, and include all that the target scores."""
    hidden, weight = form.operands()
    shape = target.shape
    if rows is not None:
        hidden = hidden.flatten(0, -2).index_select(0, rows)
        target = target.flatten().index_select(0, rows)
    bias, scale, softcap = form.bias, form.scale, None
    if form.cap is not None:  # cap * tanh(x) is the op's soft cap of cap * x, for either sign.
        scale, softcap = scale * form.cap, abs(form.cap)
    if abs(scale - 1) > 1e-12:  # Dividing by the cap and multiplying by it need not give exactly 1.
        hidden, bias = hidden * scale, None if bias is None else bias * scale
    dtype = form.dtype
    if autocast_dtype(hidden) is not None:
        dtype = torch.float32
    with without_autocast(hidden):
        loss = functional.linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=bias,
            weight=options.get("weight"),
            reduction=options.get("reduction", "mean"),
            ignore_index=options.get("ignore_index"),
            label_smoothing=options.get("label_smoothing", 0.0),
            softcap=softcap,
            out_dtype=dtype,
        )
    if rows is None or loss.dim() == 0:
        return loss
    return loss.new_zeros(shape.numel()).index_copy(0, rows, loss).view(shape)
