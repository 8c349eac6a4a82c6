"""The two cross-entropies on a sharded vocabulary, against torch's in one process and float64."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import World, each_world
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hotops
from hotops.nn.functional import cross_entropy, linear_cross_entropy

EVERYTHING = {"weight": True, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
OPTIONS = [
    {},
    *({name: value} for name, value in EVERYTHING.items()),
    {"label_smoothing": 1.0, "reduction": "sum"},
    {**EVERYTHING, "ignore_index": 1},
    {**EVERYTHING, "reduction": "none"},
]


def _oracle(logits, target, weight=None, z_loss=0.0, softcap=None, reduction="mean", **options):
    z = softcap * torch.tanh(logits / softcap) if softcap else logits
    weight = z.new_ones(z.shape[1]) if weight is None else weight.to(z.dtype)
    counted = weight[target.clamp_min(0)] * (target != options.get("ignore_index", -100))
    losses = F.cross_entropy(z, target, weight, reduction="none", **options)
    losses = losses + z_loss * counted * z.logsumexp(1).square()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def _linear_oracle(x, head, bias, target, **options):
    return _oracle(F.linear(x, head, bias).movedim(-1, 1), target, **options)


def _linear_loss(x, head, bias, target, **options):
    return linear_cross_entropy(x, head, target, linear_bias=bias, **options)


def _spread(tensor, mesh, placements):
    if placements is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def _results(function, tensors, target, options, autocast=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.autocast(target.device.type, autocast, enabled=autocast is not None):
        loss = function(*leaves, target, **options)
    upstream = (torch.arange(loss.numel(), device=loss.device) % 5 / 4 + 0.5).view(loss.shape)
    if isinstance(loss, DTensor):
        upstream = _spread(upstream, loss.device_mesh, loss.placements)
    loss.backward(upstream.to(loss.dtype))
    return [loss.detach(), *(leaf.grad for leaf in leaves)]


def _compare(mesh, tensors, layouts, target, options, autocast=None, target_layout=None):
    """Each rank's part of the loss and the gradients is as close to float64 as one process's."""
    function, oracle = (_linear_loss, _linear_oracle) if tensors[1:] else (cross_entropy, _oracle)
    classes = len(tensors[1]) if tensors[1:] else tensors[0].shape[1]
    exact = _results(oracle, [tensor.double() for tensor in tensors], target, options)
    single = _results(function, tensors, target, options, autocast)
    parts = [_spread(tensor, mesh, each) for tensor, each in zip(tensors, layouts, strict=True)]
    sharded = _results(function, parts, _spread(target, mesh, target_layout), options, autocast)
    assert isinstance(sharded[0], DTensor) == isinstance(parts[0], DTensor)
    for part, gradient in zip(parts, sharded[1:], strict=True):
        assert getattr(part, "placements", None) == getattr(gradient, "placements", None)
    for index, (ours, theirs, truth) in enumerate(zip(sharded, single, exact, strict=True)):
        label = f"result {index} of {[list(each.shape) for each in tensors]}, {layouts}, {options}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        allowed = 2 * (theirs - truth).abs().max()
        # Sums over the classes in another order, and one rounding of the result.
        summed = torch.finfo(torch.promote_types(ours.dtype, torch.float32)).eps
        rounded = torch.finfo(autocast if autocast and index else ours.dtype).eps
        allowed += ((8 + math.sqrt(classes) / 4) * summed + rounded) * truth.abs().max()
        if isinstance(ours, DTensor):
            truth = _spread(truth, mesh, ours.placements).to_local()
            ours = ours.to_local()
        assert ours.shape == truth.shape, label
        assert ((ours - truth).abs() <= allowed).all(), (label, (ours - truth).abs().max(), allowed)


def _problem(device, classes, options, tokens=(13,), dtype=torch.float32):
    """Logits, a linear layer's three tensors, a target and the options."""
    target = torch.randint(classes, tokens)
    target.view(-1)[:3] = torch.tensor([options.get("ignore_index", -100), 0, classes - 1])
    if options.get("weight"):
        wide = torch.promote_types(dtype, torch.float32)
        options = {**options, "weight": (torch.rand(classes) + 0.5).to(device, wide)}
    logits = 3 * torch.randn(*tokens, classes).movedim(-1, 1).contiguous()
    layer = [torch.randn(*tokens, 16), torch.randn(classes, 16) / 2, torch.randn(classes)]
    logits, *layer = (tensor.to(device, dtype) for tensor in [logits, *layer])
    return logits, layer, target.to(device), options


