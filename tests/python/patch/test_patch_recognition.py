"""Code that hotops has never seen: other spellings are recognised, and near misses stay right."""

import copy
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from patch_models import assert_agree, error, ops_called, patched_copy
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import hotops

WIDTH = 16


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.heads = nn.Parameter(torch.randn(3, WIDTH))
        self.eps, self.seen = 1e-2, []
        self.here, self.there = torch.device("cpu"), torch.device("cpu")


def module_with(forward, base=Custom):
    """Its class has no telling name, and its forward no source text."""
    return type("Thing", (base,), {"forward": forward})()


def results(module, inputs):
    module.zero_grad()
    inputs = [each.detach().requires_grad_() for each in inputs]
    torch.manual_seed(1)
    output = module(*(each * 1 for each in inputs))
    output = torch.cat([each.flatten() for each in output]) if type(output) is tuple else output
    output.backward(torch.randn(output.shape, device=output.device).to(output.dtype))
    gradients = {name: p.grad for name, p in module.named_parameters()}
    found = {"output": output} | gradients | {str(i): x.grad for i, x in enumerate(inputs)}
    return {name: value for name, value in found.items() if value is not None}


def check(plain, *inputs):
    """Asserts that the patch changes no result. Returns the report, and the ops that ran."""
    patched = copy.deepcopy(plain)
    report = hotops.patch(patched)
    assert_agree(results(patched, inputs), results(plain, inputs))
    return report, ops_called(lambda: results(patched, inputs))


def rms(x, eps=1e-2):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def in_place_norm(self, x):
    variance = x.square().mean(-1, keepdim=True)
    variance += self.eps
    return x * variance.rsqrt_() * self.w


def checked_norm(self, x):
    assert x.dim() > 1
    if x.dtype != torch.float32:
        return (rms(x.float()) * self.w).to(x.dtype)
    return rms(x) * self.w


def grouped_norm(self, x):
    *leading, width = x.shape
    return rms(x.view(*leading, width // 4, 4)).view(*leading, width) * self.w


NORMS = {
    "gain last": lambda s, x: rms(x.float(), s.eps).type_as(x) * s.w,
    "offset gain": lambda s, x: rms(x) * (1 + s.w),
    "offset, multiplied out": lambda s, x: rms(x) + s.w * rms(x),
    "no weight": lambda s, x: x / ((x * x).mean(dim=-1, keepdim=True) + s.eps) ** 0.5,
    "sum": lambda s, x: s.w * x / torch.sqrt(x.square().sum(-1, True) / x.size(-1) + s.eps),
    "torch's": lambda s, x: F.rms_norm(x, (x.size(-1),)),
    "per head": lambda s, x: rms(x) * s.heads,
    "layer norm": lambda s, x: F.layer_norm(x, s.w.shape, s.w, s.b, 1e-5),
    "layer norm with an offset": lambda s, x: F.layer_norm(x, (WIDTH,), s.w + 1, s.b),
    "layer norm by hand": lambda s, x: (
        s.b
        + s.w * (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + s.eps).sqrt()
    ),
    "in place": in_place_norm,
    "with checks": checked_norm,
    "in groups": grouped_norm,
    "gate first": lambda s, x, z=None: rms(x * F.silu(z)) * s.w,
    "gate last": lambda s, x, z: rms(x) * s.w * z * z.sigmoid(),
    "sigmoid gate": lambda s, x, z: rms(x) * s.w * torch.sigmoid(z),
}


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def without_gradient(self, x):
    with torch.no_grad():
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return x * rstd


def aliased(self, x):
    y = rms(x)
    same = y
    same *= 2
    return y


def sum_of_a_group(self, x):
    groups = x.unflatten(-1, (-1, 4))
    return (groups * (groups.square().sum(-1, True) / x.shape[-1] + self.eps).rsqrt()).flatten(-2)


NEAR_NORMS = {
    "a group's sum by the whole width": sum_of_a_group,
    "by equal objects": lambda s, x: 2 * rms(x) if s.here == s.there else rms(x),
    "a clamp": lambda s, x: rms(x).clamp(-1e4, 1e4) * s.w,
    "a scale": lambda s, x: rms(x) * s.w * 1.0001,
    "eps outside": lambda s, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + s.eps),
    "a sum": lambda s, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + s.eps),
    "another dim": lambda s, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + s.eps),
    "unbiased": lambda s, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + s.eps).sqrt(),
    "rounding": lambda s, x: rms(x).half().to(x.dtype),
    "detached": lambda s, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + s.eps),
    "no_grad": without_gradient,
    "its own backward": lambda s, x: StraightThrough.apply(rms(x)),
    "changed through an alias": aliased,
    "by rank": lambda s, x: rms(x) * (2 if x.dim() == 3 else 1),
    "by dtype": lambda s, x: rms(x).clamp(max=9) if x.dtype is torch.float16 else rms(x),
    "by mode": lambda s, x: rms(x) if s.training is False else rms(x) * s.w,
    "by value": lambda s, x: rms(x) if x.abs().max() > 99 else 2 * rms(x),
    "a list that grows": lambda s, x: s.seen.append(1) or rms(x),
    "an assignment": lambda s, x: setattr(s, "last", x.shape) or rms(x),
}


