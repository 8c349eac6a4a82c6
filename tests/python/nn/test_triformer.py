"""hotops.compat.triformer: Triformer's interface with torch's mathematics."""

import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_oracle import assert_matches, assert_same_bits, each_dtype, each_shape, evaluate

from hotops.compat.triformer import (
    TritonCrossEntropyLoss,
    TritonDropout,
    TritonLayerNorm,
    TritonRMSNorm,
    TritonSoftmax,
    TritonSwiglu,
    fast_rope_embedding,
)

PAD = 0


def causal_attention_weights(scores):
    visible = torch.ones_like(scores, dtype=torch.bool).tril()
    return scores.where(visible, -torch.inf).softmax(-1)


def test_layer_norm_takes_torchs_state(device):
    torchs = torch.nn.LayerNorm(111, eps=1e-3, device=device)
    for parameter in torchs.parameters():
        torch.nn.init.normal_(parameter)
    ours = TritonLayerNorm(111, eps=1e-3).to(device)
    ours.load_state_dict(torchs.state_dict())
    x, upstream = torch.randn(2, 3, 7, 111, device=device)
    torch.testing.assert_close(evaluate(ours, [x], upstream), evaluate(torchs, [x], upstream))
    assert isinstance(ours, torch.nn.LayerNorm)


@pytest.mark.parametrize(("options", "eps"), [({}, 1e-6), ({"eps": 1e-5}, 1e-5)], ids=str)
def test_rms_norm_starts_with_a_gain_of_one(device, options, eps):
    assert_matches(
        TritonRMSNorm(hidden_size=111, **options).to(device),
        lambda x: F.rms_norm(x, [111], eps=eps),
        1e-3 * torch.randn(3, 7, 111, device=device),
    )


def test_swiglu_takes_the_gate_first(device):
    gate, up = torch.randn(2, 3, 7, 111, device=device)
    assert_matches(TritonSwiglu(), lambda gate, up: F.silu(gate) * up, gate, up)


@pytest.mark.parametrize(
    ("seq", "table_shape"),
    [(7, (7, 16)), (7, (19, 16)), (7, (1, 1, 19, 16)), (7, (1, 7, 1, 8)), (1, (1, 1, 16))],
    ids=str,
)
def test_rope_reads_the_first_rows_and_half_of_its_tables(device, seq, table_shape):
    tables = torch.randn(2, *table_shape, device=device)
    cos, sin = tables.view(2, -1, table_shape[-1])[:, :seq, :8].repeat(1, 1, 2)
    assert_matches(
        lambda q, k: fast_rope_embedding(q, k, *tables),
        functools.partial(references.apply_rotary, cos=cos, sin=sin),
        *(torch.randn(2, seq, heads, 16, device=device).transpose(1, 2) for heads in (4, 2)),
    )


@each_shape([(6, 16), (7, 12), (2, 7, 16)])
def test_rope_refuses_tables_that_do_not_fit(shape):
    q, table = torch.randn(2, 4, 7, 16), torch.randn(shape)
    with pytest.raises(ValueError, match="cos of 7 or more rows of 8 or 16 columns"):
        fast_rope_embedding(q, q, table, table)


@each_shape([(3, 1, 16), (3, 1, 1, 16)])
def test_rope_does_not_take_a_batch_of_tables_for_positions(shape):
    q, table = torch.randn(3, 4, 1, 16), torch.randn(shape)
    with pytest.raises(ValueError, match="one cos for the whole batch"):
        fast_rope_embedding(q, q, table, table)


def test_rope_rotates_a_single_pair():
    q, cos, sin = torch.randn(2, 3, 5, 2), torch.randn(5, 1), torch.randn(5, 1)
    rotated = torch.view_as_complex(q)[..., None] * torch.complex(cos, sin)
    expected = torch.view_as_real(rotated).flatten(-2)
    torch.testing.assert_close(fast_rope_embedding(q, q, cos, sin), (expected, expected))


