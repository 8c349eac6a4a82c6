"""TRL's trainers, patched, against the plain ones."""

import pytest
import torch
from patch_models import build, error
from peft import PromptTuningConfig
from trainer_runs import assert_same_run, first_gradient, lora, make_trainer, ragged, run
from transformers import MixtralConfig, MixtralForCausalLM
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

import hotops

KINDS = ["SFT", "DPO", "GRPO", "Distillation"]
PAIRS = {"columns": ["prompt", "completion"]}
# A scale on the logits, and rows of the head that are beyond the vocabulary.
SCALED = {"config": {"logit_scale": 0.6, "unpadded_vocab_size": 101, "vocab_size": 104}}


def prompt_tuning():
    return PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 101}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads))


def two_teachers():
    data = ragged("prompt").add_column("teacher_id", list("abbaabaa"))
    teachers = {"a": build("qwen3"), "b": build("gemma2", hidden_size=48)}
    return {"teacher_model": teachers, "train_dataset": data, "eval_dataset": data}


CASES = {
    "sft-padded": ("SFT", {"gradient_accumulation_steps": 2, "family": "gemma2"}),
    "sft-packed": ("SFT", {"packing": True, "max_length": 20, "per_device_train_batch_size": 2}),
    "sft-wrapped": ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 20}),
    "sft-padding_free": ("SFT", {"padding_free": True, "max_length": None, "family": "mistral"}),
    "sft-completions-dft": ("SFT", PAIRS | SCALED | {"loss_type": "dft"}),
    "sft-lora": ("SFT", PAIRS | {"peft": lora, "gradient_checkpointing": False}),
    "sft-prompt_tuning": ("SFT", {"peft": prompt_tuning}),
    # On Hopper, TRL would pad to 128 tokens, which is more than this GPT-2 has positions.
    "sft-neftune": ("SFT", {"neftune_noise_alpha": 5.0, "family": "gpt2", "pad_to_multiple_of": 8}),
    "sft-selective": ("SFT", {"gradient_checkpointing_kwargs": {"selective": True}}),
    "sft-experts": ("SFT", {"model_of": experts, "router_aux_loss_coef": 0.1}),
    "dpo": ("DPO", {"family": "gemma2", "use_weighting": True, "gradient_accumulation_steps": 2}),
    "dpo-lora": ("DPO", {"peft": lora, "loss_type": ["ipo", "sft"], "ld_alpha": 0.5}),
    "kto": ("KTO", {}),
    "grpo": ("GRPO", {"entropy_coef": 0.1, "num_iterations": 2, "gradient_accumulation_steps": 2}),
    "grpo-sampling-lora": ("GRPO", {"peft": lora, "samples": True, "family": "qwen3"}),
    "grpo-float32_head": ("GRPO", {"cast_lm_head_to_fp32": True}),
    "rloo": ("RLOO", {}),
    "distillation": ("Distillation", {"beta": 0.0, "gradient_accumulation_steps": 2}),
    "distillation-lora": ("Distillation", {"beta": 1.0, "peft": lora, "samples": True}),
    "distillation-teachers": ("Distillation", {"beta": 0.3, "extras": two_teachers}),
}


@pytest.fixture
def forbid_their_heads(monkeypatch):
    def fail(*arguments):
        raise AssertionError("TRL's head ran")

    def forbid():
        for function in (ChunkedLogProbFunction, ChunkedDivergenceFunction):
            monkeypatch.setattr(function, "forward", fail)

    return forbid


@pytest.mark.parametrize("case", CASES)
def test_a_run_equals_the_plain_trainers(case, device, tmp_path, forbid_their_heads):
    kind, options = CASES[case]
    expected = run(make_trainer(kind, tmp_path, device, **options))
    trainer = make_trainer(kind, tmp_path, device, **options)
    report = hotops.patch(trainer)
    assert not report.left_alone
    forbid_their_heads()
    assert_same_run(run(trainer), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_is_as_accurate_as_in_the_plain_trainer(
    kind, device, tmp_path, forbid_their_heads
):
    exact = run(make_trainer(kind, tmp_path, device, max_steps=1))
    plain = run(make_trainer(kind, tmp_path, device, max_steps=1, bf16=True))
    trainer = make_trainer(kind, tmp_path, device, max_steps=1, bf16=True)
    assert not hotops.patch(trainer).left_alone
    forbid_their_heads()
    ours = run(trainer)

    def gradient_error(outcome):
        return error(first_gradient(outcome), first_gradient(exact))

    assert gradient_error(plain) / 4 < gradient_error(ours) < 2 * gradient_error(plain) < 0.2
    smooth = [name for name in plain.logs if "accurac" not in name]  # Rounding flips near ties.
    torch.testing.assert_close(
        *({name: each.logs[name] for name in smooth} for each in (ours, plain)),
        rtol=0.03,
        atol=0.01,
    )


@pytest.mark.parametrize("case", ["sft-padded", "sft-packed", "dpo", "grpo", "distillation"])
def test_models_that_were_patched_before_the_trainer_was_built(case, device, tmp_path):
    kind, options = CASES[case]
    expected = run(make_trainer(kind, tmp_path, device, **options))
    trainer = make_trainer(kind, tmp_path, device, before=hotops.patch, **options)
    assert_same_run(run(trainer), expected)


def test_offloaded_activations(cuda, tmp_path):
    options = {"activation_offloading": True}
    expected = run(make_trainer("SFT", tmp_path, cuda, **options))
    hotops.patch(trainer := make_trainer("SFT", tmp_path, cuda, **options))
    assert_same_run(run(trainer), expected)
