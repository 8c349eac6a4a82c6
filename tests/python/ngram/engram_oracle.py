"""The Engram layer's formulas in plain torch, and layers whose every weight matters."""

import math

import torch
from torch.nn import functional

from hotops.ngram import Engram, NGramEmbedding, NGramHasher

VOCAB = 50


def agreement(hidden, key, gain, eps):
    dtype = torch.promote_types(key.dtype, torch.float32)
    hidden, key = (functional.rms_norm(x.to(dtype), x.shape[-1:], eps=eps) for x in (hidden, key))
    return (hidden * key * gain).sum(-1) / math.sqrt(key.shape[-1])


def gate(hidden, key, gain, eps):
    a = agreement(hidden, key, gain, eps)
    return torch.sigmoid(a.sign() * a.abs().clamp(min=1e-6).sqrt())


def mix(gates, value, taps, documents, dilation, eps):
    """Rounds to the value's dtype after each step, as separate modules would."""
    u = (gates[..., None] * value[:, :, None]).to(value.dtype)
    if taps is None:
        return u
    normed = functional.rms_norm(u, u.shape[-1:], eps=eps)
    positions = torch.arange(u.shape[1], device=u.device)
    total = 0
    for back, tap in enumerate(reversed(taps.unbind(-1))):
        source = positions - back * dilation
        seen = (source >= 0).expand(u.shape[:2])
        source = source.clamp(min=0)
        if documents is not None:
            seen = seen & (documents[:, source] == documents)
        total = total + torch.where(seen[..., None, None], normed[:, source], 0) * tap
    return u + functional.silu(total.to(u.dtype))


def whole_layer(layer, hidden, input_ids):
    """For a layer with DeepSeek's eps and no weight offset."""
    rows = layer.embedding.weight[layer.embedding.hasher(input_ids)[:, :, 0]].flatten(2)
    key = layer.key_proj(rows).unflatten(2, (layer.branches, -1))
    gain = layer.query_norm * layer.key_norm
    gates = gate(hidden.reshape(key.shape), key, gain, torch.finfo(gain.dtype).eps)
    taps = layer.conv_weight * layer.conv_norm[..., None] if layer.conv_kernel else None
    dilation = max(layer.embedding.hasher.orders)
    return mix(gates, layer.value_proj(rows), taps, None, dilation, 1e-5).reshape(hidden.shape)


def random_layer(device, *, orders=(2, 3), scheme="deepseek", sparse=False, **options):
    special = {"eos_id": 3} if scheme == "qwen" else {"pad_id": 3}
    hasher = NGramHasher(VOCAB, orders=orders, heads=2, table_size=31, scheme=scheme, **special)
    layer = Engram(NGramEmbedding(hasher, 4, sparse=sparse), 16, **{"branches": 2, **options})
    randomize(layer)
    return layer.to(device)


def randomize(module):
    for parameter in module.parameters():
        parameter.detach().copy_(0.5 * torch.randn(parameter.shape))


def random_inputs(layer, batch, length):
    """The same on any device, and so as far from the gate's steep middle."""
    like = layer.query_norm
    hidden = torch.randn(batch, length, *like.shape).to(like)
    return hidden, torch.randint(VOCAB, (batch, length)).to(like.device)
