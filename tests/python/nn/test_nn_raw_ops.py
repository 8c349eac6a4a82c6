"""The transformer ops, called directly: any arguments give a result or an ordinary error."""

import pytest
import torch

import hotops
import raw_calls

ops = torch.ops.hotops
BAD_VALUES = "out of bounds|out of range"
LOSS = {"reduction": 0, "ignore_index": -100, "label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0}
NORM = {"dims": 1, "subtract_mean": True, "eps": 1e-5, "weight_offset": 0.0}
CAUSAL = {"dim": 1, "is_causal": True, "scale": 0.5}


def random(*shape, names):
    return {name: torch.randn(shape) for name in names.split()}


def rows(names):
    return random(5, 16, names=names)


def vectors(names):
    return random(16, names=names)


def norm_call(row_names, vector_names):
    return rows(row_names) | vectors(vector_names) | {"normalized_shape": [16]}


def rotary_call(**options):
    heads = {"q": torch.randn(2, 6, 5, 16), "k": torch.randn(2, 3, 5, 16)}
    return heads | rows("cos sin") | options


def norm_rotary_call():
    tensors = random(2, 5, 3, 16, names="q k") | random(2, 5, 16, names="cos sin")
    options = {"eps": 1e-5, "weight_offset": 1.0, "interleaved": False}
    return tensors | vectors("q_weight k_weight") | options


def loss_call(logits_name, classes=16, **options):
    targets = {"target": torch.tensor([0, classes - 1, -100, 3, 3]), "weight": torch.rand(classes)}
    return rows(logits_name) | targets | options


def linear_loss_call(**options):
    layer = {"linear_weight": torch.randn(19, 16), "linear_bias": torch.randn(19)}
    return loss_call("input", 19, **layer, **options)


def head_call(**options):
    return (
        rows("input")
        | {"linear_weight": torch.randn(19, 16), "linear_bias": torch.randn(19)}
        | options
    )


def log_probs_call(**options):
    return head_call(
        target=torch.tensor([0, 18, -100, 3, 3]), softcap=9.0, ignore_index=-100, **options
    )


def kl_div_call(**options):
    teacher = {
        "teacher_input": torch.randn(5, 8),
        "teacher_weight": torch.randn(19, 8),
        "teacher_bias": torch.randn(19),
    }
    return head_call(**teacher, mask=torch.arange(5) != 2, beta=0.3, softcap=9.0, **options)


def upstream_gradients():
    return random(5, names="grad_result grad_entropy") | {"wanted": [True] * 3}


def with_row_terms(forward, arguments):
    return arguments | {"row_terms": forward(**arguments)[1], "grad_loss": torch.randn(5)}


def shard_call():
    """Classes 3 to 21 of 25."""
    return linear_loss_call(**LOSS, first_class=3) | {"weight": torch.rand(25)}


def fp8_call(**options):
    values, scales = ops._fp8_quantize(torch.randn(5, 16))
    return {"values": values, "scales": scales, "weight": torch.randn(19, 16)} | options


def moe_call():
    tensors = {
        "gate_up_weight": torch.randn(3, 8, 16) / 4,
        "down_weight": torch.randn(3, 16, 4),
        "expert_ids": torch.arange(10).view(5, 2) % 3,
        "expert_weights": torch.rand(5, 2),
        "gate_up_bias": torch.randn(3, 8),
        "down_bias": torch.randn(3, 16),
    }
    options = {"activation": "silu", "gated": True, "interleaved": True}
    return rows("input") | tensors | options | {"limit": 2.0, "alpha": 1.7, "up_offset": 1.0}


def moe_backward_call():
    call = moe_call()
    _, hidden = ops._moe_forward(**call)
    return call | rows("grad_output") | {"hidden": hidden, "wanted": [True] * 6}


CALLS = {
    "layer_norm": lambda: norm_call("input", "weight bias"),
    "rms_norm": lambda: norm_call("input", "weight"),
    "add_layer_norm": lambda: norm_call("x residual", "weight bias"),
    "add_rms_norm": lambda: norm_call("x residual", "weight"),
    "_forking_norm": lambda: (
        norm_call("input", "weight bias")
        | {"subtract_mean": True, "eps": 1e-5, "weight_offset": 0.0, "out_dtype": None}
    ),
    "_column_sums": lambda: rows("matrix") | {"dtype": torch.float32},
    "_norm_forward": lambda: {
        **rows("input residual"),
        **vectors("weight bias"),
        **{**NORM, "out_dtype": torch.float32, "keep_moments": True},
    },
    "_norm_backward": lambda: {
        **rows("grad_output grad_sum input"),
        **vectors("weight bias"),
        **{**NORM, "moments": torch.rand(5, 2), "residual_dtype": torch.float32},
    },
    "softmax": lambda: rows("input") | CAUSAL,
    "_softmax_forward": lambda: rows("input") | CAUSAL | {"out_dtype": torch.float32},
    "_softmax_backward": lambda: (
        rows("grad_output output") | CAUSAL | {"input_dtype": torch.float32}
    ),
    "dropout": lambda: rows("input") | {"p": 0.25, "seed": torch.tensor(7)},
    "_dropout": lambda: rows("input addend") | {"p": 0.25, "seed": torch.tensor(7)},
    "gelu": lambda: rows("input"),
    "_activation": lambda: rows("input") | {"activation": "squared_relu"},
    "_activation_forward": lambda: rows("input") | {"activation": "gelu_tanh"},
    "_activation_backward": lambda: rows("grad_output input") | {"activation": "gelu"},
    "_gated": lambda: rows("gate up") | {"activation": "squared_relu"},
    "swiglu": lambda: rows("gate up"),
    "geglu": lambda: rows("gate"),
    "_gated_forward": lambda: rows("gate up") | {"activation": "silu"},
    "_gated_backward": lambda: (
        rows("grad_output gate up") | {"activation": "silu", "recompute": True}
    ),
    "_gated_linear": lambda: {
        **rows("gate up"),
        **{"weight": torch.randn(3, 16), "bias": torch.randn(3), "activation": "silu"},
    },
    "_fp8_linear": lambda: rows("input") | {"weight": torch.randn(3, 16), "bias": torch.randn(3)},
    "_fp8_quantize": lambda: rows("input"),
    "_fp8_linear_forward": lambda: fp8_call(
        bias=torch.randn(19), dtype=torch.float32, transposed=False
    ),
    "_fp8_linear_backward": lambda: fp8_call(
        grad_output=torch.randn(5, 19), trains_input=True, transposed=False
    ),
    "moe": moe_call,
    "_moe_forward": moe_call,
    "_moe_backward": moe_backward_call,
    "apply_rotary": rotary_call,
    "_norm_rotary_forward": norm_rotary_call,
    "_norm_rotary_backward": lambda: (
        norm_rotary_call() | random(2, 5, 3, 16, names="grad_q grad_k") | {"trains_weights": True}
    ),
    "_rotary": lambda: rotary_call(interleaved=True, transposed=True),
    "cross_entropy": lambda: loss_call("input"),
    "cross_entropy_overwrite": lambda: loss_call("input"),
    "_cross_entropy_forward": lambda: loss_call("logits", **LOSS),
    "_cross_entropy_forward_overwriting": lambda: loss_call("logits", **LOSS),
    "_cross_entropy_backward": lambda: with_row_terms(
        ops._cross_entropy_forward, loss_call("logits", **LOSS)
    ),
    "_cross_entropy_rescale": lambda: rows("gradient") | random(5, names="row_scales grad_loss"),
    "linear_cross_entropy": linear_loss_call,
    "_linear_cross_entropy_forward": lambda: (
        linear_loss_call(**LOSS, wanted=[True] * 3) | {"reduction": 1}
    ),
    "_linear_cross_entropy_backward": lambda: (
        with_row_terms(
            ops._linear_cross_entropy_forward, linear_loss_call(**LOSS, wanted=[False] * 3)
        )
        | {"wanted": [True] * 3}
    ),
    "linear_log_probs": lambda: log_probs_call(return_entropy=True, return_statistics=True),
    "_linear_log_probs_forward": lambda: log_probs_call(
        scale=0.5,
        entropy=True,
        statistics=True,
        kept_tokens=2,
        grad_result=torch.randn(5),
        wanted=[True] * 3,
    ),
    "_linear_log_probs_backward": lambda: log_probs_call(
        scale=0.5, kept=torch.randn(2, 128), **upstream_gradients()
    ),
    "linear_kl_div": lambda: kl_div_call(return_entropy=True),
    "_linear_kl_div": lambda: kl_div_call(
        scale=0.5, teacher_scale=0.7, teacher_softcap=0.0, entropy=True, **upstream_gradients()
    ),
    "_sharded_loss_statistics": shard_call,
    "_sharded_loss_sums": lambda: {"statistics": torch.rand(5, 4), "max": torch.ones(5)},
    "_sharded_loss_finish": lambda: {
        **{"max": torch.randn(5), "sums": torch.rand(2, 5) + 1},
        **{"target": torch.tensor([0, 15, -100, 3, 3]), "weight": torch.rand(16), **LOSS},
    },
    "_sharded_loss_backward": lambda: (
        shard_call()
        | {"grad_losses": torch.randn(5), "row_terms": torch.rand(5, 3) + torch.tensor([15, 0, 0])}
        | {"wanted": [True] * 3}
    ),
}


def test_every_op_has_a_call():
    assert raw_calls.ops_defined_in("nn") == CALLS.keys() | {"_copy_matrices"}


@pytest.mark.parametrize("name", CALLS)
def test_variations(device, name):
    # The order of a sum may follow the strides.
    returned = raw_calls.check_variations_on(
        device, getattr(ops, name), CALLS[name](), BAD_VALUES, rtol=1e-5, atol=1e-5
    )
    assert any(label.endswith("dims_reversed") for label in returned)


def test_variations_of_a_linear_layer(device):
    schema = torch._C.parse_schema("linear(Tensor input, Tensor weight, Tensor bias) -> Tensor")

    def linear(input, weight, bias):
        layer = hotops.nn.Linear(1, 1)
        del layer.weight, layer.bias
        layer.weight, layer.bias = (
            p.detach().requires_grad_() if torch.is_tensor(p) and p.is_floating_point() else p
            for p in (weight, bias)
        )
        return layer(input)

    call = rows("input weight") | random(5, names="bias")
    returned = raw_calls.check_variations_on(
        device, linear, call, BAD_VALUES, schema=schema, rtol=1e-5, atol=1e-5
    )
    assert "weight dims_reversed" in returned