def _compare_both(mesh, classes, options, dtype=torch.float32, autocast=None, tokens=(13,)):
    logits, layer, target, options = _problem(mesh.device_type, classes, options, tokens, dtype)
    _compare(mesh, [logits.to(autocast or dtype)], [[Shard(1)]], target, options, autocast)
    _compare(mesh, layer, [None, [Shard(0)], [Shard(0)]], target, options, autocast)


def _match_one_process(world):
    # init_device_mesh would start NCCL, which refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, world.device)
    for options in OPTIONS:
        _compare_both(mesh, 37, options)
    for options in [{}, EVERYTHING]:
        _compare_both(mesh, 50257, options)
        _compare_both(mesh, 2, options)  # The third rank has no class.
        for dtype in [torch.bfloat16, torch.float16, torch.float64]:
            _compare_both(mesh, 301, options, dtype)
        _compare_both(mesh, 301, options, autocast=torch.bfloat16)
    _compare_both(mesh, 37, {**EVERYTHING, "reduction": "none"}, tokens=(3, 5))
    for dtype in [torch.float32, torch.bfloat16]:
        _compare_both(mesh, 203, EVERYTHING, dtype, tokens=(4500,))  # More than one chunk.
    _check_extreme_values(mesh)


def _check_extreme_values(mesh):
    logits, (x, head, bias), target, _ = _problem(mesh.device_type, 48, {})
    by_class = [None, [Shard(0)], [Shard(0)]]
    _compare(mesh, [logits + 1e4], [[Shard(1)]], target, {"label_smoothing": 0.1})

    # The last rank's classes are all forbidden.
    logits[:, 24:], bias[24:], target = -math.inf, -math.inf, target % 24
    for options in [{"z_loss": 0.01}, {"softcap": 3.0, "label_smoothing": 0.1}]:
        _compare(mesh, [logits], [[Shard(1)]], target, options)
        _compare(mesh, [x, head, bias], by_class, target, options)
    forbidden = _spread(logits, mesh, [Shard(1)])
    assert cross_entropy(forbidden, target, label_smoothing=0.1).to_local() == math.inf
    logits[:, 24:] = math.nan
    broken = _spread(logits, mesh, [Shard(1)])
    assert cross_entropy(broken, target).to_local().isnan()

    loss, gradient = _results(cross_entropy, [broken], torch.full_like(target, -100), {})
    assert loss.to_local().isnan()
    assert not gradient.to_local().any()

    layer = [x[:0], *(_spread(tensor, mesh, [Shard(0)]) for tensor in (head, bias))]
    loss, _, grad_head, _ = _results(_linear_loss, layer, target[:0], {"reduction": "sum"})
    assert loss == 0
    assert not grad_head.to_local().any()


@each_world
def test_losses_and_gradients_are_one_processes(world):
    world.run(_match_one_process)


def _on_two_mesh_dimensions(world):
    mesh = init_device_mesh("cpu", (2, 2))
    whole, rows = Replicate(), Shard(0)
    for reduction, tokens in itertools.product(["mean", "sum", "none"], [(3, 5), (1, 4)]):
        options = {**EVERYTHING, "reduction": reduction}
        logits, layer, target, options = _problem("cpu", 37, options, tokens)
        for layout in [[rows, Shard(1)], [Shard(1), Shard(2)], [Shard(1)] * 2, [rows, whole]]:
            _compare(mesh, [logits], [layout], target, options)
        _compare(mesh, [logits], [[rows, Shard(1)]], target, options, target_layout=[rows, whole])
        for layouts in [
            [[rows, whole], [whole, rows], [whole, rows]],
            [[rows, Shard(1)], [whole, rows], None],
            [[whole, whole], [rows, rows], [whole, whole]],
            [[rows, Shard(1)], None, None],
        ]:
            _compare(mesh, layer, layouts, target, options)

    logits, _, target, _ = _problem("cpu", 37, {})
    target = _spread(target, mesh, [rows, whole])
    if dist.get_rank() == 3:
        target.to_local()[0] = 37
    with pytest.raises(IndexError, match="a target is out of range"):
        cross_entropy(_spread(logits, mesh, [rows, Shard(1)]), target)


def test_tokens_may_be_sharded_too():
    World(4).run(_on_two_mesh_dimensions)


