"""Lazy logits behave as the tensor that they stand for, in a model that hotops has never seen."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from patch_models import error, is_unread, ops_called, patched_copy
from ragged_batches import Work
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import hotops
from hotops._patch._logits._call import Call

VOCAB, WIDTH = 37, 16


class TinyGPT(nn.Module):
    """Built as nanoGPT is. `loss` is what its forward does with the logits and the targets."""

    def __init__(self, classes=VOCAB, bias=True):
        super().__init__()
        self.parts = nn.ModuleDict({"wte": nn.Embedding(VOCAB, WIDTH)})
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, classes, bias=bias)

    def forward(self, idx, targets=None, loss=None):
        logits = self.out(self.mix(self.parts.wte(idx)))
        return logits, None if targets is None else (loss or flat)(logits, targets)


def flat(logits, targets, **options):
    return cross_entropy(logits.reshape(-1, logits.size(-1)), targets.reshape(-1), **options)


def pair(device="cpu", **options):
    plain = TinyGPT(**options).to(device)
    return plain, patched_copy(plain)


def tokens(device="cpu"):
    return torch.randint(VOCAB - 5, (2, 3, 7)).to(device).unbind()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


def ramp(logits):
    return torch.linspace(0.5, 2, VOCAB, device=logits.device)


FUSED = {
    "plain": flat,
    "scale": lambda x, y: flat(0.3 * x / 1.7 * -2, y),
    "soft cap": lambda x, y: flat(torch.tanh(x / 0.7) * 0.7, y),
    "scales around a cap": lambda x, y: flat((x * 3).tanh().mul(-2).div(0.3), y),
    "bias": lambda x, y: flat(ramp(x)[None] + x * 2 + ramp(x), y),
    "sum": lambda x, y: flat(x * 2 + x / 3, y),
    "casts": lambda x, y: flat(x.to(x.device).float().to(torch.float32, copy=True), y),
    "shift": lambda x, y: flat(x[..., :-1, :].contiguous(), y[:, 1:]),
    "columns": lambda x, y: flat(x[:, 1:, 2:-3].clone(), y[:, 1:]),
    "mask": lambda x, y: cross_entropy(x[:, 1:][y[:, 1:] > 9], y[:, 1:][y[:, 1:] > 9]),
    "rows": lambda x, y: cross_entropy(x[y[0] % 3, y[1] % 7], y[2]),
    "one token": lambda x, y: cross_entropy(x[1, 2], y[1, 2]),
    "transpose": lambda x, y: cross_entropy(x.transpose(1, 2), y),
    "permute": lambda x, y: cross_entropy(x.permute(1, 2, 0).tanh(), y.T),
    "mT": lambda x, y: cross_entropy(x.mT, y, reduction="none").square().mean(),
    "flatten": lambda x, y: cross_entropy(x[None].squeeze(0).flatten(0, 1), y.flatten()),
    "options": lambda x, y: flat(x, y, weight=ramp(x), label_smoothing=0.2, ignore_index=3),
    "module": lambda x, y: nn.CrossEntropyLoss(reduction="sum")(x.view(-1, VOCAB), y.flatten()),
    "two losses": lambda x, y: flat(x, y) + flat(x[:, :-1] * 2, y[:, 1:]),
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        if how == "dirty":
            ctx.mark_dirty(x)
        return x.clone() if how == "clone" else x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


def in_place(change):
    def loss(x, y):
        earlier, view = x * 2, x[:, 1:]
        change(x)
        return flat(x, y) + flat(earlier, y) + flat(view, y[:, 1:])

    return loss


def with_hook(x, y):
    x.register_hook(lambda grad: 3 * grad)
    return flat(x * 2, y)


def with_changed_arguments(x, y):
    bias, mask = ramp(x), y > 9
    chosen, target = (x + bias)[mask], y[mask]
    bias.zero_()
    return cross_entropy(chosen, target) + chosen.square().mean()


def without_gradient(x, y):
    with torch.no_grad():
        constant = x * 2
    return flat(x, y) + flat(constant, y)


UNFUSED = {
    "log_softmax": lambda x, y: -x.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "z-loss": lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(),
    "two caps": lambda x, y: flat(x.tanh().mul(2).tanh(), y),
    "bias after a cap": lambda x, y: flat(x.tanh() + ramp(x), y),
    "bias for each token": lambda x, y: flat(x + y[..., None] * ramp(x) / 30, y),
    "scale for each class": lambda x, y: flat(x * ramp(x), y),
    "floor division": lambda x, y: flat(x + x.div(0.3, rounding_mode="floor"), y),
    "zero": lambda x, y: flat(x * 0 + x, y),
    "classes across rows": lambda x, y: cross_entropy(x.view(VOCAB, -1), y.new_ones(VOCAB)),
    "tokens as classes": lambda x, y: cross_entropy(x, y.new_ones(3, VOCAB)),
    "chosen classes": lambda x, y: flat(x[..., y[0]], y % 7),
    "one class": lambda x, y: cross_entropy(x[..., 3], y[:, 0] % 7),
    "soft targets": lambda x, y: cross_entropy(x[0], x[1].softmax(-1)),
    "float64": lambda x, y: flat(x.to(torch.float64), y),
    "cat": lambda x, y: flat(torch.cat([x, x * 2]), y.repeat(2, 1)),
    "split": lambda x, y: sum(map(flat, x.split(2, 1), y.split(2, 1))),
    "function": lambda x, y: flat(Reverse.apply(x, "same"), y),
    "function that clones": lambda x, y: flat(Reverse.apply(x, "clone"), y),
    "function in place": lambda x, y: flat(Reverse.apply(x, "dirty"), y),
    "mul_": in_place(lambda x: x.mul_(3)),
    "mul_ of a view": in_place(lambda x: x[1:, :, :9].mul_(3)),
    "setitem": in_place(lambda x: x.__setitem__((..., 4), -9.0)),
    "data": in_place(lambda x: x.data.mul_(3)),
    "squeeze_": lambda x, y: cross_entropy(x[:1].clone().squeeze_(0), y[0]),
    "hook": with_hook,
    "changed arguments": with_changed_arguments,
    "no_grad": without_gradient,
    "hotops's loss": lambda x, y: hotops.nn.functional.cross_entropy(x.flatten(0, 1), y.flatten()),
    "hotops's softmax": lambda x, y: hotops.nn.functional.softmax(x, -1).square().sum(),
    "checkpoint": lambda x, y: checkpoint(FUSED["soft cap"], x, y, use_reentrant=False) + x.mean(),
    "reentrant checkpoint": lambda x, y: checkpoint(flat, x, y, use_reentrant=True),
}


@pytest.mark.parametrize("inside", [True, False], ids=["in forward", "after forward"])
@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_loss_gradients_and_logits(name, inside, device):
    loss_of, (ids, targets) = (FUSED | UNFUSED)[name], tokens(device)
    results = []
    for model in pair(device):
        logits, loss = model(ids, targets, loss_of) if inside else model(ids)
        results.append(gradients(model, loss if inside else loss_of(logits, targets)))
        was_unread = is_unread(logits)
        results[-1]["logits"] = logits.detach()
    torch.testing.assert_close(results[1], results[0])
    assert was_unread == (name in FUSED)


@pytest.mark.parametrize("name", [name for name in FUSED if name not in ("module", "two losses")])
def test_a_followed_tensor_has_the_plain_values_and_layout(name, device, monkeypatch):
    seen, (ids, targets) = [], tokens(device)
    monkeypatch.setitem(globals(), "cross_entropy", lambda x, y, **_: seen.append(x) or y.float())
    for model in pair(device):
        model(ids, targets, FUSED[name])
    theirs, ours = seen
    assert is_unread(ours)
    assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    assert torch.equal(ours, theirs)


def _reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.cpu().numpy(),
        lambda x: np.asarray(x.cpu()),
        lambda x: x.tolist(),
        lambda x: x.data_ptr() == x[0].data_ptr() != 0,
        lambda x: x.untyped_storage().nbytes(),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.from_dlpack(x),
        lambda x: [ord(character) for character in f"{x!r} {x[0, 0, 0]:.3f}"],
        lambda x: x[0, 0, 0].item(),
        lambda x: x.argmax(-1),
        lambda x: torch.vmap(torch.sum)(x),
        lambda x: torch.inference_mode()(lambda: x[0] * 2)() + x[0],
        copy.deepcopy,
        _reloaded,
        list,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reading_after_an_evaluation(read, mode, device):
    ids, targets = tokens(device)
    with mode():
        theirs, ours = (model.eval()(ids, targets) for model in pair(device))
    assert is_unread(ours[0])
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(read(ours[0]), read(theirs[0]))


def test_logits_are_plain_where_no_loss_is_expected():
    _, model = pair()
    ids, targets = tokens()
    with torch.no_grad():
        assert type(model(ids)[0]) is torch.Tensor
    assert type(model.out(torch.randn(3, WIDTH))) is torch.Tensor
    assert type(model.eval()(ids)[0]) is torch.Tensor
    hotops.patch(model.train(), keep_logits=True)
    assert type(model(ids, targets)[0]) is torch.Tensor


def test_a_failed_call_leaves_the_head_plain():
    _, model = pair()
    with pytest.raises(ZeroDivisionError):
        model(*tokens(), lambda x, y: 1 / 0)
    assert type(model.out(torch.randn(3, WIDTH))) is torch.Tensor


WEIGHT_CHANGES = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 1e-3).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-6, fused=True).step(),
    "doubled data": lambda model: model.out.weight.data.mul_(2),
    "negated data": lambda model: model.out.weight.data.neg_(),
    "rows reordered": lambda model: model.out.weight.data.copy_(model.out.weight.flip(0)),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_reading_after_the_weight_has_changed_is_an_error(change, device):
    plain, model = pair(device)
    ids, targets = tokens(device)
    (unread, loss), (read, _) = model(ids, targets), model(ids, targets)
    kept = read.detach()
    loss.backward()
    WEIGHT_CHANGES[change](model)
    torch.testing.assert_close((kept, read), (plain(ids)[0],) * 2)
    assert unread.shape == read.shape
    uses = [torch.argmax, repr]
    if device == "cpu":  # A fused loss does not wait for the GPU, and so asserts there.
        uses.append(lambda logits: flat(logits, targets))
    for use in uses:
        with pytest.raises(RuntimeError, match=r"weight has changed.*keep_logits=True"):
            use(unread)


def test_other_changes_after_the_call_do_not_reach_the_logits(device):
    plain, model = pair(device)
    ids, targets = tokens(device)
    inputs = []
    model.out.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    logits, _ = model(ids, targets)
    inputs[0].data.zero_()
    model.out.bias.data.zero_()
    model.out.weight.data = torch.zeros_like(model.out.weight)
    torch.testing.assert_close(logits, plain(ids)[0])


@pytest.mark.parametrize(
    "ask",
    [
        lambda logits, loss: logits.retain_grad(),
        lambda logits, loss: logits.register_hook(print),
        lambda logits, loss: torch.autograd.grad(loss, logits, allow_unused=True),
        lambda logits, loss: torch.autograd.backward(loss, inputs=[logits]),
    ],
)
def test_the_gradient_of_logits_that_the_loss_bypassed_is_an_error(ask):
    with pytest.raises(RuntimeError, match=r"fused with the head.*keep_logits=True"):
        ask(*pair()[1](*tokens()))


def test_retain_grad_before_the_loss_and_a_second_derivative(device):
    ids, targets = tokens(device)
    results = []
    for model in pair(device):
        logits, _ = model(ids)
        logits.retain_grad()
        (grad,) = torch.autograd.grad(flat(logits, targets), model.mix.weight, create_graph=True)
        results.append(gradients(model, grad.square().sum()) | {"logits": logits.grad})
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("loss_under_autocast", [False, True])
def test_autocast_is_as_it_was_when_the_head_ran(loss_under_autocast, device):
    plain, model = pair(device)
    ids, targets = tokens(device)
    with torch.autocast(device, torch.bfloat16):
        theirs, ours = plain(ids)[0], model(ids)[0]
    with torch.autocast(device, torch.bfloat16, enabled=loss_under_autocast):
        expected, loss = flat(theirs, targets), flat(ours, targets)
    assert (is_unread(ours), loss.dtype) == (True, expected.dtype)
    assert error(loss, flat(theirs.double(), targets)) < 2**-7
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(model, ours.sum()), gradients(plain, theirs.sum()))

    theirs, ours = plain(ids)[0], model(ids)[0]
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(flat(ours, targets), flat(theirs, targets))
        torch.testing.assert_close(ours, theirs)


class CheckpointedHead(TinyGPT):
    def forward(self, idx, targets):
        hidden = self.mix(self.parts.wte(idx))
        return checkpoint(lambda x: flat(self.out(x), targets), hidden, use_reentrant=False)


def test_checkpoints_around_the_model_and_around_the_head(device):
    ids, targets = tokens(device)
    plain, model = pair(device)
    expected = gradients(plain, plain(ids, targets, FUSED["soft cap"])[1])
    logits, loss = checkpoint(model, ids, targets, FUSED["soft cap"], use_reentrant=False)
    torch.testing.assert_close(gradients(model, loss), expected)
    assert is_unread(logits)

    plain = CheckpointedHead().to(device)
    ours, theirs = (gradients(m, m(ids, targets)) for m in (patched_copy(plain), plain))
    torch.testing.assert_close(ours, theirs)


def test_offloading_activations_leaves_the_logits_unread(device):
    ids, targets = tokens(device)
    plain, model = pair(device)
    hooks = lambda x: x.cpu().numpy(force=True).copy(), lambda x: torch.tensor(x, device=device)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        logits, loss = model(ids, targets, FUSED["soft cap"])
    expected = gradients(plain, plain(ids, targets, FUSED["soft cap"])[1])
    torch.testing.assert_close(gradients(model, loss), expected)
    assert is_unread(logits)


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x[..., :-2] * 2, lambda x: x[..., :-2]])
def test_a_compiled_loss_of_an_eager_model(prepare, device):
    torch.compiler.reset()
    loss_of = FUSED["soft cap"]
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    plain, model = pair(device)
    for ids, targets in (tokens(device), tokens(device)):
        expected = gradients(plain, loss_of(prepare(plain(ids)[0]), targets))
        actual = gradients(model, compiled(prepare(model(ids)[0]), targets))
        torch.testing.assert_close(actual, expected)


def test_a_compiled_model_of_ones_own():
    torch.compiler.reset()
    plain, model = pair()
    ids, targets = tokens()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    ours, theirs = (m(ids, targets, UNFUSED["function that clones"]) for m in (compiled, plain))
    torch.testing.assert_close(gradients(model, ours[1]), gradients(plain, theirs[1]))


def test_a_cuda_graph_of_a_fused_step(cuda):
    plain, model = pair(cuda)
    ids, targets = tokens(cuda)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(ids, targets)[0].sum()  # cuBLAS sets itself up outside the capture.
    with torch.cuda.graph(graph, stream=stream):
        skipped, loss = model(ids, targets)
        logits, _ = model(ids)
    ids.copy_(tokens(cuda)[0])
    graph.replay()
    torch.testing.assert_close((logits, loss), plain(ids, targets))
    with pytest.raises(RuntimeError, match="during the capture"):
        skipped.sum()


def test_functional_gradients():
    ids, targets = tokens()

    def grads(model):
        loss = lambda weights: torch.func.functional_call(model, weights, (ids, targets))[1]  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(*map(grads, pair()))


def _sequential():
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB))


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (TinyGPT, {"", "out"}),
        (lambda: TinyGPT(classes=64), {"", "out"}),
        (lambda: TinyGPT(classes=2), set()),
        (lambda: TinyGPT(classes=128), set()),
        (_sequential, {"", "1"}),
        (lambda: nn.ModuleDict({"lm": _sequential(), "value": nn.Linear(4, 1)}), {"lm", "lm.1"}),
    ],
)
def test_the_head_and_its_owner_are_found(build, names):
    assert hotops.patch(build()).swapped.keys() == names


def test_a_sequential_model_is_fused_with_a_loss_outside_it():
    model, (ids, targets) = patched_copy(_sequential()), tokens()
    assert "linear_cross_entropy" in ops_called(lambda: flat(model(ids), targets))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 3])
def test_ignored_targets_skip_the_head(reduction, ignored, device):
    plain, patched = pair(device)
    idx, targets = torch.randint(4, VOCAB, (2, 5, 40), device=device).unbind()
    targets[:, 3:] = ignored

    def loss(logits, targets):
        options = {"reduction": reduction, "ignore_index": ignored, "label_smoothing": 0.1}
        losses = flat(logits, targets, weight=ramp(logits), **options)
        return (losses * torch.linspace(0.5, 2, losses.numel(), device=device)).sum()

    with Work() as work:
        ours = patched(idx, targets, loss)[1]
    assert work.head_rows == 16
    theirs = plain(idx, targets, loss)[1]
    torch.testing.assert_close(gradients(patched, ours), gradients(plain, theirs))


@pytest.mark.parametrize("follows_the_labels", [False, True])
def test_a_target_that_the_host_has_not_seen(follows_the_labels, device, monkeypatch):
    monkeypatch.setattr(Call, "on_host", lambda call, target: None)  # As on a GPU.
    plain, patched = pair(device)
    idx, targets = torch.randint(VOCAB, (2, 5, 40), device=device).unbind()
    targets[:, :-3] = -100

    def loss(logits, targets):
        return flat(logits[:, :-1], (targets if follows_the_labels else idx)[:, 1:])

    with Work() as work:
        ours = patched(idx, targets, loss)[1]
    assert work.head_rows == (16 if follows_the_labels else 5 * 39)
    theirs = plain(idx, targets, loss)[1]
    torch.testing.assert_close(gradients(patched, ours), gradients(plain, theirs))


def test_targets_that_change_during_the_call(device):
    plain, patched = pair(device)
    idx, targets = torch.randint(VOCAB, (2, 5, 40), device=device).unbind()

    def loss(logits, given):
        return flat(logits, given.copy_(targets))

    ours, theirs = (m(idx, torch.full_like(idx, -100), loss)[1] for m in (patched, plain))
    torch.testing.assert_close(gradients(patched, ours), gradients(plain, theirs))
