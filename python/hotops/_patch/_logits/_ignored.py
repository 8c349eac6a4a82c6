"""Tokens whose target is ignored skip the head. The GPU never runs dry while they are counted."""

from typing import Any

import torch
from torch import Tensor

from hotops._patch._logits._form import Form
from hotops._patch._logits._loss import fused_loss
from hotops._patch._transfers import Array, HostCopy, may_read, rounded_count, upload


def loss_of_scored(
    form: Form,
    target: Tensor,
    options: dict[str, Any],
    on_host: Array | None,
    labels: HostCopy | None,
) -> Tensor:
    """`on_host` has the target's values, if they are known. `labels` are those of the model's call.

    Some ignored tokens round up the count, so the head always has a few.
    """
    if target.device != form.device or not may_read(target):
        return fused_loss(form, target, options)
    known = labels.read() if on_host is None and labels is not None else on_host
    if known is None:
        return fused_loss(form, target, options)
    ignored = -100 if options.get("ignore_index") is None else options["ignore_index"]
    is_ignored = known.ravel() == ignored
    count = rounded_count(is_ignored.size - int(is_ignored.sum()))
    if count >= target.numel():
        return fused_loss(form, target, options)
    if on_host is not None:
        rows = upload(is_ignored.argsort(kind="stable")[:count], target.device)
        return fused_loss(form, target, options, rows)

    # The target is probably the labels, shifted. Queue the head first, and make sure while it runs.
    is_scored = target.flatten() != ignored
    actual = HostCopy(is_scored.sum())
    rows = is_scored.to(torch.uint8).argsort(descending=True, stable=True)[:count]
    loss = fused_loss(form, target, options, rows)
    if actual.read() <= count:
        return loss
    del loss  # It holds a gradient of the head's weight.
    return fused_loss(form, target, options)