def norm_inputs(forward, device):
    return [
        torch.randn(5, 3, WIDTH, device=device) for _ in range(forward.__code__.co_argcount - 1)
    ]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm(name, device):
    report, ops = check(module_with(NORMS[name]).to(device), *norm_inputs(NORMS[name], device))
    assert list(report.swapped) == [""]
    assert "_norm_forward" in ops


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_keeps_its_dtype(name, weights, autocast, device):
    if "layer norm" in name and weights == torch.float32 and device == "cuda" and not autocast:
        weights = torch.bfloat16  # torch refuses the mix.
    plain = module_with(NORMS[name]).to(device, weights)
    inputs = [each.bfloat16() for each in norm_inputs(NORMS[name], device)]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = patched_copy(plain)(*inputs), plain(*inputs)
    assert ours.dtype == theirs.dtype
    assert error(ours, theirs) < 0.02


@pytest.mark.parametrize("forward", [lambda s, x: rms(x) * s.g, lambda s, x: rms(x).mul_(s.w)])
def test_a_gain_that_does_not_widen_the_result(forward):
    plain, x = module_with(forward), torch.randn(3, WIDTH).bfloat16()
    plain.g = nn.Parameter(torch.tensor(2.0))
    torch.testing.assert_close(patched_copy(plain)(x), plain(x), rtol=0.02, atol=0)


@pytest.mark.parametrize("name", ["gain last", "layer norm", "torch's"])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1), (0, 1, 2, 3)])
def test_a_norms_result_can_be_viewed_as_before(name, order):
    plain = module_with(NORMS[name])
    x = torch.randn(2, WIDTH, WIDTH, 2 * WIDTH)[..., :WIDTH].permute(order)
    torch.testing.assert_close(patched_copy(plain)(x), plain(x), check_stride=True)


@pytest.mark.parametrize("name", NEAR_NORMS)
def test_almost_a_norm(name):
    """At most its call of `rms` may run on hotops."""
    report, _ = check(module_with(NEAR_NORMS[name]), torch.randn(5, 3, WIDTH))
    assert all(remark.startswith("Thing: hotops's norm") for remark in report.swapped.values())


def test_a_norm_over_two_dims_is_not_one_for_each_head():
    plain = module_with(lambda s, x: F.layer_norm(x, s.heads.shape, s.heads))
    assert check(plain, torch.randn(5, 3, WIDTH))[1] == set()


def test_the_report_says_why():
    model = nn.ModuleList(module_with(NEAR_NORMS[name]) for name in ("detached", "by value"))
    report = hotops.patch(model)
    assert report.left_alone == {"0": "Thing: it also uses detach"}
    assert report.swapped == {
        "1": "Thing: hotops's norm (not all: it branches on a tensor's values)"
    }


SETTINGS = {"scale": 1.0}
COUNT = 0


