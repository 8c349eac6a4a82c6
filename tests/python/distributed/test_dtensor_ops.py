"""The ops on DTensors, against torch's own on whole float64 tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import World, each_world
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

import hotops.nn
from hotops.nn import functional

# Three ranks cut the first dim into 1, 1 and 0, the second into 2, 2 and 0, and the third unevenly.
SHAPE = (2, 4, 5, 8)
WIDTH = SHAPE[-1:]


def _rotated(x, cos, sin):
    width = cos.shape[-1]
    cos, sin = (table[:, None] if table.dim() == 3 else table for table in (cos, sin))
    first, second = x[..., :width].chunk(2, -1)
    turned = x[..., :width] * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, x[..., width:]], -1)


def _rotary(q, k, cos, sin):
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _causal(x):
    later = torch.ones(x.shape[-2:], device=x.device).triu(x.shape[-1] - x.shape[-2] + 1).bool()
    return (0.5 * x).masked_fill(later, -torch.inf).softmax(-1)


# The head has as many classes as the last dim of the tokens has places, which must not mislead.
HEAD = (5, 8)
TARGET = torch.tensor([0, 4, -100, 2, 1, 3, 3]).repeat(6)[:40].view(SHAPE[:-1])


def _our_heads(x, weight, bias):
    target, teacher = TARGET.to(x.device), (x.detach(), -weight.detach())
    return (
        *functional.linear_log_probs(x, weight, target, linear_bias=bias, return_entropy=True),
        functional.linear_kl_div(x, weight, *teacher, linear_bias=bias, reduction="none"),
    )


def _heads(x, weight, bias):
    log_p, target = F.linear(x, weight, bias).log_softmax(-1), TARGET.to(x.device)
    teacher = F.linear(x, -weight).detach().softmax(-1)
    return (
        log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0] * (target >= 0),
        -(log_p.exp() * log_p).sum(-1) * (target >= 0),
        F.kl_div(log_p, teacher, reduction="none").sum(-1),
    )


def _our_reduced_heads(x, weight, bias):
    target, teacher = TARGET.to(x.device), (x.detach(), -weight.detach())
    return (
        functional.linear_log_probs(x, weight, target, linear_bias=bias, reduction="mean"),
        functional.linear_kl_div(x, weight, *teacher, linear_bias=bias),
        functional.linear_kl_div(
            x, weight, *teacher, linear_bias=bias, mask=target > 0, reduction="sum"
        ),
    )


def _reduced_heads(*inputs):
    log_probs, _, divergence = _heads(*inputs)
    return log_probs[TARGET >= 0].mean(), divergence.mean(), divergence[TARGET > 0].sum()


EXPERT_IDS = torch.arange(80).view(*SHAPE[:-1], 2) % 3


def _our_experts(x, weights, gate_up, down, bias):
    ids = EXPERT_IDS.to(x.device)
    return functional.moe(x / 4, gate_up, down, ids, weights, down_bias=bias)


def _experts(x, weights, gate_up, down, bias):
    ids = EXPERT_IDS.to(x.device)
    gate, up = (gate_up[ids] @ x[..., None, :, None] / 4).chunk(2, -2)
    return (((down[ids] @ (F.silu(gate) * up))[..., 0] + bias[ids]) * weights[..., None]).sum(-2)


# Ours, torch's, the shapes of the inputs and of the parameters, and the dims that may be sharded.
CASES = {
    "layer_norm": (
        lambda x, w, b: functional.layer_norm(x, SHAPE[2:], w, b),
        lambda x, w, b: F.layer_norm(x, SHAPE[2:], w, b),
        *([SHAPE], [SHAPE[2:], SHAPE[2:]], (0, 1)),
    ),
    "rms_norm": (
        lambda x, w: functional.rms_norm(x, WIDTH, w, 1e-3, weight_offset=1.0),
        lambda x, w: F.rms_norm(x, WIDTH, w + 1, 1e-3),
        *([SHAPE], [WIDTH], (0, 1, 2)),
    ),
    "add_layer_norm": (
        lambda x, r, w, b: functional.add_layer_norm(x, r, WIDTH, w, b),
        lambda x, r, w, b: (F.layer_norm(x + r, WIDTH, w, b), x + r),
        *([SHAPE, SHAPE], [WIDTH, WIDTH], (0, 1, 2)),
    ),
    "add_rms_norm": (
        lambda x, r, w: functional.add_rms_norm(x, r, WIDTH, w, 1e-3),
        lambda x, r, w: (F.rms_norm(x + r, WIDTH, w, 1e-3), x + r),
        *([SHAPE, SHAPE], [WIDTH], (0, 1, 2)),
    ),
    "gelu": (hotops.nn.GELU(), F.gelu, [SHAPE], [], (0, 1, 2, 3)),
    "swiglu": (hotops.nn.SwiGLU(), lambda g, u: F.silu(g) * u, [SHAPE, SHAPE], [], (0, 1, 2, 3)),
    "broadcast swiglu": (
        hotops.nn.SwiGLU(),
        lambda g, u: F.silu(g) * u,
        *([SHAPE], [(1, 1, 8)], (0, 1, 2)),
    ),
    "packed geglu": (
        hotops.nn.GeGLU("tanh"),
        lambda x: F.gelu(x[..., :4], approximate="tanh") * x[..., 4:],
        *([SHAPE], [], (0, 1, 2)),
    ),
    "softmax": (hotops.nn.Softmax(1), lambda x: x.softmax(1), [SHAPE], [], (0, 2, 3)),
    "causal": (hotops.nn.Softmax(is_causal=True, scale=0.5), _causal, [SHAPE], [], (0, 1, 2)),
    "short causal": (
        hotops.nn.Softmax(is_causal=True, scale=0.5),
        *(_causal, [(3, 2, 2)], [], (0, 1)),
    ),
    "heads": (_our_heads, _heads, [SHAPE], [HEAD, HEAD[:1]], (0, 1, 2)),
    "experts": (
        *(_our_experts, _experts, [SHAPE, EXPERT_IDS.shape]),
        *([(3, 4, 8), (3, 8, 2), (3, 8)], (0, 1, 2)),
    ),
    "rotary": (functional.apply_rotary, _rotary, [SHAPE, (2, 1, 5, 8)], [(5, 6), (5, 6)], (0, 1)),
    "one-head rotary": (
        functional.apply_rotary,
        *(_rotary, [(2, 1, 5, 8), SHAPE], [(1, 5, 8), (1, 5, 8)], (0, 1)),
    ),
}


def _spread(whole, mesh, placements):
    """Without communication. Each term of a partial sum is a different multiple of the whole."""
    shards = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(whole.detach(), mesh, shards, src_data_rank=None).to_local().clone()
    for i, placement in enumerate(placements):
        if placement.is_partial():
            local *= (mesh.get_local_rank(i) + 1) / sum(range(mesh.size(i) + 1))
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def _assert_holds(actual, whole, name):
    """Only with all_reduce: gloo crashes in DTensor's gather of CUDA tensors."""
    mesh, local = actual.device_mesh, actual.to_local().detach().clone()
    for i, placement in enumerate(actual.placements):
        if placement.is_partial():
            dist.all_reduce(local, group=mesh.get_group(i))
    placements = [Replicate() if p.is_partial() else p for p in actual.placements]
    assert actual.shape == whole.shape, name
    expected = _spread(whole.float().contiguous(), mesh, placements).to_local()
    torch.testing.assert_close(local, expected, rtol=1e-5, atol=1e-5, msg=lambda m: f"{name}: {m}")


