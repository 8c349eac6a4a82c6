"""What bench_nn.py times: each op's shapes, inputs, contenders and minimum memory traffic."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from common.records import Metric
from hotops.nn import functional as H
from nn import heads
from nn.summary import BACKWARD, FORWARD, FORWARD_AND_BACKWARD

Shape = tuple[int, ...]
Result = Tensor | tuple[Tensor, ...]
Function = Callable[..., Result]

# Inputs are drawn in this dtype and then cast, so that TF32 holds them exactly in every case.
DTYPE = torch.bfloat16

EPS = 1e-5
ATTENTION_SCALE = 0.125
DROPOUT_RATE = 0.1
QUERY_HEADS_PER_KV_HEAD = 4
CHUNK_TOKENS = 4096


def random_input(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape, dtype=DTYPE)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One op, with its implementation in each library."""

    name: str
    shapes: tuple[Shape, ...]
    # For each timed pass, the fewest bytes read and written, in multiples of the shape's bytes.
    traffic: Mapping[Metric, float]
    ours: Function
    eager: Function
    liger: Function | None = None
    # A second entry for Liger, where its default settings aren't its fastest.
    tuned_liger: Function | None = None
    trl: Function | None = None
    make_inputs: Callable[[Shape], list[Tensor]] = random_input
    # This many of the last inputs get no gradient.
    constant_inputs: int = 0
    # For a random op: builds the reference function from a contender's output.
    reference_for: Callable[[Tensor], Function] | None = None
    # The upstream gradient, if the op is a loss. Other ops get a random one.
    loss_scale: float | None = None
    # A compute-bound op has no `traffic`. Its ceiling is this many matmuls of its shape.
    matmuls: int = 0
    # Whether it works row by row on a matrix of any width.
    takes_any_width: bool = False
    needs_16_bits: bool = False


def _liger(function: str, *arguments: object) -> Result:
    return getattr(_liger_ops(), function).apply(*arguments)


@functools.cache
def _liger_ops() -> object:
    return importlib.import_module("liger_kernel.ops")


def _layer_norm_inputs(shape: Shape) -> list[Tensor]:
    return random_input(shape) + random_input(shape[-1:]) + random_input(shape[-1:])


def _causal_softmax(scores: Tensor) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores * ATTENTION_SCALE).masked_fill(future, -torch.inf).softmax(-1)


def _nonzero_input(shape: Shape) -> list[Tensor]:
    return [torch.rand(shape, dtype=DTYPE) + 0.5]


def _dropout_with_mask_of(output: Tensor) -> Function:
    kept = (output != 0).float()
    # Scaling by the observed rate makes a wrong rate show as an error.
    return lambda x: x * kept / kept.mean()


def _logits_and_targets(shape: Shape) -> list[Tensor]:
    return [*random_input(shape), torch.randint(shape[-1], shape[:-1])]


def _gelu(name: str, approximate: str) -> Workload:
    return Workload(
        name,
        ((32768, 4096), (16384, 3072), (32767, 4097)),
        {FORWARD: 2, BACKWARD: 3},
        ours=lambda x: H.gelu(x, approximate=approximate),
        eager=lambda x: F.gelu(x, approximate=approximate),
    )


def _upcast_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets)


def _liger_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return _liger("LigerCrossEntropyFunction", logits, targets, None)[0]


def _cross_entropy(name: str, *, overwrite_logits: bool, loss_scale: float = 1.0) -> Workload:
    return Workload(
        name,
        ((16384, 50257), (16384, 50304), (8192, 128256)),
        {FORWARD_AND_BACKWARD: 2 if overwrite_logits else 3},
        ours=lambda x, targets: H.cross_entropy(x, targets, overwrite_logits=overwrite_logits),
        eager=_upcast_cross_entropy,
        # Liger always overwrites the logits.
        liger=_liger_cross_entropy if overwrite_logits else None,
        make_inputs=_logits_and_targets,
        constant_inputs=1,
        loss_scale=loss_scale,
        takes_any_width=loss_scale == 1,
    )


def _rms_norm_inputs(shape: Shape) -> list[Tensor]:
    return random_input(shape) + random_input(shape[-1:])


