"""What `patch` changes in a trainer, what it reports, and what it leaves to TRL."""

import gc
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
import trl
from patch_models import assert_agree, batch, build, ops_called, step
from ragged_batches import Work, drops_padding, padded_batch
from trainer_runs import assert_same_run, make_trainer, ragged, run
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import distillation_trainer, utils

import hotops
from hotops.nn import functional


def fused_call(model, **options):
    return lambda: model(**batch(), fused_lm_head=True, **options)


def is_our_head(function):
    return any("log_probs" in name or "kl_div" in name for name in ops_called(function))


def plain_trainer(folder, device="cpu", cls=transformers.Trainer, **arguments):
    inputs = batch(rows=4)
    rows = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(4)]
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.05, "logging_steps": 1}
    options |= {"use_cpu": device == "cpu", "save_strategy": "no", "disable_tqdm": True}
    options["bf16"] = arguments.pop("bf16", False)
    settings = transformers.TrainingArguments(folder, report_to=[], **options)
    return cls(args=settings, train_dataset=rows, eval_dataset=rows, **arguments)


@pytest.mark.parametrize("source", ["model", "model_init"])
def test_transformers_trainer(source, device, tmp_path):
    def make():
        torch.manual_seed(0)
        given = build("llama") if source == "model" else lambda: build("llama")
        return plain_trainer(tmp_path, device, **{source: given})

    expected, trainer = run(make()), make()
    assert list(hotops.patch(trainer).models) == ["model"]
    assert_same_run(run(trainer), expected)
    assert "linear_cross_entropy" in ops_called(lambda: trainer.model(**batch(device)))


class ReadsOutput(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        loss = output[0] + output[1].square().mean()
        return (loss, output) if return_outputs else loss


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, *_):
        loss = model.train()(**inputs)[1].square().mean()
        loss.backward()
        return loss.detach()


class WrapsStep(transformers.Trainer):
    def training_step(self, *arguments):
        return super().training_step(*arguments)


@pytest.mark.parametrize("cls", [ReadsOutput, OwnStep, WrapsStep])
def test_a_loss_of_the_users_may_read_the_padding(cls, tmp_path):
    def make():
        torch.manual_seed(0)
        return plain_trainer(tmp_path, cls=cls, model=build("llama"))

    expected, trainer = run(make()), make()
    remark = hotops.patch(trainer).swapped["model"]
    assert_same_run(run(trainer), expected)
    is_kept = not drops_padding(trainer.model.train(), padded_batch())
    assert is_kept == ("keeps logits and padding" in remark) == (cls is not WrapsStep)


def test_a_model_that_accelerate_has_prepared(tmp_path):
    trainer = plain_trainer(tmp_path, model=build("llama"), bf16=True)
    model = trainer.accelerator.prepare_model(trainer.model)
    signature, inputs = inspect.signature(model.forward), batch()
    expected = model(**inputs).loss

    assert not hotops.patch(trainer).left_alone
    assert inspect.signature(model.forward) == signature
    assert "linear_cross_entropy" in ops_called(lambda: model(**inputs))
    assert 0 < abs(model(**inputs).loss - expected) < 0.02

    hotops.unpatch(trainer)
    assert not ops_called(lambda: model(**inputs))
    assert model(**inputs).loss == expected

    hotops.patch(trainer)
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert "linear_cross_entropy" in ops_called(lambda: model(**inputs))


def test_options_reach_each_model(tmp_path):
    trainer = make_trainer("DPO", tmp_path, bf16=True)
    for keep_logits in (False, True):
        hotops.patch(trainer, keep_logits=keep_logits)
        for model in (trainer.model, trainer.ref_model):
            assert (type(model(**batch()).logits) is torch.Tensor) == keep_logits


def test_the_report_names_each_model(tmp_path):
    report = hotops.patch(make_trainer("DPO", tmp_path))
    assert list(report.models) == ["model", "ref_model"]
    for name, each in report.models.items():
        assert f"{name}: hotops swapped {len(each.swapped)} modules" in str(report)
        assert report.swapped[name] == each.swapped[""]
        assert "linear_log_probs" in report.swapped[f"{name}.lm_head"]

    teachers = {"teacher_model": {"a": build("llama"), "b": build("qwen2")}}
    teachers["train_dataset"] = ragged("prompt").add_column("teacher_id", ["a"] * 8)
    report = hotops.patch(make_trainer("Distillation", tmp_path, extras=lambda: teachers))
    assert list(report.models) == ["model", "teacher_models['a']", "teacher_models['b']"]
    assert all("linear_kl_div" in each.swapped["lm_head"] for each in report.models.values())


