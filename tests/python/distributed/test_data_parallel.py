"""Under DDP and FSDP2, each rank's rows give the loss and gradients of one process on all rows."""

import copy

import torch
import torch.distributed as dist
from ranks import World, each_world
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import hotops.nn
from hotops.ngram import Engram, NGramEmbedding, NGramHasher

VOCAB, WIDTH, ROWS = 37, 16, 6


class Model(nn.Module):
    """Every module of hotops.nn and an Engram layer, with the head tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        hasher = NGramHasher(VOCAB, heads=2, table_size=31)
        self.engram = Engram(NGramEmbedding(hasher, 4), WIDTH)
        self.norm = hotops.nn.LayerNorm(WIDTH)
        self.rotary = hotops.nn.RotaryEmbedding(WIDTH)
        self.softmax = hotops.nn.Softmax(is_causal=True, scale=0.1)
        self.mlp = nn.Sequential(
            hotops.nn.RMSNorm(WIDTH, 1e-5, weight_offset=1.0),
            nn.Linear(WIDTH, 4 * WIDTH),
            hotops.nn.SwiGLU(),
            hotops.nn.GeGLU(),
            hotops.nn.GELU(),
            hotops.nn.Dropout(0.0),
        )
        self.head = hotops.nn.LinearCrossEntropyLoss(WIDTH, VOCAB, bias=True, z_loss=1e-2)
        self.head.linear.weight = self.embedding.weight
        self.loss = hotops.nn.CrossEntropyLoss(overwrite_logits=True)
        with torch.no_grad():  # Or the convolution's zeros would hide its norm's gradient.
            for parameter in self.parameters():
                parameter += 0.1 * torch.randn_like(parameter)

    def forward(self, ids, targets):
        x = self.embedding(ids)
        x = self.norm(x + self.engram(x, ids))[:, None]
        q, k = self.rotary(x, x)
        x = (self.softmax(q @ k.mT) @ x)[:, 0]
        x = x + self.mlp(x)
        return self.head(x, targets) + self.loss(2 * x.flatten(0, 1), targets.flatten() % WIDTH)


def assert_same_gradients(model, whole, tolerance):
    """Compares each rank's shard: gloo crashes in DTensor's gather of CUDA tensors."""
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        actual, expected = ours.grad, theirs.grad.to(ours.dtype)
        bound = tolerance * expected.norm()
        if isinstance(actual, DTensor):
            layout = actual.device_mesh, actual.placements
            expected = distribute_tensor(expected, *layout, src_data_rank=None).to_local()
            actual = actual.to_local()
        error = (actual - expected).norm()
        assert error < bound, f"{name}: {error} is not below {bound}"


def mean_over_ranks(loss):
    total = loss.detach().float().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def _check_steps(model, whole, world, tolerance=2e-5):
    """The second step adds to the first's gradients, and fails if DDP missed one."""
    whole.zero_grad()
    mine = slice(dist.get_rank(), None, world.size)
    for _ in range(2):
        ids, targets = torch.randint(VOCAB, (2, ROWS, 9)).to(world.device)
        loss, expected = model(ids[mine], targets[mine]), whole(ids, targets)
        loss.backward()
        expected.backward()
        torch.testing.assert_close(mean_over_ranks(loss), expected.float(), rtol=tolerance, atol=0)
    assert_same_gradients(model, whole, tolerance)


def _sharded(whole, mesh, *, tied_alone, **options):
    model = copy.deepcopy(whole)
    units = [model.engram.embedding, model.engram, model.norm, model.mlp[0], model.mlp]
    for unit in [*units, [model.embedding, model.head], model] if tied_alone else [model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    assert model.head.linear.weight is model.embedding.weight
    return model


def _train(world):
    whole = Model().to(world.device)
    _check_steps(DistributedDataParallel(copy.deepcopy(whole)), whole, world)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, world.device)
    for tied_alone in (False, True):
        _check_steps(_sharded(whole, mesh, tied_alone=tied_alone), whole, world)


@each_world
def test_modules_train_as_in_one_process(world):
    world.run(_train)


def _train_in_bfloat16(world):
    whole, mesh = Model(), dist.init_device_mesh("cpu", (world.size,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = _sharded(whole, mesh, tied_alone=True, mp_policy=policy)
    rounded = copy.deepcopy(whole).bfloat16()

    def copy_grad_dtype(engram, _):  # Newer FSDP takes this float32 gradient unrounded.
        rounded.engram.conv_weight.grad_dtype = engram.conv_weight.grad_dtype

    model.engram.register_forward_pre_hook(copy_grad_dtype)
    ids, targets = torch.randint(VOCAB, (2, world.size, 3, 9))
    loss = model(ids[dist.get_rank()], targets[dist.get_rank()])
    loss.backward()

    # One process on each rank's rows in turn rounds alike, so the tolerance can be float32's.
    for rank in range(world.size):
        expected = rounded(ids[rank], targets[rank])
        assert rank != dist.get_rank() or torch.equal(loss, expected)
        gradients = torch.autograd.grad(expected, list(rounded.parameters()))
        for parameter, gradient in zip(whole.parameters(), gradients, strict=True):
            parameter.backward(gradient.float() / world.size)
    assert_same_gradients(model, whole, 2e-5)
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(whole.named_buffers()), rtol=0, atol=0
    )


def test_mixed_precision_leaves_the_hash_alone():
    World(2).run(_train_in_bfloat16)
