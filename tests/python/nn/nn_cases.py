"""Every op in one form, for the tests that hold for all of them."""

import dataclasses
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
    """Random classes, but for the row's two ends, and with every fifth token ignored."""
    classes = logits.shape[1]
    target = torch.randint(classes, logits.shape[:1] + logits.shape[2:], device=logits.device)
    flat = target.view(-1)
    flat[:1] = classes - 1
    flat[1:2] = 0
    flat[4::5] = ignore_index
    return target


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


OPS = {
    op.name: op
    for op in (
        Op(
            "layer_norm",
            lambda x, weight, bias: H.layer_norm(x, x.shape[-1:], weight, bias),
            lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
            weight_and_bias,
        ),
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
    )
}

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def _like(x, *shape):
    return torch.randn(shape, device=x.device, dtype=x.dtype)


# Each gives a random matrix of its argument's shape, in memory that is awkward in one way.
LAYOUTS = {
    "transposed": lambda x: _like(x, x.shape[1], x.shape[0]).t(),
    "unaligned": lambda x: _like(x, x.numel() + 1)[1:].view(x.shape),
    "padded_rows": lambda x: _like(x, x.shape[0], x.shape[1] + 5)[:, 3:-2],
    "every_other_column": lambda x: _like(x, x.shape[0], 2 * x.shape[1])[:, ::2],
    "one_row_repeated": lambda x: _like(x, 1, x.shape[1]).expand(x.shape),
}
