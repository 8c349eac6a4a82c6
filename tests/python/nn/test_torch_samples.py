"""The inputs with which torch tests its own functions and modules, through ours."""

import functools

import pytest
import torch
import torch.nn.functional as F
from nn_oracle import ARGUMENT_ERRORS, DTYPES
from torch.utils._pytree import tree_leaves, tree_map_only

import hotops.nn
from hotops.nn import functional as H

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values to real")

# The names of the OpInfos whose inputs each function takes.
OP_INFOS = {
    "layer_norm": ["nn.functional.layer_norm", "native_layer_norm"],
    "rms_norm": ["nn.functional.rms_norm"],
    "softmax": ["softmax"],
    "gelu": ["nn.functional.gelu"],
    "cross_entropy": ["nn.functional.cross_entropy"],
    "linear_cross_entropy": ["nn.functional.linear_cross_entropy"],
}
MODULES = [
    "LayerNorm",
    "RMSNorm",
    "Softmax",
    "GELU",
    "Linear",
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
]
# The default (rtol, atol) of torch.testing.assert_close.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@functools.cache
def databases():
    """Imported late, as that takes seconds. It would also freeze the flags of torch.backends."""
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return op_db, module_db


def torchs(namespace, name):
    if not hasattr(namespace, name):
        pytest.skip(f"this torch has no {name}")
    return getattr(namespace, name)


def op_infos(names):
    infos = [info for info in databases()[0] if info.name in names]
    assert {info.name for info in infos} == set(names)
    return infos


def module_info(cls):
    (info,) = (info for info in databases()[1] if info.module_cls is cls)
    return info


# Inputs are made on the CPU, so that both devices get the same values.
def moved(arguments, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)


def arguments_of(sample, device):
    return moved(((sample.input, *sample.args), sample.kwargs), device)


def samples(names, device):
    """An OpInfo's reference inputs include its sample inputs."""
    for info in op_infos(names):
        for dtype in sorted(info.supported_dtypes(device), key=str):
            trains = dtype.is_floating_point or dtype.is_complex
            inputs = list(info.reference_inputs("cpu", dtype, requires_grad=trains))
            assert inputs
            yield from (arguments_of(sample, device) for sample in inputs)


def widened(x, dtype=torch.float64):
    is_inexact = x.is_floating_point() or x.is_complex()
    return x.to(torch.promote_types(x.dtype, dtype)) if is_inexact else x


def output_and_gradients(function, arguments, upstream):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments
    )
    output = function(*args, **kwargs)
    trained = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    if not trained:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, trained, upstream.to(output.dtype))]


def assert_agrees(ours, reference, arguments):
    """Allows twice torch's error against float64, plus torch's own tolerance for the dtype.

    The samples have rows of one or two values, where gradients cancel, and a negative eps. There
    torch's 16-bit result can be exact by luck, so its error in float32 counts too.
    """
    in_float32 = tree_map_only(torch.Tensor, lambda x: widened(x, torch.float32), arguments)
    output = reference(*arguments[0], **arguments[1])
    upstream = torch.randn(output.shape, dtype=output.dtype).to(output.device)
    results = zip(
        output_and_gradients(ours, arguments, upstream),
        output_and_gradients(reference, arguments, upstream),
        output_and_gradients(reference, in_float32, upstream),
        output_and_gradients(reference, tree_map_only(torch.Tensor, widened, arguments), upstream),
        strict=True,
    )
    for index, (actual, expected, single, exact) in enumerate(results):
        label = f"result {index} of {arguments}"
        assert (actual.dtype, actual.device) == (expected.dtype, expected.device), label
        errors = (torch.stack([widened(expected), widened(single)]) - exact).abs().nan_to_num(0, 0)
        rtol, atol = TOLERANCES[actual.dtype.to_real()]
        torch.testing.assert_close(
            widened(actual),
            exact,
            rtol=rtol,
            atol=atol + 2 * (errors.max().item() if errors.numel() else 0),
            equal_nan=True,
            msg=lambda message, label=label: f"{message}\n{label}",
        )


@pytest.mark.parametrize("name", OP_INFOS)
def test_function_samples(device, name):
    function = torchs(F, name)

    def reference(*args, options=None, **kwargs):
        """Drops `options`: it selects torch's chunked linear loss, which may refuse float64."""
        return function(*args, **kwargs)

    for arguments in samples(OP_INFOS[name], device):
        if name == "softmax" and len(arguments[0]) == 3:  # torch.softmax takes dtype third.
            arguments = arguments[0][:2], {"dtype": arguments[0][2]}
        assert_agrees(getattr(H, name), reference, arguments)


def dropout_module(input, p=0.5, training=True):
    return hotops.nn.Dropout(p).train(training)(input)


@pytest.mark.parametrize("dropout", [H.dropout, dropout_module])
def test_dropout_samples(device, dropout):
    def ours(*args, **kwargs):
        torch.manual_seed(1)
        return dropout(*args, **kwargs)

    def with_our_mask(input, p=0.5, training=True):
        if not training or p in (0, 1):
            return F.dropout(input, p, training)
        return input * (ours(torch.ones_like(input), p) != 0) / (1 - p)

    for arguments in samples(["nn.functional.dropout"], device):
        assert_agrees(ours, with_our_mask, arguments)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "gelu", "linear_cross_entropy"])
def test_function_errors(device, name):
    torchs(F, name)
    infos = [info for info in op_infos(OP_INFOS[name]) if info.error_inputs_func]
    assert infos
    for error in (error for info in infos for error in info.error_inputs("cpu")):
        args, kwargs = arguments_of(error.sample_input, device)
        with pytest.raises(ARGUMENT_ERRORS, match=f"{name}: expected|ignore_index"):
            getattr(H, name)(*args, **kwargs)


def built(cls, sample, device):
    return cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(device)


def with_state(module):
    return lambda state, *args, **kwargs: torch.func.functional_call(module, state, args, kwargs)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_module_samples(device, name, dtype):
    cls = torchs(torch.nn, name)
    info = module_info(cls)
    inputs = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=True)
    assert inputs
    for sample in inputs:
        ours, reference = (
            built(each, sample, device).to(dtype) for each in (getattr(hotops.nn, name), cls)
        )
        reference.options = None  # It may select a linear loss that refuses float64.
        ours.load_state_dict(reference.state_dict())
        state = dict(reference.state_dict(keep_vars=True))
        args, kwargs = moved((sample.forward_input.args, sample.forward_input.kwargs), device)
        (args[0] if args else kwargs["input"]).requires_grad_()
        assert_agrees(with_state(ours), with_state(reference), ((state, *args), kwargs))


@pytest.mark.parametrize("name", ["Softmax", "CrossEntropyLoss", "LinearCrossEntropyLoss"])
def test_module_errors(device, name):
    info = module_info(torchs(torch.nn, name))
    if info.module_error_inputs_func is None:
        pytest.skip(f"this torch has no error inputs for {name}")
    errors = info.module_error_inputs_func(
        info, "cpu", torch.float32, requires_grad=False, training=True
    )
    for sample in (error.module_error_input for error in errors):
        with pytest.raises(ARGUMENT_ERRORS, match=r"expected|must be|ignore_index"):
            module = built(getattr(hotops.nn, name), sample, device)
            module(*moved(sample.forward_input.args, device))
