"""Cross-entropy of logits that are still in their normal form."""

from typing import Any

import torch
from torch import Tensor

from hotops._patch._logits._form import Form, without_autocast
from hotops._patch._transfers import Array, rounded_count, upload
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
    form: Form, target: Tensor, options: dict[str, Any], on_host: Array | None = None
) -> Tensor:
    """If `on_host` has the target's values, tokens whose target is ignored skip the head."""
    hidden, weight = form.operands()
    shape, rows = target.shape, None
    if on_host is not None and target.device == hidden.device:
        rows = _scored_rows(on_host, options.get("ignore_index"), hidden.device)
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


def _scored_rows(target: Array, ignore_index: int | None, device: torch.device) -> Tensor | None:
    """None for all rows. Some ignored ones round up the count, so there are always a few."""
    is_ignored = target.ravel() == (-100 if ignore_index is None else ignore_index)
    count = rounded_count(is_ignored.size - int(is_ignored.sum()))
    if count >= is_ignored.size:
        return None
    return upload(is_ignored.argsort(kind="stable")[:count], device)