def _add_norm(
    name: str, shapes: tuple[Shape, ...], *, rms: bool, residual_dtype: torch.dtype = DTYPE
) -> Workload:
    """With a float32 residual the parameters are float32 too, as they are under autocast."""
    fused, plain = (H.add_rms_norm, F.rms_norm) if rms else (H.add_layer_norm, F.layer_norm)

    def make_inputs(shape: Shape) -> list[Tensor]:
        others = (_rms_norm_inputs if rms else _layer_norm_inputs)(shape)
        return random_input(shape) + [tensor.to(residual_dtype) for tensor in others]

    def ours(x: Tensor, residual: Tensor, *parameters: Tensor) -> Result:
        return fused(x, residual, x.shape[-1:], *parameters, EPS, out_dtype=x.dtype)

    def eager(x: Tensor, residual: Tensor, *parameters: Tensor) -> Result:
        total = x + residual
        return plain(total, x.shape[-1:], *parameters, EPS).to(x.dtype), total

    def liger_rms(x: Tensor, residual: Tensor, weight: Tensor) -> Result:
        # Both results get the dtype of the first argument.
        normed, total = _liger("LigerFusedAddRMSNormFunction", residual, x, weight, EPS)
        return normed.to(x.dtype), total

    def liger_layer(x: Tensor, residual: Tensor, *parameters: Tensor) -> Result:
        total = x + residual
        return _liger("LigerLayerNormFunction", total, *parameters, EPS).to(x.dtype), total

    return Workload(
        name,
        shapes,
        # If their dtypes are equal, x and the residual share one gradient tensor.
        {FORWARD: 4, BACKWARD: 4} if residual_dtype == DTYPE else {FORWARD: 6, BACKWARD: 8},
        ours=ours,
        eager=eager,
        liger=liger_rms if rms else liger_layer,
        make_inputs=make_inputs,
        takes_any_width=residual_dtype == DTYPE,
        needs_16_bits=residual_dtype != DTYPE,
    )


