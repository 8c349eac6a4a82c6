"""hotops.nn's modules and functions as drop-ins for torch's."""

import copy
import inspect
import operator
import pickle

import nn_references as references
import pytest
import torch
from nn_cases import targets
from nn_oracle import assert_matches, assert_same_bits, each_dtype

import hotops.nn

MODULES = {
    "LayerNorm": lambda nn: nn.LayerNorm(19, 1e-3),
    "LayerNorm_2d_no_bias": lambda nn: nn.LayerNorm((7, 19), bias=False),
    "LayerNorm_bare": lambda nn: nn.LayerNorm(19, elementwise_affine=False),
    "RMSNorm": lambda nn: nn.RMSNorm(19),
    "RMSNorm_2d": lambda nn: nn.RMSNorm((7, 19), 1e-3),
    "RMSNorm_bare": lambda nn: nn.RMSNorm(19, elementwise_affine=False),
    "Softmax": lambda nn: nn.Softmax(-1),
    "Softmax_first_dim": lambda nn: nn.Softmax(dim=0),
    "Dropout_eval": lambda nn: nn.Dropout(0.5).eval(),
    "GELU": lambda nn: nn.GELU(),
    "GELU_tanh": lambda nn: nn.GELU("tanh"),
    "CrossEntropyLoss": lambda nn: nn.CrossEntropyLoss(),
    "CrossEntropyLoss_options": lambda nn: nn.CrossEntropyLoss(
        torch.ones(19), reduction="none", label_smoothing=0.1
    ),
}
each_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


def ours_and_torchs(build, device):
    """Our module and torch's, with the same random state."""
    ours, torchs = build(hotops.nn).to(device), build(torch.nn).to(device)
    for tensor in torchs.state_dict().values():
        tensor.uniform_(0.5, 1.5)
    ours.load_state_dict(torchs.state_dict())
    return ours, torchs


def inputs_for(module, x):
    return [x, targets(x)] if isinstance(module, torch.nn.CrossEntropyLoss) else [x]


def run(module, inputs, upstream):
    x = inputs[0].detach().requires_grad_()
    output = module(x, *inputs[1:])
    upstream = upstream.flatten()[: output.numel()].view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, [x, *module.parameters()], upstream)]


@each_module
def test_same_class_state_and_results_as_torch(device, build):
    ours, torchs = ours_and_torchs(build, device)
    assert isinstance(ours, type(torchs))
    assert_same_bits(build(hotops.nn).state_dict(), build(torch.nn).state_dict())
    x, upstream = torch.randn(2, 7, 19, device=device)
    inputs = inputs_for(ours, x)
    torch.testing.assert_close(run(ours, inputs, upstream), run(torchs, inputs, upstream))


@each_module
@each_dtype
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_torchs_dtypes(device, build, dtype, autocast_dtype):
    ours, torchs = ours_and_torchs(build, device)
    x, upstream = torch.randn(2, 7, 19, device=device, dtype=dtype)
    inputs = inputs_for(ours, x)
    autocast = torch.autocast(device, autocast_dtype)
    ours.forward, torchs.forward = autocast(ours.forward), autocast(torchs.forward)
    results = zip(run(ours, inputs, upstream), run(torchs, inputs, upstream), strict=True)
    for actual, expected in results:
        assert actual.dtype == expected.dtype
        difference = (actual.float() - expected.float()).norm()
        assert difference < 8 * torch.finfo(dtype).eps * expected.float().norm()


def test_autocast_with_overwritten_logits_and_a_loss_scale(device):
    logits = torch.randn(4096, 111, device=device, dtype=torch.float16)
    with torch.autocast(device, torch.float16):
        assert_matches(
            hotops.nn.CrossEntropyLoss(overwrite_logits=True),
            lambda x, target: references.cross_entropy(
                x.to(torch.promote_types(x.dtype, torch.float32)), target
            ),
            logits,
            targets(logits),
            upstream=torch.tensor(65536.0, device=device),
        )


@each_module
def test_pickle_and_deepcopy(build):
    module, _ = ours_and_torchs(build, "cpu")
    inputs = inputs_for(module, torch.randn(7, 19))
    for duplicate in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(duplicate(*inputs), module(*inputs))


@pytest.mark.parametrize(
    "name",
    [
        *("LayerNorm", "RMSNorm", "Softmax", "Dropout", "GELU", "CrossEntropyLoss"),
        *("functional.layer_norm", "functional.softmax", "functional.dropout"),
        *("functional.rms_norm", "functional.cross_entropy"),
    ],
)
def test_torchs_arguments_come_first(name):
    def arguments(nn):
        parameters = inspect.signature(operator.attrgetter(name)(nn)).parameters
        return [(parameter.name, parameter.default) for parameter in parameters.values()]

    expected = arguments(torch.nn)
    assert arguments(hotops.nn)[: len(expected)] == expected


needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no trace")


@needs_trace
@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in MODULES if "Norm" in name])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_traced_norm_follows_new_input(device, name, mode):
    ours, torchs = ours_and_torchs(MODULES[name], device)
    with mode():
        traced = torch.jit.trace(ours, torch.randn(2, 7, 19, device=device))
    x, upstream = torch.randn(2, 5, 7, 19, device=device)
    exact = run(torchs.double(), [x.double()], upstream)
    torch.testing.assert_close(run(traced, [x], upstream), [tensor.float() for tensor in exact])


@needs_trace
@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_traced_norm_takes_its_shape_from_a_tensor(name):
    def ours(x):
        normed, _ = getattr(hotops.nn.functional, f"add_{name}")(x, x, x.shape[-1:])
        return normed + getattr(hotops.nn.functional, name)(x, x.shape[-1:])

    x, norm = torch.randn(5, 19), getattr(torch.nn.functional, name)
    traced = torch.jit.trace(ours, torch.randn(2, 19))
    torch.testing.assert_close(traced(x), norm(x + x, [19]) + norm(x, [19]))


def test_dropout_module_follows_train_and_eval(device):
    module, ones = hotops.nn.Dropout(0.75), torch.ones(999, device=device)
    assert module(ones).unique().tolist() == [0, 4]
    assert_same_bits(module.eval()(ones), ones)


def test_causal_softmax_module_means_the_last_dim(device):
    assert_matches(
        hotops.nn.Softmax(is_causal=True, scale=0.5),
        lambda x: references.causal_softmax(x, 0.5),
        torch.randn(3, 7, 19, device=device),
    )


def test_loss_module_passes_its_extras_on(device):
    options = {"z_loss": 0.05, "softcap": 2.0, "ignore_index": 3}
    logits = torch.randn(7, 19, device=device)
    original = logits.clone()
    assert_matches(
        hotops.nn.CrossEntropyLoss(overwrite_logits=True, **options),
        lambda x, target: references.cross_entropy(x, target, **options),
        logits,
        targets(logits, 3),
    )
    assert not torch.equal(logits, original)
