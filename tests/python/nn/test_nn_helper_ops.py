"""Helper ops can be called through torch.ops, so they check what their kernels would read."""

import pytest
import torch
from nn_oracle import ARGUMENT_ERRORS

ops = torch.ops.hotops

NORM = {"dims": 1, "subtract_mean": False, "eps": 1e-5, "weight_offset": 0.0}
LOSS = {"reduction": 0, "ignore_index": -100, "label_smoothing": 0.0, "z_loss": 0.0, "softcap": 0.0}


def valid_calls(device):
    """Each helper's arguments, by name."""
    x, vector = torch.ones(5, 16, device=device), torch.ones(16, device=device)
    norm = {"input": x, "weight": vector, "bias": vector, **NORM}
    gated = {"gate": x, "up": x, "activation": "silu"}
    heads = x.expand(2, 3, 5, 16)
    loss = {
        "input": x,
        "linear_weight": torch.ones(16, 16, device=device),
        "linear_bias": vector,
        "target": torch.zeros(5, dtype=torch.int64, device=device),
        "weight": vector,
        **LOSS,
    }
    row_terms = ops._linear_cross_entropy_forward(**loss, wanted=[False] * 3)[1]
    return {
        "_norm_forward": {**norm, "residual": x, "out_dtype": x.dtype, "keep_moments": True},
        "_norm_backward": {
            **norm,
            "grad_output": x,
            "grad_sum": x,
            "moments": x[:, :2],
            "residual_dtype": x.dtype,
        },
        "_gated_forward": gated,
        "_gated_backward": {**gated, "grad_output": x, "recompute": True},
        "_rotary": {
            **{"q": heads, "k": heads, "cos": x, "sin": x},
            **{"interleaved": False, "transposed": True},
        },
        "_linear_cross_entropy_forward": {**loss, "wanted": [True] * 3},
        "_linear_cross_entropy_backward": {
            **loss,
            "wanted": [True] * 3,
            "grad_loss": x[:, 0],
            "row_terms": row_terms,
        },
    }


FAULTS = {
    "short": lambda tensor: tensor[:-1] if tensor.dim() < 4 else tensor[:, :, :-1],
    "narrow": lambda tensor: tensor[..., :-1],
    "bytes": lambda tensor: tensor.to(torch.uint8),
}


def accepted_despite(fault, device):
    """The helpers' arguments that raise no error when `fault` changes them, one at a time."""
    accepted = []
    for helper, arguments in valid_calls(device).items():
        getattr(ops, helper)(**arguments)
        for name in (name for name, value in arguments.items() if torch.is_tensor(value)):
            try:
                getattr(ops, helper)(**{**arguments, name: fault(arguments[name])})
            except ARGUMENT_ERRORS:
                continue
            accepted.append((helper, name))
    return accepted


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_each_tensors_shape_and_dtype_are_checked(device, fault):
    assert accepted_despite(fault, device) == []


def test_each_tensors_device_is_checked(cuda):
    assert accepted_despite(torch.Tensor.cpu, cuda) == []


@pytest.mark.parametrize(
    ("helper", "change", "message"),
    [
        ("_norm_forward", {"dims": 3}, r"dims.*3"),
        ("_norm_forward", {"out_dtype": torch.int32}, "Int"),
        ("_norm_backward", {"dims": 0}, r"dims.*0"),
        ("_norm_backward", {"residual_dtype": torch.float64}, "Double"),
        ("_gated_backward", {"activation": "relu"}, r"activation.*relu"),
        ("_gated_backward", {"up": None}, "grad_output"),
        ("_linear_cross_entropy_forward", {"linear_bias": None}, "linear_bias"),
        ("_linear_cross_entropy_backward", {"linear_bias": None}, "linear_bias"),
    ],
    ids=str,
)
def test_options_are_checked(device, helper, change, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        getattr(ops, helper)(**{**valid_calls(device)[helper], **change})
