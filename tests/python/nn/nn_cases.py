"""Every op in one form, for the tests that hold for all of them."""

import dataclasses
import functools
from collections.abc import Callable

import nn_references as references
import pytest
import torch
import torch.nn.functional as F

from hotops.nn import functional as H

DROPOUT_RATE = 0.25


@dataclasses.dataclass(frozen=True)
class Op:
    """`ours` and `reference` take a matrix, then the tensors that `companions` makes for it."""

    name: str
    ours: Callable
    reference: Callable
    companions: Callable = lambda x: []

    def inputs_for(self, x):
        return [x, *self.companions(x)]

    def random_inputs(self, shape, device, dtype=torch.float32):
        return self.inputs_for(torch.randn(shape, device=device, dtype=dtype))


def weight_and_bias(x, dtype=None):
    return [torch.randn(x.shape[-1], device=x.device, dtype=dtype or x.dtype) for _ in range(2)]


def targets(logits, ignore_index=-100):
    """Random targets that include the first and the last class. Every fifth token is ignored."""
    classes = logits.shape[1]
    target = torch.randint(classes, logits.shape[:1] + logits.shape[2:], device=logits.device)
    flat = target.view(-1)
    flat[:1] = classes - 1
    flat[1:2] = 0
    flat[4::5] = ignore_index
    return target


def linear_layer(x, outputs, dtype=None):
    """A weight and a bias whose outputs are about as large as `x`."""
    weight = torch.randn(outputs, x.shape[-1], device=x.device) / max(x.shape[-1], 1) ** 0.5
    return [p.to(dtype or x.dtype) for p in (weight, torch.randn(outputs, device=x.device))]


def token_targets(x, classes, ignore_index=-100):
    """`targets` for features in the last dim."""
    logits = x.new_empty(()).expand(x.shape[:-1].numel(), classes)
    return targets(logits, ignore_index).view(x.shape[:-1])


def head_inputs(shape, classes, device, dtype=torch.float32, ignore_index=-100):
    """The input, the linear weight, the target and the linear bias."""
    x = torch.randn(shape, device=device, dtype=dtype)
    weight, bias = linear_layer(x, classes)
    return [x, weight, token_targets(x, classes, ignore_index), bias]


def expert_inputs(x, experts=4, intermediate=7, choices=3, gated=True, outputs=None):
    """The arguments of `moe` after its input, and then its two biases."""
    features, width = x.shape[-1], intermediate * (2 if gated else 1)
    outputs = features if outputs is None else outputs
    pairs = *x.shape[:-1], choices
    return [
        _like(x, experts, width, features) / max(features, 1) ** 0.5,
        _like(x, experts, outputs, intermediate) / max(intermediate, 1) ** 0.5,
        torch.randint(experts, pairs, device=x.device),
        torch.rand(pairs, device=x.device, dtype=x.dtype),
        _like(x, experts, width),
        _like(x, experts, outputs),
    ]


def moe(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, **options):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return H.moe(x, gate_up, down, ids, weights, **biases, **options)


def _like(x, *shape):
    return torch.randn(shape, device=x.device, dtype=x.dtype)


def _dropout_reference(x, seed):
    kept = H.dropout(torch.ones(x.shape, device=x.device), DROPOUT_RATE, seed=seed) != 0
    return x * kept / (1 - DROPOUT_RATE)


def _cross_entropy(name, **options):
    return Op(
        name,
        lambda x, target: H.cross_entropy(x, target, **options),
        lambda x, target: references.cross_entropy(x, target, **options),
        lambda x: [targets(x)],
    )