def test_what_the_code_reads_may_change_after_the_patch(monkeypatch):
    factor = 1.0
    plain = module_with(lambda s, x: rms(x, s.eps) * SETTINGS["scale"] * factor)
    patched, x = patched_copy(plain), torch.randn(3, WIDTH)

    def is_fused():
        torch.testing.assert_close(patched(x), plain(x))
        return bool(ops_called(lambda: patched(x)))

    assert is_fused()
    changes = [
        lambda scope: [scope.setattr(each, "eps", 0.5) for each in (plain, patched)],
        lambda scope: scope.setitem(SETTINGS, "scale", 2.0),
        lambda scope: scope.setitem(globals(), "rms", lambda x, eps: x),
        lambda scope: scope.setattr(torch, "rsqrt", torch.sqrt),
    ]
    for change in changes:
        with monkeypatch.context() as scope:
            change(scope)
            assert not is_fused()
    assert is_fused()
    factor = 2.0
    assert not is_fused()


def test_tracing_has_no_side_effects(capsys):
    def forward(self, x):
        global COUNT
        COUNT += 1
        print("called")
        self.seen.append(torch.rand(()))
        return rms(x)

    module, state = module_with(forward), torch.get_rng_state()
    assert not hotops.patch(module).swapped
    assert (COUNT, module.seen, capsys.readouterr().out) == (0, [], "")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_cached_property_is_left_for_the_first_call():
    class Caching(Custom):
        noise = functools.cached_property(lambda self: torch.randn(WIDTH))

    module = module_with(lambda s, x: x * s.noise, Caching)
    hotops.patch(module)
    assert "noise" not in vars(module)


def test_a_global_may_be_defined_after_the_patch():
    namespace = {"rms": rms}
    plain = module_with(eval("lambda self, x: rms(x) * SCALE", namespace))
    patched, x = patched_copy(plain), torch.randn(3, WIDTH)
    namespace["SCALE"] = 2
    torch.testing.assert_close(patched(x), plain(x))