class _Traffic(TorchDispatchMode):
    """Records the bytes given to each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.sent.append(sum(tensor.nbytes for tensor in tensors))
        return op(*args, **(kwargs or {}))


def _measure(world):
    mesh = init_device_mesh("cpu", (world.size,))
    logits, layer, target, options = _problem("cpu", 50257, EVERYTHING, (512,))
    logits = _spread(logits, mesh, [Shard(1)])
    layer = [layer[0], *(_spread(tensor, mesh, [Shard(0)]) for tensor in layer[1:])]
    with _Traffic() as plain:
        _results(cross_entropy, [logits], target, options)
    with _Traffic() as fused:
        _results(_linear_loss, layer, target, options)
    return plain.sent, fused.sent


def test_only_statistics_and_the_inputs_gradient_are_exchanged():
    statistics = [64, 4 * 512, 8 * 512]
    for plain, fused in World(3).run(_measure):
        assert plain == statistics
        assert fused == [*statistics, 4 * 512 * 16]


def _share_of_logits_held(world):
    mesh = init_device_mesh("cpu", (world.size,))
    tokens, classes = 8192, 512
    _, layer, target, options = _problem("cpu", classes, EVERYTHING, (tokens,))
    layer = [layer[0], *(_spread(tensor, mesh, [Shard(0)]) for tensor in layer[1:])]
    with torch.profiler.profile(profile_memory=True) as profile:
        _results(_linear_loss, layer, target, options)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    return largest / (4 * tokens * classes / world.size)


def test_the_linear_loss_never_holds_all_of_a_ranks_logits():
    assert all(0 < share < 0.5 for share in World(2).run(_share_of_logits_held))


def _refuse_together(world):
    mesh = init_device_mesh("cpu", (world.size,))
    logits, (x, head, _), target, _ = _problem("cpu", 37, {})
    logits, head = _spread(logits, mesh, [Shard(1)]), _spread(head, mesh, [Shard(0)])
    odd = dist.get_rank() == 1
    count = 13 - odd

    @contextlib.contextmanager
    def refused(message):
        with pytest.raises((IndexError, RuntimeError, ValueError), match=message):
            yield

    for bad in [37, -1]:
        with refused("a target is out of range"):
            cross_entropy(logits, torch.full_like(target, bad) if odd else target)
        with refused("a target is out of range"):
            linear_cross_entropy(x, head, torch.full_like(target, bad) if odd else target)
    with refused("copies of the target or of the class weights differ"):
        cross_entropy(logits, target.flip(0) if odd else target)
    with refused("copies of the target or of the class weights differ"):
        cross_entropy(logits, target, torch.ones(37) + odd)
    with refused(r"z_loss is 0.0 on rank 0, but 0.5 on rank 1"):
        cross_entropy(logits, target, z_loss=0.5 * odd)
    with refused(r"input is \[13, 16\] .* on rank 0, but \[12, 16\]"):
        linear_cross_entropy(x[:count], head, target[:count])
    with refused(r"expected target of shape \[13\], but got \[12\]"):
        cross_entropy(logits, target[:count])
    with refused("expected label_smoothing between 0 and 1"):
        cross_entropy(logits, target, label_smoothing=2.0 * odd)
    with refused("expected a target of class indices"):
        cross_entropy(logits, torch.rand(13, 37))
    with refused("expected a constant weight"):
        cross_entropy(logits, target, torch.ones(37, requires_grad=True))
    with refused("expected input to be replicated or sharded"):
        cross_entropy(DTensor.from_local(torch.ones(13, 37), mesh, [Partial()]), target)
    with refused(r"expected linear_weight to be replicated or sharded on \[0\]"):
        linear_cross_entropy(x, head.redistribute(mesh, [Shard(1)]), target)
    uneven = torch.ones(13, 11 if odd else 13)
    with refused("expected this rank's part of input to have shape"):
        cross_entropy(
            DTensor.from_local(uneven, mesh, [Shard(1)], shape=(13, 37), stride=(37, 1)), target
        )
    assert cross_entropy(logits, target).to_local().isfinite()


def test_one_ranks_bad_arguments_are_an_error_on_all():
    World(3).run(_refuse_together)


def _through_the_modules(world):
    mesh = init_device_mesh("cpu", (world.size,))
    _, (x, _, _), target, options = _problem("cpu", 38, EVERYTHING)
    fused = hotops.nn.LinearCrossEntropyLoss(16, 38, bias=True, **options)
    layer = fused.linear
    expected = fused(x, target)
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, torch.nn.Parameter(_spread(parameter.detach(), mesh, [Shard(0)])))
    torch.testing.assert_close(fused(x, target), expected)

    layer = torch.nn.Linear(16, 38)
    expected = _oracle(layer(x), target, **options)
    parallelize_module(layer, mesh, ColwiseParallel(use_local_output=False))
    options["weight"] = _spread(options["weight"], mesh, [Shard(0)])
    criterion = hotops.nn.CrossEntropyLoss(**options, overwrite_logits=True)
    for call in [criterion, torch.compile(criterion, backend="aot_eager")]:
        loss = call(layer(x), target)
        loss.backward()
        torch.testing.assert_close(loss.to_local(), expected)


def test_the_modules_take_a_sharded_head():
    World(2).run(_through_the_modules)