def _tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _compare(name, ours, theirs, shapes, mesh, placements):
    """Returns the outputs, the gradients and the number of collectives in both passes."""
    name = f"{name} {placements}"
    wholes = [torch.randn(shape).to(mesh.device_type) for shape in shapes]
    leaves = [_spread(t, mesh, p).requires_grad_() for t, p in zip(wholes, placements, strict=True)]
    wholes = [tensor.double().requires_grad_() for tensor in wholes]
    expected = _tuple(theirs(*wholes))
    upstream = [torch.randn(tensor.shape).to(tensor) for tensor in expected]
    # The counter would hook a module's call, which makes torch gather an uneven leaf's gradient.
    ours = getattr(ours, "forward", ours)
    with CommDebugMode() as traffic:
        outputs = _tuple(ours(*leaves))
        sent = [
            _spread(g.float(), mesh, y.placements) for g, y in zip(upstream, outputs, strict=True)
        ]
        torch.autograd.backward(outputs, sent)
    gradients = tuple(leaf.grad for leaf in leaves)
    expected += torch.autograd.grad(expected, wholes, upstream)
    for actual, whole in zip(outputs + gradients, expected, strict=True):
        _assert_holds(actual, whole, name)
    return outputs, gradients, traffic.get_total_counts()


def _check_kept(mesh, name, placements):
    ours, theirs, inputs, parameters, _ = CASES[name]
    given = [placements] * len(inputs) + [[Replicate()] * mesh.ndim] * len(parameters)
    outputs, gradients, collectives = _compare(name, ours, theirs, inputs + parameters, mesh, given)
    assert collectives == 0, (name, placements)
    summed = tuple(p if p.is_replicate() else Partial() for p in placements)
    expected = [placements] * (len(outputs) + len(inputs)) + [summed] * len(parameters)
    assert [tensor.placements for tensor in outputs + gradients] == expected, name


