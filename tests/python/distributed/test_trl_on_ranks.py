"""Patched TRL trainers under DDP, against the plain ones. The ranks' token counts differ."""

import os
from pathlib import Path

import torch.distributed as dist
from ranks import World

import hotops


def _compare(world, folder):
    from trainer_runs import assert_same_run, lora, make_trainer, run

    places = {"RANK": dist.get_rank(), "WORLD_SIZE": world.size}
    os.environ |= {f"{at}{name}": str(x) for name, x in places.items() for at in ("", "LOCAL_")}

    def without_labels_on_one_rank(trainer):
        collate = trainer.data_collator

        def collate_unscored(rows):
            inputs = collate(rows)
            return inputs | {"labels": inputs["labels"].fill_(-100)}

        if dist.get_rank() == 1:
            trainer.data_collator = collate_unscored

    cases = [
        ("SFT", {"gradient_accumulation_steps": 2}, without_labels_on_one_rank),
        ("DPO", {"peft": lora}, id),
        ("GRPO", {}, id),
        ("Distillation", {}, id),
    ]
    for kind, options, change in cases:
        outcomes = []
        for prepare in (hotops.patch, id):
            trainer = make_trainer(kind, folder, per_device_train_batch_size=2, **options)
            change(trainer)
            prepare(trainer)
            outcomes.append(run(trainer))
            assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        assert_same_run(*outcomes)


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patch")
    World(2).run(_compare, tmp_path)