@each_shape([(19, 19), (3, 19, 19), (2, 3, 7, 19), (2, 19, 7), (1, 5)])
def test_softmax_is_over_the_last_dim(device, shape):
    x = torch.randn(shape, device=device)
    for module in (TritonSoftmax(False), TritonSoftmax(is_causal=False)):
        assert_matches(module, lambda x: F.softmax(x, -1), x)
    for module in (TritonSoftmax(True), TritonSoftmax(is_causal=True)):
        assert_matches(module, causal_attention_weights, x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no trace")
def test_a_traced_causal_softmax_follows_new_shapes():
    model, x = torch.nn.Sequential(TritonSoftmax(is_causal=True)), torch.randn(3, 5)
    for traced in (torch.fx.symbolic_trace(model), torch.jit.trace(model, torch.randn(4, 4))):
        torch.testing.assert_close(traced(x), causal_attention_weights(x))


def test_dropout_takes_its_arguments_in_every_form(device):
    ones = torch.ones(19, 111, device=device)
    output, gradient = evaluate(lambda x: TritonDropout.apply(x, 0.75, 42), [ones], ones)
    assert output.unique().tolist() == [0, 4]
    assert_same_bits(gradient, output)
    for same in (
        TritonDropout.apply(ones, 0.75, seed=42),
        TritonDropout.apply(x=ones, dropout_prob=0.75, seed=42),
        TritonDropout.apply(ones, p=0.75, seed=42),
        TritonDropout.apply(ones, 0.75, torch.tensor(42)),
        TritonDropout.apply(ones, 0.75, torch.tensor([42], device=device)),
        TritonDropout.apply(ones, 0.75, torch.tensor([42], device=device, dtype=torch.int32)),
    ):
        assert_same_bits(same, output)
    assert not torch.equal(TritonDropout.apply(ones, 0.75, 43), output)


def test_dropout_without_a_seed_draws_a_new_mask(device):
    ones = torch.ones(999, device=device)
    assert not torch.equal(TritonDropout.apply(ones, 0.5), TritonDropout.apply(ones, 0.5))


@each_dtype
@each_shape([(21, 111), (3, 7, 111)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("n_chunks", [1, 4, 100])
def test_loss_ignores_padding(device, dtype, shape, reduction, n_chunks):
    logits = torch.randn(shape, device=device, dtype=dtype)
    target = torch.randint(111, shape[:-1], device=device)
    target[..., -2:] = PAD
    assert_matches(
        TritonCrossEntropyLoss(pad_token_id=PAD, reduction=reduction, n_chunks=n_chunks),
        lambda x, target: references.cross_entropy(
            x.flatten(0, -2), target.flatten(), ignore_index=PAD, reduction=reduction
        ),
        logits,
        target,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_loss_is_zero_when_all_is_padding(device, reduction):
    logits = torch.randn(3, 7, 111, device=device)
    target = torch.full((3, 7), PAD, device=device)
    results = evaluate(
        TritonCrossEntropyLoss(PAD, reduction), [logits, target], logits.new_ones(())
    )
    assert_same_bits(results, [logits.new_zeros(()), torch.zeros_like(logits)])


def test_loss_does_not_hide_nan_logits(device):
    logits = torch.full((7, 111), torch.nan, device=device)
    target = torch.ones(7, dtype=torch.int64, device=device)
    assert TritonCrossEntropyLoss(PAD, "mean")(logits, target).isnan()


@each_shape([(21, 111), (3, 7, 111)])
def test_loss_overwrites_the_logits_when_asked(device, shape):
    logits = torch.randn(shape, device=device)
    target = torch.randint(111, shape[:-1], device=device)
    _, gradient = evaluate(
        TritonCrossEntropyLoss(PAD, overwrite_logits=True), [logits, target], logits.new_ones(())
    )
    assert gradient.data_ptr() == logits.data_ptr()


def torchs_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, -2).float(), target.flatten())


@each_dtype
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_reuses_logits_that_nothing_else_holds(device, dtype, autocast):
    x = torch.randn(3, 7, 111, device=device, dtype=dtype, requires_grad=True)
    target, addresses = torch.randint(111, (3, 7), device=device), []
    scale = 2.0**16 if autocast else 3.0  # The first is too large for a float16 loss.

    def gradient(loss_function):
        logits = 2 * x
        addresses.append(logits.data_ptr())
        logits.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        with torch.autocast(device, torch.float16, enabled=autocast):
            loss = loss_function(logits, target)
        del logits
        return torch.autograd.grad(scale * loss, x)[0]

    ours = gradient(TritonCrossEntropyLoss())
    assert addresses[0] == addresses[1]
    expected = gradient(torchs_loss)
    assert (ours - expected).float().norm() < 8 * torch.finfo(dtype).eps * expected.float().norm()


HOLDERS = {
    "itself": lambda logits: lambda: logits,
    "view": lambda logits: logits.view(-1).clone,
    "detached": lambda logits: logits.detach().clone,
    "storage": lambda logits: logits.untyped_storage().tolist,
    "array": lambda logits: logits.detach().numpy().tolist,
    "saved input": lambda logits: functools.partial(getattr, logits.sin().grad_fn, "_saved_self"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_loss_leaves_logits_that_can_be_read(holder):
    x, target = torch.randn(3, 7, 19, requires_grad=True), torch.randint(19, (3, 7))
    logits = 2 * x
    read, expected = HOLDERS[holder](logits), HOLDERS[holder](2 * x)()
    loss = TritonCrossEntropyLoss()(logits, target)
    del logits
    torch.testing.assert_close(
        torch.autograd.grad(loss, x), torch.autograd.grad(torchs_loss(2 * x, target), x)
    )
    torch.testing.assert_close(read(), expected, rtol=0, atol=0)


def _saved_on_cpu(function):
    def hooked(*inputs):
        with torch.autograd.graph.save_on_cpu():
            return function(*inputs)

    return hooked


def _gradient(loss, x, **options):
    return torch.autograd.grad(loss, x, **options)[0]


def _twice(loss):
    return lambda x: _gradient(y := loss(2 * x), x, retain_graph=True) + _gradient(y, x)


USES = {
    "leaf": lambda loss: lambda x: _gradient(loss(x), x),
    "saved output": lambda loss: lambda x: _gradient(loss(x.tanh()), x),
    "saved under hooks": lambda loss: lambda x: _gradient(loss(_saved_on_cpu(torch.tanh)(x)), x),
    "loss under hooks": lambda loss: lambda x: _gradient(_saved_on_cpu(loss)(x.tanh()), x),
    "two losses": lambda loss: lambda x: _gradient((lambda y: loss(y) * loss(y))(2 * x), x),
    "broadcast": lambda loss: lambda x: _gradient(loss((2 * x[:1]).expand_as(x)), x),
    "changed in place": lambda loss: lambda x: _gradient(loss(2 * x).div_(4), x),
    "second backward": _twice,
    "double backward": lambda loss: (
        lambda x: _gradient(_gradient(loss(2 * x), x, create_graph=True).square().sum(), x)
    ),
    "torch.func": lambda loss: torch.func.grad(lambda x: loss(2 * x)),
    "compiled": lambda loss: (
        lambda x: _gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)(x.tanh()), x)
    ),
}


@pytest.mark.parametrize("use", USES)
def test_loss_has_torchs_gradient(device, use):
    x = torch.randn(21, 19, device=device, requires_grad=True)
    original, target = x.detach().clone(), torch.randint(19, (21,), device=device)
    ours, theirs = (
        USES[use](lambda logits, loss=loss: loss(logits, target))(x)
        for loss in (TritonCrossEntropyLoss(), torchs_loss)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)
    assert torch.equal(x, original)
