"""hotops.nn.Linear, where it runs our op and where it is torch's layer."""

import pytest
import torch
from nn_oracle import assert_matches, each_shape
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

import hotops.nn
from profiled import op_names


def ours_and_torchs(device="cpu", **options):
    ours, torchs = (
        cls(24, 37, device=device, **options) for cls in (hotops.nn.Linear, torch.nn.Linear)
    )
    ours.load_state_dict(torchs.state_dict())
    return ours, torchs


@each_shape([(24,), (0, 24), (3, 7, 24)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_matches_torch(device, shape, bias, autocast):
    ours, torchs = ours_and_torchs(device, bias=bias)
    names, parameters = zip(*torchs.state_dict().items(), strict=True)

    def function_of(layer):
        @torch.autocast(device, torch.bfloat16, enabled=autocast)
        def function(x, *values):
            return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

        return function

    x = torch.randn(shape, device=device)
    is_fused = "hotops::sublayer" in op_names(lambda: ours(x.clone().requires_grad_()))
    assert is_fused == (x.numel() > 0)
    assert_matches(function_of(ours), function_of(torchs), x, *parameters)


def frozen_weight(layer):
    layer.weight.requires_grad_(False)
    return layer


def parametrized(layer):
    return register_parametrization(layer, "weight", torch.nn.Tanh())


USES = {
    "frozen weight": frozen_weight,
    "parametrized": parametrized,
    "changed in place": lambda layer: lambda x: layer(x).relu_(),
    "checkpointed": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "symbolically traced": torch.fx.symbolic_trace,
    "vmapped": torch.vmap,
}


@pytest.mark.parametrize("use", USES)
def test_works_where_torchs_layer_does(device, use):
    x = torch.randn(3, 7, 24, device=device, requires_grad=True)

    def results(layer):
        output = USES[use](layer)(x)
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        return output, torch.autograd.grad(output.square().mean(), [x, *trained])

    torch.testing.assert_close(*map(results, ours_and_torchs(device)))


def test_the_weight_may_change_if_the_input_needs_no_gradient(device):
    x = torch.randn(3, 24, device=device)

    def gradient(layer):
        output = layer(x)
        layer.weight.detach().mul_(0.9)
        return torch.autograd.grad(output.square().sum(), layer.weight)

    torch.testing.assert_close(*map(gradient, ours_and_torchs(device)))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_backward_pass_keeps_the_weight_of_the_forward_pass(device, autocast):
    x = torch.randn(3, 24, device=device, requires_grad=True)

    def gradient(layer):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = layer(x)
        layer.weight.data = 2 * layer.weight.data
        return torch.autograd.grad(output.sum(), x)

    torch.testing.assert_close(*map(gradient, ours_and_torchs(device)))


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(5, 23), "cannot be multiplied"), (torch.ones(5, 24).double(), "same dtype")],
    ids=["width", "dtype"],
)
def test_a_wrong_input_gets_torchs_error(x, message):
    with pytest.raises(RuntimeError, match=message):
        ours_and_torchs()[0](x.requires_grad_())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no trace")
def test_a_traced_layer_follows_new_input(device):
    ours, torchs = ours_and_torchs(device)
    traced = torch.jit.trace(ours, torch.randn(2, 24, device=device, requires_grad=True))
    x = torch.randn(3, 7, 24, device=device)
    torch.testing.assert_close(traced(x), torchs(x))