def _rope_inputs(shape: Shape) -> list[Tensor]:
    batch, heads, length, width = shape
    q, k = (
        random_input((batch, length, count, width))[0].transpose(1, 2)
        for count in (heads, heads // QUERY_HEADS_PER_KV_HEAD)
    )
    angles = 2 * math.pi * torch.rand(1, length, width // 2).repeat(1, 1, 2)
    return [q, k, angles.cos().to(DTYPE), angles.sin().to(DTYPE)]


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Result:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotate(q), rotate(k)


def _gated(
    name: str, ours: Function, activation: Function, liger: str | None, *, halves: bool = False
) -> Workload:
    """The shape is the gate's. With `halves`, gate and up are the two halves of one input."""

    def make_inputs(shape: Shape) -> list[Tensor]:
        rows, width = shape
        return (
            random_input((rows, 2 * width)) if halves else random_input(shape) + random_input(shape)
        )

    def eager(*inputs: Tensor) -> Tensor:
        gate, up = inputs[0].chunk(2, -1) if halves else inputs
        return activation(gate) * up

    return Workload(
        name,
        ((8192, 14336),),
        {FORWARD: 3, BACKWARD: 5},
        ours=ours,
        eager=eager,
        liger=functools.partial(_liger, liger) if liger else None,
        make_inputs=make_inputs,
    )


def _linear_loss_inputs(shape: Shape) -> list[Tensor]:
    tokens, features, classes = shape
    weight = random_input((classes, features))[0] / math.sqrt(features)
    return [
        *random_input((tokens, features)),
        weight,
        torch.randint(classes, (tokens,)),
    ]


def _liger_linear_loss(x: Tensor, weight: Tensor, targets: Tensor, **options: int) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, targets, **options)


def _liger_linear_loss_in_large_chunks(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    # Liger's chunk of logits is about this many times the size of x.
    multiple = math.ceil(CHUNK_TOKENS * len(weight) / x.numel())
    return _liger_linear_loss(x, weight, targets, chunk_mem_const=multiple)


def _divergence(name: str, beta: float) -> Workload:
    """The teacher has the student's shape."""
    return Workload(
        name,
        ((8192, 4096, 128256),),
        {},
        ours=functools.partial(H.linear_kl_div, beta=beta),
        eager=functools.partial(heads.eager_divergence, beta),
        liger=functools.partial(heads.liger_divergence, beta),
        tuned_liger=functools.partial(heads.liger_compiled_divergence, beta),
        trl=functools.partial(heads.trl_divergence, beta),
        make_inputs=lambda shape: _linear_loss_inputs(shape)[:2] + _linear_loss_inputs(shape)[:2],
        constant_inputs=2,
        loss_scale=1.0,
        matmuls=4,
        needs_16_bits=True,
    )


_TANH_GEGLU = functools.partial(H.geglu, approximate="tanh")
_TANH_GELU = functools.partial(F.gelu, approximate="tanh")

_LAYER_NORM = Workload(
    "layer_norm",
    ((131072, 768), (131072, 769), (32768, 4096), (32768, 4097), (8192, 16384), (8192, 16385)),
    {FORWARD: 2, BACKWARD: 3},
    ours=lambda x, weight, bias: H.layer_norm(x, weight.shape, weight, bias, EPS),
    eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
    liger=lambda x, weight, bias: _liger("LigerLayerNormFunction", x, weight, bias, EPS),
    make_inputs=_layer_norm_inputs,
    takes_any_width=True,
)

# Its time is mostly launch overhead, so it is timed on the wall clock.
SMALL_CALL = dataclasses.replace(
    _LAYER_NORM, name="small_layer_norm", shapes=((32, 64, 512),), takes_any_width=False
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        _LAYER_NORM,
        Workload(
            "softmax",
            (
                (131072, 1024),
                (131072, 1023),
                (32768, 4096),
                (32768, 4097),
                (2048, 131072),
                (2048, 131071),
            ),
            {FORWARD: 2, BACKWARD: 3},
            ours=lambda x: H.softmax(x, -1),
            eager=lambda x: F.softmax(x, -1),
            liger=lambda x: _liger("LigerSoftmaxFunction", x),
            takes_any_width=True,
        ),
        Workload(
            "causal_softmax",
            ((32, 2048, 2048), (32, 2047, 2047), (192, 1024, 1024)),
            # Only the visible half of each input is read, but all of the output is written.
            {FORWARD: 1.5, BACKWARD: 2},
            ours=lambda x: H.softmax(x, -1, is_causal=True, scale=ATTENTION_SCALE),
            eager=_causal_softmax,
        ),
        Workload(
            "dropout",
            ((32768, 4096), (32767, 4097)),
            {FORWARD: 2, BACKWARD: 2},
            ours=lambda x: H.dropout(x, DROPOUT_RATE),
            eager=lambda x: F.dropout(x, DROPOUT_RATE),
            make_inputs=_nonzero_input,
            reference_for=_dropout_with_mask_of,
        ),
        _gelu("gelu", "none"),
        _gelu("gelu_tanh", "tanh"),
        _cross_entropy("cross_entropy", overwrite_logits=False),
        _cross_entropy("cross_entropy_overwrite", overwrite_logits=True),
        _cross_entropy("cross_entropy_overwrite_scaled", overwrite_logits=True, loss_scale=0.3),
        Workload(
            "rms_norm",
            (
                (131072, 768),
                (32768, 4096),
                (32768, 4097),
                (8192, 16384),
                (2097152, 64),
                (1048576, 128),
            ),
            {FORWARD: 2, BACKWARD: 3},
            ours=lambda x, weight: H.rms_norm(x, weight.shape, weight, EPS),
            eager=lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
            liger=lambda x, weight: _liger("LigerRMSNormFunction", x, weight, EPS),
            make_inputs=_rms_norm_inputs,
            takes_any_width=True,
        ),
        _add_norm("add_rms_norm", ((131072, 768), (32768, 4096)), rms=True),
        _add_norm("add_rms_norm_float32", ((32768, 4096),), rms=True, residual_dtype=torch.float32),
        _add_norm("add_layer_norm", ((131072, 768), (32768, 4096)), rms=False),
        _add_norm(
            "add_layer_norm_float32", ((131072, 768),), rms=False, residual_dtype=torch.float32
        ),
        Workload(
            "rotary",
            ((32, 32, 2048, 64), (16, 32, 2048, 128)),
            # The shape is q's; k is read and written too.
            dict.fromkeys((FORWARD, BACKWARD), 2 + 2 / QUERY_HEADS_PER_KV_HEAD),
            ours=H.apply_rotary,
            eager=_rope,
            liger=functools.partial(_liger, "LigerRopeFunction"),
            make_inputs=_rope_inputs,
            constant_inputs=2,
        ),
        _gated("swiglu", H.swiglu, F.silu, "LigerSiLUMulFunction"),
        _gated("swiglu_halves", H.swiglu, F.silu, "LigerFusedGateUpSiLUMulFunction", halves=True),
        _gated("geglu", H.geglu, F.gelu, None),
        _gated("geglu_tanh", _TANH_GEGLU, _TANH_GELU, "LigerGELUMulFunction"),
        _gated("geglu_tanh_halves", _TANH_GEGLU, _TANH_GELU, None, halves=True),
        Workload(
            "linear_cross_entropy",
            ((16384, 768, 50257), (16384, 768, 50304), (16384, 4096, 128256)),
            {},
            ours=functools.partial(H.linear_cross_entropy, out_dtype=torch.float32),
            eager=lambda x, weight, targets: _upcast_cross_entropy(F.linear(x, weight), targets),
            liger=_liger_linear_loss,
            tuned_liger=_liger_linear_loss_in_large_chunks,
            make_inputs=_linear_loss_inputs,
            constant_inputs=1,
            loss_scale=1.0,
            matmuls=3,
        ),
        Workload(
            "linear_log_probs",
            ((8192, 4096, 128256), (8192, 1024, 151936)),
            {},
            ours=H.linear_log_probs,
            eager=heads.eager_log_probs,
            liger=heads.liger_log_probs,
            tuned_liger=heads.liger_grpo_log_probs,
            trl=heads.trl_log_probs,
            make_inputs=_linear_loss_inputs,
            constant_inputs=1,
            matmuls=3,
            needs_16_bits=True,
        ),
        _divergence("linear_kl_div", 0.0),
        _divergence("linear_jensen_shannon", 0.5),
        SMALL_CALL,
    )
}