@pytest.mark.parametrize("kind", ["DPO", "Distillation"])
def test_unpatch_undoes_it_and_nothing_else_changes(kind, tmp_path):
    def trl_state():
        owners = utils, distillation_trainer, type(trainer), ChunkedLogProbFunction
        return [dict(vars(owner)) for owner in owners]

    trainer = make_trainer(kind, tmp_path, bf16=True, max_steps=1)
    other = make_trainer(kind, tmp_path, bf16=True, max_steps=1)
    before, random_state = trl_state(), torch.get_rng_state()
    hotops.patch(trainer)
    hotops.patch(trainer)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert trl_state() == before
    assert not ops_called(other.evaluate)

    run(trainer)  # accelerate now wraps our forward.
    assert is_our_head(trainer.evaluate)
    hotops.unpatch(trainer)
    assert not ops_called(trainer.evaluate)
    assert not any(inspect.ismethod(each) and each.__self__ is trainer for each in added(trainer))
    hotops.patch(trainer)
    assert is_our_head(trainer.evaluate)


def added(trainer):
    return [value for name, value in vars(trainer).items() if hasattr(type(trainer), name)]


def test_a_model_goes_on_to_a_second_trainer(tmp_path):
    def second_run(prepare):
        first = make_trainer("SFT", tmp_path, max_steps=1)
        prepare(first)
        run(first)
        second = make_trainer("DPO", tmp_path, model_of=lambda: first.model, max_steps=1)
        prepare(second)
        return run(second), second.model

    expected, _ = second_run(lambda trainer: None)
    actual, model = second_run(hotops.patch)
    assert_same_run(actual, expected)
    assert is_our_head(fused_call(model))
    assert "linear_cross_entropy" in ops_called(lambda: model(**batch()))


def test_saved_files_are_the_same(tmp_path):
    def files(folder):
        trainer.save_model(tmp_path / folder)
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    trainer = make_trainer("SFT", tmp_path, bf16=True)
    expected = files("plain")
    hotops.patch(trainer)
    assert files("patched") == expected
    assert {"config.json", "model.safetensors"} <= expected.keys()


def test_nothing_keeps_a_patched_trainers_models_alive(tmp_path):
    trainer = make_trainer("DPO", tmp_path, bf16=True)
    hotops.patch(trainer)
    models = [weakref.ref(trainer.model), weakref.ref(trainer.ref_model)]
    del trainer
    gc.collect()
    assert [model() for model in models] == [None, None]


@pytest.mark.parametrize("use", ["sum", "weighted", "entropy", "twice"])
def test_sfts_head_has_the_right_gradients_for_any_loss(use, device, tmp_path):
    def gradients():
        output = model(**inputs, fused_lm_head=True)
        loss = (output.log_probs * weights).sum() if use == "weighted" else output.loss
        loss = loss + output.entropy.sum() if use == "entropy" else loss
        model.zero_grad()
        if use == "twice":
            loss.backward(retain_graph=True)
        loss.backward()
        return {name: each.grad for name, each in model.named_parameters()}

    trainer = make_trainer("SFT", tmp_path, device, config={"tie_word_embeddings": True})
    model, inputs, weights = trainer.model, batch(device), torch.rand(3, 12, device=device)
    expected = gradients()
    hotops.patch(trainer)
    assert_agree(gradients(), expected)
    computes_logits_again = "_linear_log_probs_backward" in ops_called(gradients)
    assert computes_logits_again == (use in ("weighted", "entropy"))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "Distillation"])
def test_padding_and_unscored_tokens_are_skipped(kind, tmp_path, monkeypatch):
    def work(prepare):
        columns = ["prompt", "completion"] if kind == "SFT" else None
        trainer = make_trainer(kind, tmp_path, columns=columns, pad_to_multiple_of=32)
        prepare(trainer)
        with Work() as work:
            trainer.evaluate()
        return work

    def counted(function):
        return lambda rows, *args, **kwargs: (
            head_rows.append(len(rows)) or function(rows, *args, **kwargs)
        )

    head_rows = []
    for name in ("linear_log_probs", "linear_kl_div"):
        monkeypatch.setattr(functional, name, counted(getattr(functional, name)))
    plain, patched = work(id), work(hotops.patch)
    assert 0 < patched.attended < 0.6 * plain.attended
    assert 0 < head_rows[-1] < 0.5 * 32 * (8 if kind == "DPO" else 4)


