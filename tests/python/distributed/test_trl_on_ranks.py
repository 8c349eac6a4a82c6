"""Patched TRL trainers under DDP and FSDP2, against the plain ones."""

import os
from pathlib import Path

import torch.distributed as dist
from ranks import World
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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
    _compare_sharded(world, folder)  # In the same processes, as importing TRL is slow.


def _compare_sharded(world, folder):
    """accelerate has no FSDP on the CPU, so this shards the model and takes SFT's step itself."""
    from patch_models import assert_agree, step
    from ragged_batches import padded_batch
    from trainer_runs import make_trainer

    mesh = init_device_mesh("cpu", (world.size,))
    inputs = padded_batch(rows=2 + dist.get_rank()) | {"fused_lm_head": True}
    for shards_head in (False, True):
        outcomes = []
        for prepare in (hotops.patch, id):
            prepare(trainer := make_trainer("SFT", folder))
            model = trainer.model
            for module in (*model.model.layers, *[model.lm_head] * shards_head, model):
                fully_shard(module, mesh=mesh)
            gradients = step(model, inputs)
            loss = gradients.pop("loss")
            outcomes.append({"loss": loss} | {n: g.full_tensor() for n, g in gradients.items()})
        assert_agree(*outcomes)


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patch")
    World(2).run(_compare, tmp_path)
