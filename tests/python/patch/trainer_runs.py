"""Tiny TRL trainers, and what a short run of one leaves behind."""

import os
import random
from types import SimpleNamespace
from unittest import mock

import datasets
import huggingface_hub
import tokenizers
import torch
import transformers
import trl
from patch_models import VOCAB, build, error
from peft import LoraConfig

# TRL's trainers would report their use to the Hub.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.disable_progress_bars()

WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{index}" for index in range(3, VOCAB))]
ROWS = 8


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )


def ragged(*columns):
    draw = random.Random(0)

    def text():
        return "".join(f" {word}" for word in draw.choices(WORDS[3:], k=draw.randint(2, 11)))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(ROWS)])


def lora():
    # At PEFT's default scale, random adapters make the plain float32 gradient wrong by 5e-5.
    return LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)


def length_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _scripted_generate(model):
    """Completions of ragged lengths that don't depend on the weights, and so not on rounding."""
    generator = torch.Generator().manual_seed(0)

    def generate(input_ids, **_):
        rows = len(input_ids)
        ids = torch.randint(3, VOCAB, (rows, 8), generator=generator)
        ends = torch.randint(1, 9, (rows, 1), generator=generator)
        ids = ids.masked_fill(torch.arange(8) == ends, 2).masked_fill(torch.arange(8) > ends, 0)
        return torch.cat([input_ids, ids.to(input_ids.device)], 1)

    model.generate = generate


def make_trainer(
    kind,
    folder,
    device="cpu",
    *,
    family="llama",
    config=None,
    peft=None,
    columns=None,
    cls=None,
    model_of=None,
    before=lambda model: None,
    samples=False,
    extras=dict,
    **options,
):
    """`before` is given each model before the trainer is. `options` go to TRL's config."""
    torch.manual_seed(0)
    model = model_of() if model_of else build(family, **config or {})
    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "optim": "sgd",  # Adam would magnify rounding.
        "learning_rate": 0.05,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": device == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = {"peft_config": peft and peft()}
    if kind in ("GRPO", "RLOO", "Distillation"):
        settings |= {"max_completion_length": 8, "temperature": 0.8}
        if not samples:
            _scripted_generate(model)
    if kind in ("GRPO", "RLOO"):
        model.config.name_or_path = str(folder / "reference")  # TRL loads it from there.
        build(family, **config or {}).save_pretrained(model.config.name_or_path)
        if torch.distributed.is_initialized():  # Only the first rank saves.
            torch.distributed.barrier()
        settings |= {"num_generations": 2, "beta": 0.1}
        arguments["reward_funcs"] = length_reward
    elif kind in ("DPO", "KTO") and peft is None:
        arguments["ref_model"] = build(family, **config or {})
    elif kind == "Distillation":
        arguments["teacher_model"] = build("gemma2", hidden_size=48)
    arguments |= extras()
    for each in (model, *arguments.values()):
        if isinstance(each, torch.nn.Module):
            before(each)

    preferences = "prompt", "chosen", "rejected"
    usual = {"SFT": ["text"], "DPO": preferences, "KTO": preferences}.get(kind, ["prompt"])
    data = ragged(*columns or usual)
    trainer = (cls or getattr(trl, f"{kind}Trainer"))(
        model=model,
        args=getattr(trl, f"{kind}Config")(os.fspath(folder), **settings | options),
        processing_class=tokenizer(),
        **{"train_dataset": data, "eval_dataset": data.select(range(4))} | arguments,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class _Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        named = model.named_parameters()
        self.steps.append({name: p.grad.clone() for name, p in named if p.grad is not None})


def run(trainer):
    """Trains and evaluates. Returns each step's gradients, and all that was logged but times."""
    trainer.add_callback(gradients := _Gradients())
    with mock.patch("gc.collect"):  # Trainer's calls of it would take most of the time.
        trainer.train()
    trainer.evaluate()
    logs = {
        f"{name} {index}": value
        for index, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not name.endswith(("time", "per_second"))
    }
    return SimpleNamespace(gradients=gradients.steps, logs=logs)


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual.logs, expected.logs, rtol=1e-4, atol=1e-5)
    assert len(actual.gradients) == len(expected.gradients) > 0
    for ours, theirs in zip(actual.gradients, expected.gradients, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert error(ours[name], theirs[name]) < 2e-4, name


def first_gradient(outcome):
    return torch.cat([each.flatten() for each in outcome.gradients[0].values()])
