"""hotops's extensions to torch's ops, written with torch's ops."""

import torch
import torch.nn.functional as F


def _accumulation_dtype(x):
    return torch.promote_types(x.dtype, torch.float32)


def upcast_layer_norm(x, weight, bias, out_dtype=None):
    """For the mixes of dtypes that torch refuses."""
    wide = _accumulation_dtype(x)
    output = F.layer_norm(x.to(wide), weight.shape, weight.to(wide), bias.to(wide))
    return output if wide == torch.float64 else output.to(out_dtype or x.dtype)


def causal_softmax(scores, scale=1.0):
    queries, keys = scores.shape[-2:]
    future = scores.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    return (scores * scale).masked_fill(future, -torch.inf).softmax(-1)


def cross_entropy(
    logits,
    target,
    weight=None,
    *,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    """Upcasts the logits, as training scripts do, and rounds the loss once."""
    x = logits.to(_accumulation_dtype(logits))
    if softcap is not None:
        x = softcap * torch.tanh(x / softcap)
    weight = x.new_ones(x.shape[1]) if weight is None else weight.to(x.dtype)
    counted = target != ignore_index
    token_weights = weight[target * counted] * counted
    losses = F.cross_entropy(
        x,
        target,
        weight,
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    if z_loss:
        losses = losses + z_loss * token_weights * x.logsumexp(1) ** 2
    if reduction != "none":
        losses = losses.sum() / (token_weights.sum() if reduction == "mean" else 1)
    return losses.to(logits.dtype)