def test_a_class_that_refuses_subclasses_is_reported():
    class Final(Custom):
        def __init_subclass__(cls):
            raise TypeError("no")

        def forward(self, x):
            return rms(x)

    report, _ = check(Final(), torch.randn(3, WIDTH))
    assert report.left_alone == {"": "Final: trying to swap it raised TypeError('no')"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no script")
def test_scripted_parts_are_passed_over():
    block = module_with(pre_norm, Parts)
    block.f = torch.jit.script(block.f)
    head = torch.jit.script(nn.Sequential(nn.Linear(WIDTH, 11)))
    model, ids = nn.Sequential(nn.Embedding(11, WIDTH), block, head), torch.arange(11)
    expected = model(ids)
    assert "1" in hotops.patch(model).swapped
    assert error(model(ids), expected) < 2e-5


def test_a_subclass_is_judged_by_what_it_computes():
    class Wide(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    assert "_norm_forward" in check(Wide(WIDTH), torch.randn(3, WIDTH))[1]
    assert check(Wide((3, WIDTH)), torch.randn(3, WIDTH))[1] == set()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.both = (nn.Linear(WIDTH, size) for size in (24, 24, 48))
        self.out, self.act, self.norm = nn.Linear(24, WIDTH), nn.SiLU(), nn.LayerNorm(24)


def halves(self, x, dim=-1):
    up, gate = self.both(x).chunk(2, dim=dim)
    return self.out(up * F.gelu(gate, approximate="tanh"))


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


MLPS = {
    "SwiGLU": lambda s, x: s.out(s.b(x) * s.act(s.a(x))),
    "GeGLU": lambda s, x: s.out(new_gelu(s.a(x)) * s.b(x)),
    "up first": halves,
    "gated squared ReLU": lambda s, x: s.out(s.norm(F.relu(s.a(x)) ** 2 * s.b(x))),
    "GELU": lambda s, x: F.dropout(s.out(F.gelu(s.a(x))), 0.0, s.training),
    "squared ReLU": lambda s, x: s.out(s.a(x).relu().square()),
}
NEAR_MLPS = {
    "a scale": lambda s, x: s.out(s.act(s.a(x)) * s.b(x) * 1.001),
    "a scale at the end": lambda s, x: s.out(s.act(s.a(x)) * s.b(x)) * 1.001,
    "a scaled gate": lambda s, x: s.out(s.act(1.702 * s.a(x)) * s.b(x)),
    "a clamp": lambda s, x: s.out(s.act(s.a(x)) * s.b(x).clamp(max=1e4)),
    "one projection twice": lambda s, x: s.out(s.act(s.a(x)) * s.a(x)),
    "a sum": lambda s, x: s.out(s.act(s.a(x)) + s.b(x)),
    "alternating": lambda s, x: s.out(s.act((y := s.both(x))[..., ::2]) * y[..., 1::2]),
}


@pytest.mark.parametrize("name", [*MLPS, *NEAR_MLPS])
def test_an_mlp(name, device):
    mlp = module_with((MLPS | NEAR_MLPS)[name], Projections).to(device)
    _, ops = check(mlp, torch.randn(5, 3, WIDTH, device=device))
    assert bool(ops & {"_gated_forward", "_activation_forward"}) == (name in MLPS)


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.out(self.act(self.a(x)) * self.b(x))


@pytest.mark.parametrize(
    "forward", [without_autocast, lambda s, x: (s.act(s.a(x)) * s.b(x)).type_as(x)]
)
def test_an_mlp_may_choose_its_own_dtype(forward):
    plain, x = module_with(forward, Projections), torch.randn(3, WIDTH)
    with torch.autocast("cpu"):
        torch.testing.assert_close(patched_copy(plain)(x), plain(x))


def flattens_images(self, x):
    if x.dim() == 4:
        x = x.flatten(2).transpose(1, 2)
    return self.a(x) * self.b(x)


def clamps_a_weight(self, x):
    self.a.weight.data.clamp_(-0.01, 0.01)
    return self.a(x) * self.b(x)


@pytest.mark.parametrize("forward", [flattens_images, clamps_a_weight])
def test_projections_whose_operands_are_prepared_first(forward):
    width = 3 if forward is flattens_images else WIDTH
    check(module_with(forward, Projections), torch.randn(2, WIDTH, 3, width))


def test_an_mlps_dropout_follows_the_mode():
    mlp = module_with(lambda s, x: F.dropout(s.out(F.gelu(s.a(x))), 0.5, s.training), Projections)
    patched, x = patched_copy(mlp), torch.randn(99, WIDTH)
    assert 0.4 < (patched(x) == 0).float().mean() < 0.6
    torch.testing.assert_close(patched.eval()(x), mlp.eval()(x))


def turned(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def partial(x, cos, sin):
    width = cos.shape[-1]
    part = x[..., :width]
    return torch.cat([part * cos + turned(part) * sin, x[..., width:]], -1)


def backwards(x, cos, sin):
    a, b = x[..., : x.size(3) // 2], x[..., x.size(3) // 2 :]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def multimodal(q, k, cos, sin, sections):
    cos, sin = (
        torch.cat([part[i % 3] for i, part in enumerate(each.split(sections * 2, -1))], -1)
        for each in (cos, sin)
    )
    return tuple(x * cos.unsqueeze(1) + turned(x) * sin.unsqueeze(1) for x in (q, k))


def complex_pairs(x, real, imaginary):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.complex(real, imaginary)).flatten(3)


def first_tokens(x, cos, sin):
    rotated = x * cos + turned(x) * sin
    return torch.cat([rotated[:, :, :8], x[:, :, 8:]], 2)


def checked_by_rank(x, cos, sin):
    if cos.shape != sin.shape:
        raise ValueError("The tables differ.")
    if x.dim() > cos.dim():
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return (x * cos + turned(x) * sin).to(dtype=x.dtype)


def from_a_longer_table(x, cos, sin):
    if x.ndim != 4:
        raise ValueError("Expected heads.")
    return partial(x, cos[: x.size(2)], sin[0 : x.shape[2]])


def by_length(x, cos, sin):
    return partial(x, cos, sin) if x.size(2) < 8 else partial(x, sin, cos)


HEADS, TABLE = (2, 3, 9, 16), (9, 16)
# A function, the shapes of its tensors, its other arguments, and whether it is recognised.
ROTATIONS = {
    "halves": (lambda x, c, s: x * c + turned(x) * s, [HEADS, TABLE, TABLE], [], True),
    "sine first": (lambda x, s, c: x * c + neighbours(x) * s, [HEADS, TABLE, TABLE], [], True),
    "partial": (partial, [HEADS, (9, 6), (9, 6)], [], True),
    "backwards": (backwards, [(2, 9, 3, 16), (1, 9, 1, 8), (1, 9, 1, 8)], [], True),
    "multimodal": (multimodal, [HEADS, HEADS, (3, 2, *TABLE), (3, 2, *TABLE)], [[2, 5, 1]], True),
    "checked": (checked_by_rank, [HEADS, (1, *TABLE), (1, *TABLE)], [], True),
    "a table that is cut to size": (from_a_longer_table, [HEADS, TABLE, TABLE], [], True),
    "a longer table": (from_a_longer_table, [HEADS, (12, 16), (12, 16)], [], False),
    "by length": (by_length, [HEADS, TABLE, TABLE], [], False),
    "a table for each head": (partial, [HEADS, (1, 3, *TABLE), (1, 3, *TABLE)], [], False),
    "another order": (
        lambda x, c, s: x * c + turned(turned(x)) * s,
        [HEADS, TABLE, TABLE],
        [],
        False,
    ),
    "a scale": (lambda x, c, s: x * c + turned(x) * s * 1.001, [HEADS, TABLE, TABLE], [], False),
    "a clamp": (
        lambda x, c, s: x * c + turned(x).clamp(max=1e9) * s,
        [HEADS, TABLE, TABLE],
        [],
        False,
    ),
    "some tokens": (first_tokens, [HEADS, TABLE, TABLE], [], False),
    "built complex": (complex_pairs, [HEADS, (9, 8), (9, 8)], [], False),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation(name, device):
    function, shapes, others, is_recognised = ROTATIONS[name]
    forward = eval("lambda self, *x: f(*x, *others)", {"f": function, "others": others})
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    assert ("apply_rotary" in check(module_with(forward), *inputs)[1]) == is_recognised


def test_a_rotation_that_joins_its_parts_is_contiguous():
    plain = module_with(lambda s, *tensors: partial(*tensors).view(6, 9, 16))
    inputs = torch.randn(2, 9, 3, 16).transpose(1, 2), torch.randn(TABLE), torch.randn(TABLE)
    torch.testing.assert_close(patched_copy(plain)(*inputs), plain(*inputs))


def test_two_rotations_in_one_compiled_graph():
    torch.compiler.reset()
    functions = {"f": ROTATIONS["halves"][0], "g": ROTATIONS["sine first"][0]}
    plain = module_with(eval("lambda self, x, c, s: g(f(x, c, s), s, c)", functions))
    inputs = [torch.randn(shape) for shape in (HEADS, TABLE, TABLE)]
    compiled = torch.compile(patched_copy(plain), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), plain(*inputs))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.m, self.o = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.f, self.g = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.is_odd = False
        for parameter in self.parameters():
            nn.init.normal_(parameter)


def pre_norm(s, x):
    x = x + 0.3 * s.f(s.n(x))
    return x + s.g(s.m(x))


def post_norm(s, x):
    x = s.n(s.f(x) + x)
    return s.m(1.4 * x + s.g(x))


def sandwich(s, x):
    x = x + s.o(s.f(s.n(x)))
    return x + s.g(s.m(x))


def changes_the_sum(s, x):
    x = x + s.f(s.n(x))
    if s.is_odd:
        x = x.clone()
        x += 1
    return x + s.g(s.m(x))


def skips_the_norm(s, x):
    x = x + s.f(s.n(x))
    return x if s.is_odd else x + s.g(s.m(x))


def checkpoints_a_part(s, x):
    def second(x):
        return s.g(s.m(x))

    x = x + s.f(s.n(x))
    return x + (checkpoint(second, x, use_reentrant=False) if s.is_odd else second(x))


@pytest.mark.parametrize(("forward", "adds"), [(pre_norm, 1), (post_norm, 2), (sandwich, 1)])
def test_a_residual_block(forward, adds, device):
    block = module_with(forward, Parts).to(device)
    _, ops = check(block, torch.randn(5, 3, WIDTH, device=device))
    assert len(ops & {"add_rms_norm", "add_layer_norm"}) == adds


@pytest.mark.parametrize("forward", [changes_the_sum, skips_the_norm, checkpoints_a_part])
def test_a_block_may_take_another_path_than_it_was_traced_on(forward):
    plain = module_with(forward, Parts)
    patched, inputs = patched_copy(plain), [torch.randn(5, WIDTH)]
    plain.is_odd = patched.is_odd = True
    assert_agree(results(patched, inputs), results(plain, inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sum_that_is_changed_in_place_is_normalised_again(mode):
    plain = module_with(pre_norm, Parts)
    patched, x = patched_copy(plain), torch.randn(5, WIDTH)
    for block in (plain, patched):
        block.m.register_forward_pre_hook(lambda _, inputs: inputs[0].square_())
    with mode():
        torch.testing.assert_close(patched(x), plain(x))


def adds_in_place(s, x):
    x += s.f(s.n(x))
    return x


@pytest.mark.parametrize("forward", [adds_in_place, lambda s, x: x + s.f(s.n(x)) + s.relu(x)])
def test_a_norms_input_may_be_changed_if_its_code_copies_it(forward):
    plain = module_with(forward, Parts)
    plain.n, plain.relu = module_with(NORMS["gain last"]), nn.ReLU(inplace=True)
    report, _ = check(plain.bfloat16(), torch.randn(5, WIDTH).bfloat16())
    assert report.left_alone == {"n": "Thing: its input is later changed in place"}


def test_a_hook_may_prepare_a_norms_weight():
    plain = module_with(pre_norm, Parts)
    plain.m = module_with(NORMS["gain last"])
    patched, inputs = patched_copy(plain), [torch.randn(5, WIDTH)]
    for block in (plain, patched):
        prune.l1_unstructured(block.m, "w", 0.5).w_orig.data.mul_(2)
    assert_agree(results(patched, inputs), results(plain, inputs))


def test_a_transposed_stream_stays_transposed():
    plain = module_with(lambda s, x: pre_norm(s, x).transpose(1, 2).view(2, -1), Parts)
    check(plain, torch.randn(2, WIDTH, 5).transpose(1, 2))


def test_tensors_leave_a_block_as_plain_ones():
    patched, seen = patched_copy(module_with(post_norm, Parts)), []
    for module in patched.modules():
        module.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    patched(torch.randn(5, WIDTH))
    assert {type(each) for each in seen} == {torch.Tensor}


def test_a_compiled_child_of_a_block():
    torch.compiler.reset()
    plain = module_with(post_norm, Parts)
    plain.f = module_with(lambda s, x: (x + s.b) * s.w)
    patched, inputs = patched_copy(plain), [torch.randn(5, WIDTH)]
    for child in patched.children():
        child.compile(backend="eager", fullgraph=True)
    assert_agree(results(patched, inputs), results(plain, inputs))


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, width = x.size()
        heads = [each.view(rows, length, 2, -1) for each in self.qkv(x).split(width, dim=2)]
        q, k, v = (each.transpose(1, 2) for each in heads)
        y = F.scaled_dot_product_attention(norm(q), norm(k), v, is_causal=True)
        return self.out(y.transpose(1, 2).contiguous().view(rows, length, width))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH)), None

    def forward(self, input):
        return F.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second = Norm(), Attention(), Norm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class SmallGPT(nn.Module):
    """Written in the manner of nanoGPT."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(101, WIDTH), nn.Embedding(32, WIDTH)
        self.layers, self.last = nn.ModuleList([Layer(), Layer()]), Norm()
        self.head = nn.Linear(WIDTH, 101, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.last(x))
        return logits, F.cross_entropy(logits.view(-1, 101), targets.view(-1), ignore_index=-1)


@pytest.mark.parametrize("reload", [False, True])
def test_a_model_of_ones_own(reload, device):
    plain = SmallGPT().to(device)
    patched = patched_copy(plain)
    patched = pickle.loads(pickle.dumps(patched)) if reload else patched
    ids, targets = torch.randint(101, (2, 3, 11), device=device)

    def step(model):
        loss = model(ids, targets)[1]
        loss.backward()
        return {"loss": loss} | {name: p.grad for name, p in model.named_parameters()}

    assert_agree(step(patched), step(plain))
    expected = {"add_layer_norm", "_forking_norm", "rms_norm", "gelu", "linear_cross_entropy"}
    assert ops_called(lambda: step(patched)) >= expected
