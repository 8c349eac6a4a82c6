"""What bench_nn.py times: each op's shapes, inputs, contenders and least memory traffic."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.nn import functional as H

Shape = tuple[int, ...]
Function = Callable[..., Tensor]

DEVICE = "cuda"
DTYPE = torch.bfloat16
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward and backward"

EPS = 1e-5
ATTENTION_SCALE = 0.125
DROPOUT_RATE = 0.1


def random_input(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape, dtype=DTYPE, device=DEVICE)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One op. `passes` says, for each timed phase, how often the first input's bytes must move."""

    name: str
    shapes: tuple[Shape, ...]
    passes: Mapping[str, float]
    ours: Function
    eager: Function
    liger: Function | None = None
    make_inputs: Callable[[Shape], list[Tensor]] = random_input
    # Random ops are checked against the function that this derives from a contender's output.
    reference_for: Callable[[Tensor], Function] | None = None
    # A loss's upstream gradient. Other ops get a random one.
    loss_scale: float | None = None


def _liger(function: str, *arguments: object) -> Tensor:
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
    return [torch.rand(shape, dtype=DTYPE, device=DEVICE) + 0.5]


def _dropout_with_mask_of(output: Tensor) -> Function:
    kept = (output != 0).float()
    # Scaling by the observed rate makes a wrong rate show as an error.
    return lambda x: x * kept / kept.mean()


def _logits_and_targets(shape: Shape) -> list[Tensor]:
    return [*random_input(shape), torch.randint(shape[-1], shape[:-1], device=DEVICE)]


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
        {BOTH: 2 if overwrite_logits else 3},
        ours=lambda x, targets: H.cross_entropy(x, targets, overwrite_logits=overwrite_logits),
        eager=_upcast_cross_entropy,
        # Liger always overwrites the logits.
        liger=_liger_cross_entropy if overwrite_logits else None,
        make_inputs=_logits_and_targets,
        loss_scale=loss_scale,
    )


_LAYER_NORM = Workload(
    "layer_norm",
    ((131072, 768), (131072, 769), (32768, 4096), (32768, 4097), (8192, 16384), (8192, 16385)),
    {FORWARD: 2, BACKWARD: 3},
    ours=lambda x, weight, bias: H.layer_norm(x, weight.shape, weight, bias, EPS),
    eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
    liger=lambda x, weight, bias: _liger("LigerLayerNormFunction", x, weight, bias, EPS),
    make_inputs=_layer_norm_inputs,
)

# Bound by the host, so timed on the wall clock.
SMALL_CALL = dataclasses.replace(_LAYER_NORM, name="small_layer_norm", shapes=((32, 64, 512),))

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
        SMALL_CALL,
    )
}