def test_a_label_may_score_the_padding_before_it(device, tmp_path):
    trainer, inputs = make_trainer("SFT", tmp_path, device), padded_batch("left", device)
    expected = step(trainer.model, inputs | {"fused_lm_head": True})
    hotops.patch(trainer)
    assert drops_padding(trainer.model, inputs | {"fused_lm_head": True})
    assert_agree(step(trainer.model, inputs | {"fused_lm_head": True}), expected)


def test_a_call_that_scores_sets_of_tokens_gets_trls_head(tmp_path):
    def outputs():
        output = trainer.model(**inputs, fused_lm_head=True, support_ids=ids, score_ids=ids)
        return {"log_probs": output.log_probs, "scores": output.score_log_probs}

    trainer, inputs = make_trainer("SFT", tmp_path), batch()
    ids = torch.stack([inputs["input_ids"], inputs["input_ids"] - 1], -1)
    expected = outputs()
    trainer.vllm_generation = SimpleNamespace(return_sampling_mask=True)
    assert "vLLM" in hotops.patch(trainer).left_alone["model.lm_head"]
    assert_agree(outputs(), expected)


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_a_weight_that_deepspeed_partitions_gets_trls_head(kind, tmp_path):
    expected = make_trainer(kind, tmp_path).evaluate()["eval_loss"]
    hotops.patch(trainer := make_trainer(kind, tmp_path))
    trainer.model.lm_head.weight.ds_id = 0
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert not is_our_head(trainer.evaluate)


class OtherArguments(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, *arguments):
        return ChunkedLogProbFunction.forward(ctx, *arguments)


class OtherResults(ChunkedLogProbFunction):
    @classmethod
    def apply(cls, hidden, *arguments):
        return super().apply(2 * hidden, *arguments)


class OtherGradients(ChunkedLogProbFunction):
    @staticmethod
    def backward(ctx, gradient, *others):
        return ChunkedLogProbFunction.backward(ctx, gradient.clamp(min=0), *others)


@pytest.mark.parametrize("function", [OtherArguments, OtherResults, OtherGradients])
def test_a_head_that_computes_something_else_is_kept(function, tmp_path, monkeypatch):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", function)
    trainer = make_trainer("SFT", tmp_path)
    report = hotops.patch(trainer)
    assert "TRL keeps its own head" in report.left_alone["model.lm_head"]
    assert function.__name__ in str(report)
    assert "model.model.norm" in report.swapped
    assert not is_our_head(fused_call(trainer.model))


def test_a_head_that_is_replaced_after_the_patch_runs(tmp_path, monkeypatch):
    trainer = make_trainer("SFT", tmp_path)
    hotops.patch(trainer)
    assert is_our_head(fused_call(trainer.model))
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", OtherResults)
    assert not is_our_head(fused_call(trainer.model))


def test_an_unknown_forward_is_kept(tmp_path):
    trainer = make_trainer("SFT", tmp_path)
    theirs = trainer.model.forward
    trainer.model.forward = forward = lambda **inputs: theirs(**inputs)
    assert "TRL keeps its own head" in hotops.patch(trainer).left_alone["model.lm_head"]
    assert trainer.model.forward is forward


class ScaledLoss(trl.SFTTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class ReadsLogits(trl.SFTTrainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        return logits.square().mean()


class OwnDivergence(trl.DistillationTrainer):
    def _compute_loss(self, *arguments):
        loss, *metrics = super()._compute_loss(*arguments)
        return 2 * loss, *metrics


@pytest.mark.parametrize(
    ("kind", "cls", "is_followed"),
    [
        ("SFT", ScaledLoss, True),
        ("SFT", ReadsLogits, False),
        ("Distillation", OwnDivergence, False),
    ],
)
def test_subclasses(kind, cls, is_followed, tmp_path):
    expected = run(make_trainer(kind, tmp_path, cls=cls, max_steps=1))
    trainer = make_trainer(kind, tmp_path, cls=cls, max_steps=1)
    assert ("model.lm_head" in hotops.patch(trainer).swapped) == is_followed
    assert_same_run(run(trainer), expected)
    assert is_our_head(trainer.evaluate) == is_followed
