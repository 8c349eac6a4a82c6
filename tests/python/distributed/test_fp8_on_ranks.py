"""FP8 layers under DDP and FSDP2, against the same model in one process."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import World
from test_data_parallel import assert_same_gradients
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hotops
from hotops._patch._rules import fp8


def _train(world):
    from patch_models import batch, build, patched_copy

    fp8._MIN_RATIO = 0
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, world.device)
    plain, inputs = build("qwen3", world.device), batch(world.device)
    sharded = copy.deepcopy(plain)
    for unit in [*sharded.model.layers, sharded]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    hotops.patch(sharded, fp8=True)
    for model in DistributedDataParallel(patched_copy(plain, fp8=True)), sharded:
        alone = patched_copy(plain, fp8=True)
        for _ in range(2):  # FSDP2 gathers the changed weights into the same storage.
            for each in model, alone:
                each.zero_grad()
                each(**inputs, use_cache=False).loss.backward()
            assert_same_gradients(model, alone, 2e-5)
            with torch.no_grad():
                for parameter in *model.parameters(), *alone.parameters():
                    parameter.mul_(0.75)


def test_ranks_with_one_batch_get_the_gradients_of_one_process(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patch")
    World(2).run(_train)