def _rotary(name, interleaved):
    """RoPE with the matrix as q's only head. The angles are integers, so they need no gradient."""

    def call(function, x, k, angles):
        q, k = function(x[None, None], k, angles.cos(), angles.sin(), interleaved=interleaved)
        return torch.cat([q[0, 0], k[0, 0], k[0, 1]])

    return Op(
        name,
        functools.partial(call, H.apply_rotary),
        functools.partial(call, references.apply_rotary),
        lambda x: [
            _like(x, 1, 2, *x.shape),
            torch.randint(999, (len(x), x.shape[1] // 2 * 2), device=x.device),
        ],
    )


def _linear_cross_entropy(name, **options):
    return Op(
        name,
        lambda x, w, b, target: H.linear_cross_entropy(x, w, target, linear_bias=b, **options),
        lambda x, w, b, target: references.linear_cross_entropy(x, w, target, b, **options),
        lambda x: [*linear_layer(x, 37), token_targets(x, 37)],
    )


def _log_probs_and_entropy(function, x, weight, bias, target):
    options = {"temperature": 0.7, "softcap": 4.0, "return_entropy": True}
    return torch.stack(function(x, weight, target, linear_bias=bias, **options), 1)


def _divergence_and_entropy(function, x, weight, bias, teacher_input, teacher_weight, target):
    """The teacher's tensors are integers, so they need no gradient."""
    teacher = teacher_input.to(x.dtype) / 8, teacher_weight.to(x.dtype) / 8
    options = {"mask": target >= 0, "beta": 0.3, "reduction": "none", "return_entropy": True}
    return torch.stack(function(x, weight, *teacher, linear_bias=bias, **options), 1)


# An op's two outputs are joined into one matrix.
OPS = {
    op.name: op
    for op in (
        Op(
            "layer_norm",
            lambda x, weight, bias: H.layer_norm(x, x.shape[-1:], weight, bias),
            lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
            weight_and_bias,
        ),
        Op(
            "rms_norm",
            lambda x, weight: H.rms_norm(x, x.shape[-1:], weight, 1e-5),
            references.rms_norm,
            lambda x: weight_and_bias(x)[:1],
        ),
        Op(
            "add_layer_norm",
            lambda x, r, w, b: torch.cat(H.add_layer_norm(x, r, x.shape[-1:], w, b)),
            lambda *inputs: torch.cat(references.add_then(references.upcast_layer_norm, *inputs)),
            lambda x: [_like(x, *x.shape), *weight_and_bias(x)],
        ),
        Op(
            "add_rms_norm",
            lambda x, r, w: torch.cat(H.add_rms_norm(x, r, w.shape, w, 1e-5, weight_offset=1.0)),
            lambda *inputs: torch.cat(
                references.add_then(references.rms_norm, *inputs, weight_offset=1.0)
            ),
            lambda x: [_like(x, *x.shape), weight_and_bias(x)[0]],
        ),
        _rotary("rotary", False),
        _rotary("rotary_interleaved", True),
        Op(
            "swiglu",
            H.swiglu,
            functools.partial(references.gated, "silu"),
            lambda x: [_like(x, *x.shape)],
        ),
        Op(
            "geglu_halves",
            lambda x, up: H.geglu(torch.cat([x, up], -1)),
            functools.partial(references.gated, "gelu"),
            lambda x: [_like(x, *x.shape)],
        ),
        Op(
            "squared_relu",
            lambda x: torch.ops.hotops._activation(x, "squared_relu"),
            lambda x: x.relu() * x.relu(),
        ),
        Op(
            "gated_squared_relu",
            lambda x, up: torch.ops.hotops._gated(x, up, "squared_relu"),
            lambda x, up: x.relu() * x.relu() * up,
            lambda x: [_like(x, *x.shape)],
        ),
        Op(
            "gated_linear",
            lambda *inputs: torch.ops.hotops._gated_linear(*inputs, "gelu_tanh"),
            lambda x, up, w, b: F.linear(references.gated("gelu_tanh", x, up), w, b),
            lambda x: [_like(x, *x.shape), *linear_layer(x, 37)],
        ),
        Op(
            "forking_norm",
            lambda x, w: torch.cat(
                torch.ops.hotops._forking_norm(x, w.shape, w, None, False, 1e-5, 0.0, None)
            ),
            lambda x, w: torch.cat([references.rms_norm(x, w), x]),
            lambda x: weight_and_bias(x)[:1],
        ),
        Op("moe", moe, references.moe, lambda x: expert_inputs(x, outputs=11)),
        Op("softmax", lambda x: H.softmax(x, -1), lambda x: F.softmax(x, -1)),
        Op(
            "causal_softmax",
            lambda x: H.softmax(x, -1, is_causal=True, scale=0.5),
            lambda x: references.causal_softmax(x, 0.5),
        ),
        Op(
            "dropout",
            lambda x, seed: H.dropout(x, DROPOUT_RATE, seed=seed),
            _dropout_reference,
            lambda x: [torch.randint(1 << 62, (1,), device=x.device)],
        ),
        Op("gelu", H.gelu, F.gelu),
        Op(
            "gelu_tanh",
            lambda x: H.gelu(x, approximate="tanh"),
            lambda x: F.gelu(x, approximate="tanh"),
        ),
        _cross_entropy("cross_entropy"),
        _cross_entropy(
            "cross_entropy_extras", reduction="none", label_smoothing=0.1, z_loss=0.01, softcap=4.0
        ),
        _linear_cross_entropy("linear_cross_entropy"),
        _linear_cross_entropy(
            "linear_cross_entropy_extras",
            reduction="none",
            label_smoothing=0.1,
            z_loss=0.01,
            softcap=4.0,
        ),
        Op(
            "linear_log_probs",
            functools.partial(_log_probs_and_entropy, H.linear_log_probs),
            functools.partial(_log_probs_and_entropy, references.linear_log_probs),
            lambda x: [*linear_layer(x, 37), token_targets(x, 37)],
        ),
        Op(
            "linear_kl_div",
            functools.partial(_divergence_and_entropy, H.linear_kl_div),
            functools.partial(_divergence_and_entropy, references.linear_kl_div),
            lambda x: [
                *linear_layer(x, 37),
                torch.randint(-8, 9, (*x.shape[:-1], 11), device=x.device),
                torch.randint(-8, 9, (37, 11), device=x.device),
                token_targets(x, 37),
            ],
        ),
    )
}

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


# Each makes a random matrix of its argument's shape, with unusual strides or alignment.
LAYOUTS = {
    "transposed": lambda x: _like(x, x.shape[1], x.shape[0]).t(),
    "unaligned": lambda x: _like(x, x.numel() + 1)[1:].view(x.shape),
    "padded_rows": lambda x: _like(x, x.shape[0], x.shape[1] + 5)[:, 3:-2],
    "every_other_column": lambda x: _like(x, x.shape[0], 2 * x.shape[1])[:, ::2],
    "one_row_repeated": lambda x: _like(x, 1, x.shape[1]).expand(x.shape),
}