def _check_rotary_module(mesh):
    """Its plain tables are cut along with the batch or the sequence."""
    rotary = hotops.nn.RotaryEmbedding(6, interleaved=True)
    positions = torch.randint(50, (2, 5)).to(mesh.device_type)
    pairs = [
        (Shard(0), Shard(0)),
        (Shard(2), Shard(2)),
        (Shard(1), Replicate()),
        (Shard(2), Shard(0)),
    ]
    for (of_q, of_k), ids in itertools.product(pairs, [None, positions]):

        def turn(q, k, ids=ids):
            return rotary.forward(q, k, ids)

        shapes = [SHAPE, (2, 2, 5, 8)]
        outputs, _, collectives = _compare("rotary", turn, turn, shapes, mesh, [[of_q], [of_k]])
        assert (collectives, [y.placements for y in outputs]) == (0, [(of_q,), (of_k,)])


def _mask(mesh, placements, **options):
    x = _spread(torch.ones(12, 120, device=mesh.device_type), mesh, placements).requires_grad_()
    with CommDebugMode() as traffic:
        y = hotops.nn.Dropout(0.5)(x, **options)
        y.backward(x.detach())
    exchanges_seed = "seed" not in options and Replicate() in placements
    assert traffic.get_total_counts() == int(exchanges_seed)
    assert y.placements == x.grad.placements == tuple(placements)
    assert torch.equal(x.grad.to_local(), y.to_local())
    assert y.to_local().unique().tolist() == [0, 2]
    return y.to_local().detach().ne(0).cpu()


def _assert_independent(masks):
    for first, second in itertools.combinations(masks, 2):
        assert 0.35 < (first == second).float().mean() < 0.65


def _keep_shards(world):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, world.device)
    for name, (*_, dims) in CASES.items():
        for placement in [*map(Shard, dims), Replicate()]:
            _check_kept(mesh, name, (placement,))
    _check_rotary_module(mesh)
    seeded = [_mask(mesh, [Shard(0)], seed=seed) for seed in (7, 8)]
    assert torch.equal(_mask(mesh, [Shard(0)], seed=7), seeded[0])
    return [*seeded, _mask(mesh, [Shard(0)]), _mask(mesh, [Shard(0)])]


@each_world
def test_shards_stay_where_they_are(world):
    _assert_independent([mask for masks in world.run(_keep_shards) for mask in masks])


def _on_a_grid(world):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    for name, (*_, dims) in CASES.items():
        first, last = Shard(dims[0]), Shard(dims[-1])
        for placements in [(first, last), (last, last), (Replicate(), last)]:
            _check_kept(mesh, name, placements)
    _check_kept(mesh, "rms_norm", (_StridedShard(1, split_factor=2), Shard(1)))
    for of_x in [(Shard(0), Shard(2)), (Replicate(), Shard(2)), (Partial(), Shard(3))]:
        given = [of_x, (Shard(0), Replicate()), (Replicate(), Shard(0))]
        _compare(
            "reduced", _our_reduced_heads, _reduced_heads, [SHAPE, HEAD, HEAD[:1]], mesh, given
        )
    alike = _mask(mesh, [Shard(0), Shard(1)])
    torch.manual_seed(dist.get_rank())
    return alike, _mask(mesh, [Replicate(), Shard(0)]), _mask(mesh, [Shard(0), Replicate()], seed=3)


def test_a_mesh_of_two_dims():
    all_cut, by_column, by_row = zip(*World(4).run(_on_a_grid), strict=True)
    _assert_independent(all_cut)
    _assert_independent([*by_column[:2], *by_row[::2]])
    torch.testing.assert_close(by_column[:2], by_column[2:])
    torch.testing.assert_close(by_row[::2], by_row[1::2])


def _redistribute(world):
    mesh = dist.init_device_mesh("cpu", (world.size,))
    for name, (ours, theirs, inputs, parameters, dims) in CASES.items():
        needed = [Shard(dim) for dim in range(len(inputs[0])) if dim not in dims]
        for first, rest in itertools.product([Partial(), *needed], [Replicate(), Shard(0)]):
            given = [[first]] + [[rest]] * (len(inputs + parameters) - 1)
            _compare(name, ours, theirs, inputs + parameters, mesh, given)

    # As after a row-parallel layer: the sum is scattered to where the residual is.
    ours, theirs, inputs, parameters, _ = CASES["add_rms_norm"]
    given = [[Partial()], [Shard(2)], [Replicate()]]
    outputs, _, _ = _compare("scatter", ours, theirs, inputs + parameters, mesh, given)
    assert [y.placements for y in outputs] == [(Shard(2),)] * 2

    for placement in (Partial(), Shard(0)):
        x = _spread(torch.ones(2, 500), mesh, [placement])
        assert functional.dropout(x, 0.5, inplace=True) is x
        assert x.full_tensor().round(decimals=4).unique().tolist() == [0, 2]

    whole, norm, plain = torch.randn(5, 8), hotops.nn.LayerNorm(8), torch.nn.LayerNorm(8)
    norm(_spread(whole, mesh, [Shard(0)])).sum().backward()
    plain(whole).sum().backward()
    torch.testing.assert_close(norm.weight.grad, plain.weight.grad)

    heads = _spread(torch.randn(2, 5, 4, 8), mesh, [Shard(2)]).transpose(1, 2)
    for y in (*hotops.nn.RotaryEmbedding(8)(heads, heads), functional.gelu(heads)):
        assert y.stride() == heads.stride()
        assert y.to_local().transpose(1, 2).is_contiguous()


