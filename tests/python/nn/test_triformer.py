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


def test_rope_turns_a_single_pair():
    q, cos, sin = torch.randn(2, 3, 5, 2), torch.randn(5, 1), torch.randn(5, 1)
    turned = torch.view_as_complex(q)[..., None] * torch.complex(cos, sin)
    expected = torch.view_as_real(turned).flatten(-2)
    torch.testing.assert_close(fast_rope_embedding(q, q, cos, sin), (expected, expected))


@each_shape([(19, 19), (3, 19, 19), (2, 3, 7, 19)])
def test_softmax_is_over_the_last_dim(device, shape):
    x = torch.randn(shape, device=device)
    for module in (TritonSoftmax(False), TritonSoftmax(is_causal=False)):
        assert_matches(module, lambda x: F.softmax(x, -1), x)
    for module in (TritonSoftmax(True), TritonSoftmax(is_causal=True)):
        assert_matches(module, references.causal_softmax, x)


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
def test_loss_reuses_the_logits_for_their_gradient(device, shape):
    logits = torch.randn(shape, device=device)
    target = torch.randint(111, shape[:-1], device=device)
    _, gradient = evaluate(
        TritonCrossEntropyLoss(PAD, "mean"), [logits, target], logits.new_ones(())
    )
    assert gradient.data_ptr() == logits.data_ptr()
