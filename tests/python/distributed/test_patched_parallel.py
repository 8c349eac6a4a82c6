"""Patched models under DDP and FSDP2, against the plain model in one process."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import World, each_world
from test_data_parallel import assert_same_gradients, mean_over_ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import hotops
from hotops.nn import functional


@pytest.fixture(autouse=True)
def _tiny_models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "patch")


def _shard(model, mesh, head):
    body = model.base_model
    layers = body.h if hasattr(body, "h") else body.layers
    heads = {
        "tied": [[model.get_input_embeddings(), model.lm_head]],
        "untied": [model.lm_head],
        "tied in the root": [],
    }
    for unit in [*layers, *heads[head], model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def _check_steps(model, plain, world):
    from ragged_batches import padded_batch

    plain.zero_grad()
    for padding in ("right", "both"):  # The ranks' token counts differ.
        inputs = padded_batch(padding, world.device, rows=6, length=13)
        del inputs["use_cache"]
        if padding == "right":  # Of three ranks, one has no padding.
            inputs["attention_mask"][::3] = 1
        inputs["labels"][world.size - 1 :: 3] = -100  # Of three ranks, one has no target.
        mine = {name: rows[dist.get_rank() :: world.size] for name, rows in inputs.items()}
        tokens = (inputs["labels"][:, 1:] != -100).sum()
        fused = functional.linear_cross_entropy
        with mock.patch.object(functional, "linear_cross_entropy", wraps=fused) as calls:
            loss = model(**mine, num_items_in_batch=tokens, use_cache=False).loss * world.size
        assert calls.call_count == 1
        expected = plain(**inputs).loss
        loss.backward()
        expected.backward()
        torch.testing.assert_close(mean_over_ranks(loss), expected)
    assert_same_gradients(model, plain, 2e-5)


def _train(world):
    from patch_models import FAMILIES, build, patched_copy

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, world.device)
    for family in FAMILIES if world == World(2) else ["llama"]:
        plain = build(family, world.device, tie_word_embeddings=True)
        _check_steps(DistributedDataParallel(patched_copy(plain)), plain, world)
        _check_steps(_shard(patched_copy(plain), mesh, "tied"), plain, world)

    for head in ("tied in the root", "untied"):
        plain = build("gemma2", world.device, tie_word_embeddings=head != "untied")
        model = _shard(copy.deepcopy(plain), mesh, head)
        hotops.patch(model)
        model.gradient_checkpointing_enable()
        _check_steps(model, plain, world)

    if world == World(2):
        _check_float16_outputs(mesh)


def _check_float16_outputs(mesh):
    """FSDP casts what the head returns, and the sum of these losses is beyond float16."""
    from patch_models import batch, build, patched_copy

    plain, inputs = build("llama"), batch(rows=8, length=60)
    with torch.no_grad():
        plain.lm_head.weight *= 300
    tokens = (inputs["labels"][:, 1:] != -100).sum()
    expected = plain(**inputs).loss
    assert expected * tokens > torch.finfo(torch.float16).max
    model = patched_copy(plain)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.half))
    loss = fully_shard(model, mesh=mesh)(**inputs, num_items_in_batch=tokens).loss
    torch.testing.assert_close(loss, expected)


@each_world
def test_patched_models_train_as_plain_ones_in_one_process(world):
    world.run(_train)


def _reduced_bytes(_world):
    from patch_models import batch, build, patched_copy

    sizes = []

    def count(group, bucket):
        sizes.append(bucket.buffer().nbytes)
        return allreduce_hook(group, bucket)

    model = DistributedDataParallel(patched_copy(build("llama")))
    model.register_comm_hook(None, count)
    model(**batch()).loss.backward()
    return sum(sizes), sum(parameter.numel() for parameter in model.parameters())


def test_ddp_reduces_each_gradient_once():
    for reduced, parameters in World(2).run(_reduced_bytes):
        assert reduced == 4 * parameters
