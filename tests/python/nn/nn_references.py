"""hotops's extensions to torch's ops, written with torch's ops."""

import torch
import torch.nn.functional as F


def _accumulation_dtype(x):
    return torch.promote_types(x.dtype, torch.float32)


def _rounded(output, dtype):
    return output if output.dtype == torch.float64 else output.to(dtype)


def upcast_layer_norm(x, weight, bias, out_dtype=None):
    """For the mixes of dtypes that torch refuses."""
    wide = _accumulation_dtype(x)
    output = F.layer_norm(x.to(wide), weight.shape, weight.to(wide), bias.to(wide))
    return _rounded(output, out_dtype or x.dtype)


def rms_norm(x, weight, eps=1e-5, *, weight_offset=0.0, out_dtype=None):
    wide = x.to(_accumulation_dtype(x))
    gain = weight.to(wide.dtype) + weight_offset
    output = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
    return _rounded(output, out_dtype or x.dtype)


def add_then(norm, x, residual, *parameters, **options):
    total = x + residual
    return norm(total, *parameters, **options), total


def apply_rotary(q, k, cos, sin, *, interleaved=False):
    width = cos.shape[-1]
    cos, sin = (table[:, None] if table.dim() == 3 else table for table in (cos, sin))

    def rotated(x):
        head = x[..., :width].to(_accumulation_dtype(x))
        if interleaved:
            rotated = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
        else:
            rotated = torch.cat([-head[..., width // 2 :], head[..., : width // 2]], -1)
        return torch.cat([(head * cos + rotated * sin).to(x.dtype), x[..., width:]], -1)

    return rotated(q), rotated(k)


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def gated(activation, gate, up=None):
    if up is None:
        gate, up = gate.unflatten(-1, (2, gate.shape[-1] // 2)).unbind(-2)
    return ACTIVATIONS[activation](gate) * up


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


def linear_cross_entropy(x, linear_weight, target, linear_bias=None, *, out_dtype=None, **options):
    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    logits = F.linear(x, linear_weight.to(x.dtype), bias).reshape(-1, len(linear_weight))
    loss = cross_entropy(logits.to(_accumulation_dtype(x)), target.flatten(), **options)
    return _rounded(loss.view(target.shape) if loss.dim() else loss, out_dtype or x.dtype)


def head_logits(x, weight, bias=None, temperature=1.0, softcap=None, logit_scale=1.0):
    logits = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    z = logits.to(_accumulation_dtype(x)) * logit_scale
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def _entropy(log_p):
    return -(log_p.exp() * log_p).sum(-1)


def _reduced(values, counted, reduction):
    values = values * counted
    return (
        values
        if reduction == "none"
        else values.sum() / (counted.sum() if reduction == "mean" else 1)
    )


def linear_log_probs(
    x,
    weight,
    target,
    linear_bias=None,
    *,
    ignore_index=-100,
    reduction="none",
    return_entropy=False,
    **transform,
):
    log_p = head_logits(x, weight, linear_bias, **transform).log_softmax(-1)
    counted = target != ignore_index
    log_probs = log_p.gather(-1, (target * counted)[..., None])[..., 0]
    log_probs = _reduced(log_probs, counted, reduction)
    return (log_probs, _entropy(log_p) * counted) if return_entropy else log_probs


def linear_kl_div(
    x,
    weight,
    teacher_input,
    teacher_weight,
    *,
    mask=None,
    temperature=1.0,
    beta=0.0,
    reduction="mean",
    linear_bias=None,
    teacher_bias=None,
    teacher_softcap=None,
    teacher_logit_scale=1.0,
    return_entropy=False,
    **transform,
):
    teacher = teacher_bias, temperature, teacher_softcap, teacher_logit_scale
    log_t = head_logits(teacher_input.to(x.dtype), teacher_weight, *teacher).log_softmax(-1)
    log_s = head_logits(x, weight, linear_bias, temperature, **transform).log_softmax(-1)

    def kl(log_p, log_q):
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    if beta in (0, 1):
        losses = kl(log_s, log_t) if beta else kl(log_t, log_s)
    else:
        log_m = ((1 - beta) * log_s.exp() + beta * log_t.exp()).log()
        losses = beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)
    counted = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask != 0
    loss = _reduced(losses, counted, reduction)
    return (loss, _entropy(log_s) * counted) if return_entropy else loss


def moe(
    x,
    gate_up,
    down,
    ids,
    weights,
    gate_up_bias=None,
    down_bias=None,
    *,
    activation="silu",
    gated=True,
    interleaved=False,
    limit=None,
    alpha=1.0,
    up_offset=0.0,
):
    """Runs every expert on every token, and then picks the chosen outputs."""
    function = {
        "silu": F.silu if alpha == 1 else lambda x: x * (alpha * x).sigmoid(),
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "squared_relu": lambda x: x.relu() * x.relu(),
    }[activation]
    hidden = torch.einsum("...h,eih->...ei", x, gate_up)
    hidden = hidden if gate_up_bias is None else hidden + gate_up_bias
    if gated:
        half = down.shape[-1]
        gate, up = hidden[..., :half], hidden[..., half:]
        if interleaved:
            gate, up = hidden[..., ::2], hidden[..., 1::2]
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        hidden = function(gate) * (up + up_offset)
    else:
        hidden = function(hidden)
    outputs = torch.einsum("...ei,ehi->...eh", hidden, down)
    outputs = F.pad(outputs if down_bias is None else outputs + down_bias, (0, 0, 0, 1))
    chosen = outputs.gather(-2, ids.long()[..., None].expand(*ids.shape, outputs.shape[-1]))
    return (chosen * weights[..., None]).sum(-2).to(x.dtype)
