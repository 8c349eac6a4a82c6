"""The loss's options, and when the logits are there."""

import copy
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.utils import convert_to_fp32
from patch_models import (
    VOCAB,
    assert_same_step,
    batch,
    build,
    error,
    ops_called,
    pair,
    patched_copy,
)
from torch import nn
from torch.nn.parallel import gather
from transformers import PreTrainedModel
from transformers.loss import loss_utils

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
        len,
        bool,
        list,
        sum,
        reversed,
        lambda logits: [row for row, _ in zip(logits, range(3), strict=False)],
        lambda logits: print(*logits),
        lambda logits: logits[0],
        lambda logits: 0.0 in logits,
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


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_training_call_gives_the_loss_and_the_logits(strict):
    plain, patched = pair("llama", num_hidden_layers=1)
    ids, other_ids = (batch()["input_ids"] for _ in range(2))
    options = {"labels": ids.clone(), "use_cache": False}
    program = torch.export.export(patched, (ids,), options, strict=strict).module()
    ours, theirs = (model(other_ids, **options) for model in (program, plain))
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits))


def _scaled(function):
    @functools.wraps(function)
    def scaled(*args, **kwargs):
        return 3 * function(*args, **kwargs)

    return scaled


def _three_times_the_mean(source, target, *args, **kwargs):
    return 3 * source.log_softmax(-1).gather(1, target.clamp(min=0)[:, None]).mean()


def _wrapping(owner, name):
    return lambda scope, cls: scope.setattr(owner, name, _scaled(getattr(owner, name)))


LOSS_REPLACEMENTS = {
    "method": lambda scope, cls: scope.setattr(
        cls, "loss_function", staticmethod(_scaled(loss_utils.ForCausalLMLoss)), raising=False
    ),
    "property": lambda scope, cls: scope.setattr(
        PreTrainedModel, "loss_function", property(lambda _: _scaled(loss_utils.ForCausalLMLoss))
    ),
    "mapping": lambda scope, cls: scope.setitem(
        loss_utils.LOSS_MAPPING, "ForCausalLM", _scaled(loss_utils.ForCausalLMLoss)
    ),
    "mapping and module": lambda scope, cls: (
        _wrapping(loss_utils, "ForCausalLMLoss")(scope, cls),
        scope.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForCausalLMLoss),
    ),
    "fixed_cross_entropy": _wrapping(loss_utils, "fixed_cross_entropy"),
    "partial": lambda scope, cls: scope.setattr(
        loss_utils, "fixed_cross_entropy", functools.partial(_three_times_the_mean)
    ),
    "code": lambda scope, cls: scope.setattr(
        loss_utils.fixed_cross_entropy, "__code__", _three_times_the_mean.__code__
    ),
    "cross_entropy": _wrapping(nn.functional, "cross_entropy"),
    "nn": lambda scope, cls: scope.setattr(
        loss_utils,
        "nn",
        SimpleNamespace(
            functional=SimpleNamespace(pad=nn.functional.pad, cross_entropy=_three_times_the_mean)
        ),
    ),
}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("replacement", LOSS_REPLACEMENTS)
def test_a_replaced_loss_is_followed(replacement, family, monkeypatch):
    plain, patched_before = pair(family, num_hidden_layers=1)
    inputs = batch()
    stock_loss = plain(**inputs).loss
    LOSS_REPLACEMENTS[replacement](monkeypatch, type(plain))
    assert error(plain(**inputs).loss, stock_loss) > 1
    for model in (patched_before, patched_copy(plain), copy.deepcopy(patched_before)):
        for training in (True, False):
            assert_same_step(model.train(training), plain.train(training), inputs)
    monkeypatch.undo()
    assert "linear_cross_entropy" in ops_called(lambda: patched_before.train()(**inputs))


@pytest.mark.parametrize("replacement", ["method", "mapping", "fixed_cross_entropy"])
def test_a_compiled_model_follows_a_replaced_loss(replacement, monkeypatch):
    torch.compiler.reset()
    plain, patched = pair("gpt2", num_hidden_layers=1)
    compiled, inputs = torch.compile(patched, backend="eager"), batch()
    assert_same_step(compiled, plain, inputs)
    LOSS_REPLACEMENTS[replacement](monkeypatch, type(plain))
    assert_same_step(compiled, plain, inputs)


def test_the_report_names_a_replaced_loss(monkeypatch):
    LOSS_REPLACEMENTS["fixed_cross_entropy"](monkeypatch, None)
    reason = "LlamaForCausalLM: other code has replaced fixed_cross_entropy"
    assert hotops.patch(build("llama")).left_alone == {"": reason}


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
