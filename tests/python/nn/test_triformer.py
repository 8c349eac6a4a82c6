"""hotops.compat.triformer: Triformer's interface with torch's mathematics."""

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_oracle import assert_matches, assert_same_bits, each_dtype, each_shape, evaluate

from hotops.compat.triformer import (
    TritonCrossEntropyLoss,
    TritonDropout,
    TritonLayerNorm,
    TritonSoftmax,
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