def test_other_placements_are_redistributed():
    World(3).run(_redistribute)


def _refuse(world):
    mesh = dist.init_device_mesh("cpu", (world.size,))
    x = _spread(torch.ones(1, 1, 3, 2), mesh, [Shard(2)])
    with pytest.raises(TypeError, match=r"every input to be a DTensor.*DTensor and Tensor"):
        functional.swiglu(x, torch.ones(2))
    with pytest.raises(TypeError, match="every input to be a DTensor"):
        functional.rms_norm(torch.ones(2), [2], _spread(torch.ones(2), mesh, [Replicate()]))
    other = dist.init_device_mesh("cpu", (1, world.size))
    with pytest.raises(ValueError, match="on one mesh"):
        functional.rms_norm(x, [2], _spread(torch.ones(2), other, [Replicate()] * 2))
    # Some rank's shard would pass each of these.
    with pytest.raises(RuntimeError, match="no more queries than keys"):
        functional.softmax(x, is_causal=True)
    with pytest.raises(RuntimeError, match="expected cos of shape"):
        functional.apply_rotary(x, x, torch.ones(1, 2), torch.ones(1, 2))


def test_bad_arguments_raise_on_every_rank():
    World(2).run(_refuse)


class _Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = hotops.nn.RMSNorm(8), hotops.nn.LayerNorm(8)
        self.gate, self.up = torch.nn.Linear(8, 12), torch.nn.Linear(8, 12)
        self.down = torch.nn.Linear(12, 8)

    def forward(self, x):
        x = self.norm(x)
        return self.last(self.down(functional.swiglu(self.gate(x), self.up(x))))


def _train_in_parallel(world):
    mesh = dist.init_device_mesh("cpu", (world.size,))
    block, x, upstream = _Block(), torch.randn(2, 6, 8), torch.randn(2, 6, 8)
    expected = block(x)
    gradients = torch.autograd.grad(expected, list(block.parameters()), upstream)
    columns = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    plan = {"gate": columns, "up": columns, "norm": SequenceParallel(), "last": SequenceParallel()}
    plan["down"] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    parallelize_module(block, mesh, plan)
    output = block(_spread(x, mesh, [Shard(1)]))
    output.backward(_spread(upstream, mesh, [Shard(1)]))
    _assert_holds(output, expected, "output")
    for (name, parameter), gradient in zip(block.named_parameters(), gradients, strict=True):
        _assert_holds(parameter.grad, gradient, name)


def test_tensor_and_sequence_parallelism():
    World(2).run(_train_in_parallel)


def _chain(x, weight):
    q, k = functional.add_rms_norm(x, functional.gelu(x), WIDTH, weight, 1e-3)
    table = torch.linspace(-1, 1, 5 * 8).view(5, 8)
    q, k = functional.apply_rotary(q, k, table.cos(), table.sin())
    scores = functional.softmax(functional.swiglu(q, k), is_causal=True)
    return functional.layer_norm(scores, WIDTH, weight)


def _compile(world):
    mesh = dist.init_device_mesh("cpu", (world.size,))
    x, weight = torch.randn(SHAPE, requires_grad=True), torch.randn(WIDTH, requires_grad=True)
    leaves = _spread(x, mesh, [Shard(2)]), _spread(weight, mesh, [Replicate()])
    compiled = torch.compile(_chain, backend="aot_eager", fullgraph=True)
    output, expected = compiled(*(leaf.requires_grad_() for leaf in leaves)), _chain(x, weight)
    upstream = torch.randn(SHAPE)
    output.backward(_spread(upstream, mesh, [Shard(2)]))
    expected.backward(upstream)
    torch.testing.assert_close(
        [tensor.full_tensor() for tensor in (output, leaves[0].grad, leaves[1].grad)],
        [expected, x.grad, weight.grad],
    )
    drop = torch.compile(functional.dropout, backend="aot_eager", fullgraph=True)
    return drop(_spread(torch.ones(2, 500), mesh, [Shard(0)])).to_local().ne(0)


def test_compiles_as_one_graph():
    _assert_independent(World(2).run(_compile))
