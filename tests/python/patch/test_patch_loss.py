"""The loss's options, and when the logits are there."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import convert_to_fp32
from patch_models import (
    VOCAB,
    assert_same_step,
    batch,
    build,
    error,
    is_unread,
    ops_called,
    pair,
    patched_copy,
    step,
)
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
    PreTrainedModel,
)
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
    assert is_unread(ours.logits)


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
    model = patched_copy(build("llama", device).to(dtype), keep_logits=True)
    inputs = batch(device)
    output = model(**inputs)
    logits, target = output.logits[:, :-1].float(), inputs["labels"][:, 1:]
    assert output.logits.dtype == dtype
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(logits.mT, target))
    assert "cross_entropy" in ops_called(lambda: model(**inputs))


def _tiny(model_type, device, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCAB}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    if model_type == "llava":
        vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"intermediate_size": 8, "image_size": 4, "patch_size": 2}
        config = LlavaConfig(text_config=sizes, vision_config=vision, image_token_index=1)
        return LlavaForConditionalGeneration(config).to(device)
    config = AutoConfig.for_model(model_type, **sizes | options)
    return AutoModelForCausalLM.from_config(config).to(device).train()


_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
HEADS = {
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "gemma2": {"final_logit_softcapping": 0.7},
    "phi": {},  # Its head has a bias.
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4},
    "roberta": {"is_decoder": True, **_NO_DROPOUT},  # Its head is inside a small module.
    "llava": {},
}


@pytest.mark.parametrize("model_type", HEADS)
def test_what_models_do_to_their_logits(model_type, device):
    plain = _tiny(model_type, device, **HEADS[model_type])
    patched, inputs = patched_copy(plain), batch(device)
    if model_type == "llava":
        inputs["input_ids"][:, :4] = 1
        inputs["pixel_values"] = torch.randn(3, 3, 4, 4).to(device)
    torch.testing.assert_close(step(patched, inputs), step(plain, inputs))
    for training in (True, False):
        with torch.set_grad_enabled(training):
            ours, theirs = (model.train(training)(**inputs) for model in (patched, plain))
        assert is_unread(ours.logits)
        torch.testing.assert_close(ours.loss, theirs.loss)
        computed = inputs["attention_mask"].bool() if training else ...
        torch.testing.assert_close(ours.logits[computed], theirs.logits[computed])


def _step_that_also_reads(model, inputs):
    """Accuracy, as trainers log it, and a second loss."""
    model.zero_grad()
    output = model(**inputs, use_cache=False)
    with torch.no_grad():
        guesses = output.logits[..., :-1, :].contiguous().argmax(-1)
    (output.loss + torch.logsumexp(output.logits, -1).square().mean()).backward()
    return [guesses, output.loss, *(parameter.grad for parameter in model.parameters())]


def test_logits_read_after_a_fused_loss_have_their_gradient(device):
    inputs = batch(device) | {"attention_mask": None}  # The logits of padding would mean nothing.
    theirs, ours = (_step_that_also_reads(model, inputs) for model in pair("gemma2", device))
    torch.testing.assert_close(ours, theirs)


def test_accelerates_cast_leaves_the_logits_unread(device):
    plain, patched = (model.bfloat16() for model in pair("gemma2", device))
    inputs = batch(device) | {"attention_mask": None}
    logits = convert_to_fp32(patched(**inputs)).logits
    assert (is_unread(logits), logits.dtype) == (True, torch.float32)
    assert error(logits, plain(**inputs).logits) < 0.03


class Total(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sum())


def _compiled(model, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=fullgraph)


def test_a_compiled_model_fuses_its_loss_and_gives_logits_later(device):
    plain = build("gemma2", device, num_hidden_layers=0)
    plain.lm_head = nn.Linear(32, VOCAB, device=device)  # With a bias.
    patched, inputs = patched_copy(plain), batch(device)
    compiled = _compiled(patched)
    theirs, ours = (_step_that_also_reads(model, inputs) for model in (plain, compiled))
    torch.testing.assert_close(ours, theirs)

    logits = convert_to_fp32(compiled(**inputs, use_cache=False)).logits
    assert is_unread(logits)
    with pytest.raises(RuntimeError, match=r"Pass logits\.clone\(\)"):
        Total.apply(logits)  # It would lose the gradient.
    assert Total.apply(compiled(**inputs, use_cache=False).logits.clone()).requires_grad
    patched.lm_head.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="weight has changed"):
        logits.argmax(-1)


def test_a_compiled_step_may_read_the_logits():
    plain, patched = pair("gemma2", num_hidden_layers=0)
    inputs = batch()

    def loss_of(model):
        output = convert_to_fp32(model(**inputs, use_cache=False))
        return output.loss + (1 - output.logits[:, 1:]).square().mean()

    ours, theirs = _compiled(loss_of, "eager")(patched), loss_of(plain)
    grads = [torch.autograd.grad(x, m.parameters()) for x, m in ((ours, patched), (theirs, plain))]
    torch.testing.assert_close((ours, grads[0]), (theirs, grads[1]))


def test_a_graph_break_keeps_the_loss_fused():
    plain, patched = pair("gemma2", num_hidden_layers=0)
    patched.model.norm.register_forward_hook(torch.compiler.disable(lambda *_: None))
    compiled, inputs = _compiled(patched, "eager", fullgraph=False), batch() | {"use_cache": False}
    assert_same_step(compiled, plain, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert is_unread(compiled(**inputs).logits)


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
    "bound method": lambda scope, cls: scope.setattr(
        cls, "loss_function", lambda _, *a, **k: 3 * loss_utils.ForCausalLMLoss(*a, **k), False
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


@pytest.mark.parametrize(
    "replacement", ["method", "bound method", "property", "mapping", "fixed_cross_entropy"]
)
def test_a_compiled_model_follows_a_replaced_loss(replacement, monkeypatch):
    torch.compiler.reset()
    plain, patched = pair("gpt2", num_hidden_layers=1)
    compiled, inputs = torch.compile(patched, backend="eager"), batch()
    assert_same_step(compiled, plain, inputs)
    LOSS_REPLACEMENTS[replacement](monkeypatch, type(plain))
    assert_same_step(compiled, plain, inputs)


def test_a_replaced_loss_that_calls_cross_entropy_is_fused(monkeypatch):
    LOSS_REPLACEMENTS["fixed_cross_entropy"](monkeypatch, None)
    assert is_unread(patched_copy(build("llama"))(**batch()).logits)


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
