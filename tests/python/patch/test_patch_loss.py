"""The loss's options, and when the logits are there."""

import numpy as np
import pytest
import torch
from accelerate.utils import convert_to_fp32
from patch_models import VOCAB, assert_same_step, batch, build, ops_called, pair, patched_copy
from torch import nn
from torch.nn.parallel import gather

import hotops


def _ignoring_seven(inputs):
    return {"ignore_index": 7, "labels": inputs["labels"].where(inputs["labels"] > 30, 7)}


OPTIONS = {
    "int items": lambda inputs: {"num_items_in_batch": 57},
    "tensor items": lambda inputs: {"num_items_in_batch": torch.tensor(57)},
    "shift_labels": lambda inputs: {"shift_labels": inputs["labels"].flip(0)},
    "ignore_index": _ignoring_seven,
    "last logits": lambda inputs: {"logits_to_keep": 5, "labels": inputs["labels"][:, -5:]},
    "chosen logits": lambda inputs: {
        "logits_to_keep": torch.tensor([1, 4, 6], device=inputs["labels"].device),
        "labels": inputs["labels"][:, :3],
    },
    "tuple": lambda inputs: {"return_dict": False},
}


@pytest.mark.parametrize("keep_logits", [False, True])
@pytest.mark.parametrize("option", OPTIONS)
def test_options(option, keep_logits, device):
    plain = build("gemma2", device)
    inputs = batch(device)
    patched = patched_copy(plain, keep_logits=keep_logits)
    assert_same_step(patched, plain, inputs | OPTIONS[option](inputs))


def test_labels_by_position(device):
    plain, patched = pair("llama", device)
    ids = batch(device)["input_ids"]
    ours, theirs = (model(ids, None, None, None, None, ids) for model in (patched, plain))
    torch.testing.assert_close(ours.loss, theirs.loss)
    assert not torch.is_tensor(ours.logits)


@pytest.mark.parametrize("case", ["eval", "no_grad", "no labels", "keep_logits", "patched again"])
def test_logits_are_kept(case, device):
    plain = build("gemma2", device)
    patched = patched_copy(plain, keep_logits=case == "keep_logits")
    inputs = batch(device)
    if case == "no labels":
        del inputs["labels"]
    if case == "patched again":
        hotops.patch(patched, keep_logits=True)
    with torch.set_grad_enabled(case != "no_grad"):
        ours, theirs = (model.train(case != "eval")(**inputs) for model in (patched, plain))
    torch.testing.assert_close(ours.logits, theirs.logits)
    torch.testing.assert_close(ours.loss, theirs.loss)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_logits_give_a_float32_loss(dtype, device):
    model = patched_copy(build("llama", device).to(dtype)).eval()
    inputs = batch(device)
    output = model(**inputs)
    logits, target = output.logits[:, :-1].float(), inputs["labels"][:, 1:]
    assert output.logits.dtype == dtype
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(logits.mT, target))
    assert "cross_entropy" in ops_called(lambda: model(**inputs))


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.shape,
        lambda logits: logits.argmax(-1),
        lambda logits: logits[..., :-1, :],
        lambda logits: logits / 2.0,
        lambda logits: 2 * logits,
        np.asarray,
        lambda logits: torch.softmax(logits, -1),
        lambda logits: nn.functional.cross_entropy(logits, torch.tensor([0])),
    ],
)
def test_skipped_logits_say_how_to_get_them(use):
    logits = patched_copy(build("gpt2"))(**batch()).logits
    with pytest.raises((AttributeError, RuntimeError), match="keep_logits=True"):
        use(logits)


def test_skipped_logits_keep_their_place_and_pass_through_wrappers():
    plain, patched = pair("llama")
    ours, theirs = (model(**batch(), return_dict=False) for model in (patched, plain))
    assert [type(field) for field in ours[2:]] == [type(field) for field in theirs[2:]]
    output = patched(**batch(), use_cache=False)
    assert "keep_logits=True" in repr(convert_to_fp32(output).logits)
    assert "keep_logits=True" in repr(gather([output.logits] * 2, "cpu"))


def test_a_custom_loss_function_gets_the_logits(device):
    plain, patched = pair("llama", device)
    for model in (plain, patched):
        model.loss_function = lambda logits, labels, **kwargs: logits.square().mean()
    assert_same_step(patched, plain, batch(device))


def test_a_resized_head_is_still_fused(device):
    plain, patched = pair("llama", device)
    for model in (plain, patched):
        torch.manual_seed(1)
        model.resize_token_embeddings(VOCAB + 6, mean_resizing=False)
    inputs = batch(device)
    assert_same_step(patched, plain, inputs)
    assert "linear_cross_entropy" in ops_called(lambda: patched(**inputs))


def test_a_head_with_a_bias_and_a_parametrization(device):
    plain = build("llama", device)
    plain.lm_head = nn.utils.parametrizations.weight_norm(nn.Linear(32, VOCAB, device=device))
    patched = patched_copy(plain)
    inputs = batch(device)
    assert_same_step(patched, plain, inputs)
    assert "linear_cross_entropy" in ops_called(lambda: patched(**inputs))
