"""AdamW under DDP, FSDP2 and other DTensor layouts, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import World, each_world
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from hotops.optim import AdamW

OPTIONS = {"lr": 0.01, "eps": 1e-3}  # With a large epsilon, a wrong clip factor shows.


def make_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 1)).to(device, dtype)


def train(model, optimizer, steps, ranks, clip=None):
    like = next(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            x = torch.randn(5, 7, generator=torch.Generator().manual_seed(10 * step + rank))
            (model(x.to(like.device, like.dtype)).square().mean() / len(ranks)).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def local_values(model):
    return [p.to_local().detach().clone() for p in model.parameters()]


def check_ddp(world):
    model = make_model(world.device, torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    train(model, AdamW(model.parameters(), max_grad_norm=0.1), range(4), [dist.get_rank()])
    return [p.detach() for p in model.parameters()]


def check_fsdp(world, folder):
    def sharded(dtype):
        model = make_model(world.device, dtype)
        fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, world.device))
        return model, AdamW(model.parameters(), max_grad_norm=0.1, **OPTIONS)

    own = [dist.get_rank()]
    plain = make_model(world.device)
    train(plain, torch.optim.AdamW(plain.parameters(), **OPTIONS), range(3), range(world.size), 0.1)
    model, optimizer = sharded(torch.float32)
    train(model, optimizer, range(3), own)
    for part, whole in zip(local_values(model), plain.parameters(), strict=True):
        first = dist.get_rank() * -(-len(whole) // world.size)
        torch.testing.assert_close(part, whole[first : first + len(part)])

    unbroken, resumed = sharded(torch.bfloat16), sharded(torch.bfloat16)
    train(*unbroken, range(2), own)
    dcp.save(dict(zip("mo", get_state_dict(*unbroken), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    for model, optimizer in (unbroken, resumed):
        train(model, optimizer, range(2, 4), own)
    torch.testing.assert_close(local_values(resumed[0]), local_values(unbroken[0]), rtol=0, atol=0)


def check_data_parallel(world, folder):
    check_fsdp(world, folder)
    return check_ddp(world)


@each_world
def test_fsdp_matches_one_process_and_resumes_and_ddp_replicas_stay_equal(world, tmp_path):
    first, *others = world.run(check_data_parallel, tmp_path)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def check_mixed_meshes(world):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    layouts = [
        (grid, [Replicate(), Shard(0)]),
        (grid, [Shard(0), Shard(1)]),
        (grid["model"], [Shard(1)]),
        (grid["data"], [Replicate()]),
    ]
    plain = [nn.Parameter(torch.randn(5, 3)) for _ in range(5)]
    params = [
        nn.Parameter(distribute_tensor(p.detach().clone(), *layout))
        for p, layout in zip(plain, layouts, strict=False)
    ] + [copy.deepcopy(plain[4])]
    ours, theirs = AdamW(params, max_grad_norm=0.1, **OPTIONS), torch.optim.AdamW(plain, **OPTIONS)
    for step in range(3):
        for p in plain:
            p.grad = torch.randn_like(p)
        for p, whole, layout in zip(params, plain, layouts, strict=False):
            p.grad = distribute_tensor(whole.grad.clone(), *layout)
        params[3].grad = DTensor.from_local(plain[3].grad / 2, grid["data"], [Partial()])
        params[4].grad = plain[4].grad.clone()
        if step == 1:  # One rank's overflow makes all of them skip.
            params[1].grad.to_local().mul_(torch.inf if dist.get_rank() == 3 else 1)
            ours.step()
            continue
        norm = nn.utils.clip_grad_norm_(plain, 0.1)
        theirs.step()
        ours.step()
        torch.testing.assert_close(ours.grad_norm, norm)
    torch.testing.assert_close([p.full_tensor() for p in params[:4]] + params[4:], plain)


def test_mixed_meshes_share_one_norm():
    World(4).run(check_mixed_meshes)


def check_fsdp1(world):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            make_model("cpu"), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        with pytest.raises(RuntimeError, match="only this rank's part"):
            AdamW(model.parameters(), max_grad_norm=1.0).step()


def test_clipping_refuses_the_flat_shards_of_fsdp1():
    World(2).run(check_fsdp1)
