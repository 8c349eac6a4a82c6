"""A patched mixture of experts on two ranks, against the plain model in one process."""

import copy
import importlib.util
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import World
from test_data_parallel import assert_same_gradients
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hotops


def _fully_sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _expert_parallel(model, mesh, implementation):
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    plan = {
        f"model.{name.replace('*', str(layer))}": style
        for layer in range(model.config.num_hidden_layers)
        for name, style in model.config.base_model_ep_plan.items()
    }
    return apply_expert_parallelism(model, mesh, mesh, plan, implementation)


def _train(world):
    from patch_models import ops_called, patched_copy
    from tiny_models import VOCAB, tiny_model

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, world.device)
    plain, ids = tiny_model("qwen3_moe"), torch.randint(3, VOCAB, (4, 9))

    def check(model, rows, is_fused=True):
        called = ops_called(lambda: model(rows, labels=rows, use_cache=False).loss.backward())
        assert ("_moe_backward" in called) == is_fused
        assert_same_gradients(model, expected, 2e-5)

    expected = copy.deepcopy(plain)
    expected(ids, labels=ids, use_cache=False).loss.backward()
    mine = ids[dist.get_rank() :: world.size]
    check(DistributedDataParallel(patched_copy(plain)), mine)
    check(_fully_sharded(patched_copy(plain), mesh), mine)
    model = _fully_sharded(copy.deepcopy(plain), mesh)
    hotops.patch(model)
    model.gradient_checkpointing_enable()
    check(model, mine)

    if importlib.util.find_spec("transformers.distributed.expert_parallel"):
        for implementation in ("all_reduce", "all_to_all"):
            check(_expert_parallel(patched_copy(plain), mesh, implementation), ids)
        model = _expert_parallel(copy.deepcopy(plain), mesh, "auto")
        assert "model.layers.0.mlp.experts" in hotops.patch(model).left_alone
        check(model, ids, is_fused=False)


def test_data_and_expert_parallelism(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patch")
    World(2).run(_train)
