"""Each private name in `_varlen/_private.py` still does what hotops relies on it for."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from hotops._patch._varlen import _private as api


def test_dispatch_mode():
    class Recording(api.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args)

    seen, x = [], torch.ones(1)
    with Recording():
        x.softmax(0).item()
    assert seen == ["_softmax", "_local_scalar_dense"]


def test_flash_attention_takes_these_arguments():
    x = torch.empty(2, 9, 4, 16, dtype=torch.bfloat16, device="meta")
    assert api.flash_attention(x, x, x, None, 9, 3, 0.0, None).shape == x.shape


def test_flash_attention(cuda):
    x = torch.randn(9, 4, 16, dtype=torch.float16, device=cuda)
    bounds = torch.tensor([0, 2, 9], dtype=torch.int32, device=cuda)
    visible = torch.block_diag(torch.ones(2, 2), torch.ones(7, 7)).tril().triu(-2).bool()
    heads = x.transpose(0, 1).float()
    expected = scaled_dot_product_attention(heads, heads, heads, visible.to(cuda), scale=0.1)
    actual = api.flash_attention(x, x, x, bounds, 7, 3, 0.0, 0.1).transpose(0, 1)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=5e-3)


def test_own_hooks():
    module = nn.ReLU()
    assert api.own_hooks(module) == []
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(module, f"register_{kind}_hook")(print):
            assert api.own_hooks(module) == [print]


def test_has_global_hooks():
    for kind in ("forward", "forward_pre", "full_backward_pre"):
        assert not api.has_global_hooks()
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert api.has_global_hooks()


def test_is_compiled_module():
    module = nn.Linear(1, 1)
    assert not api.is_compiled_module(module)
    assert api.is_compiled_module(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert api.is_compiled_module(module)


def test_is_replica():
    module = nn.Linear(1, 1)
    assert not api.is_replica(module)
    assert api.is_replica(module._replicate_for_data_parallel())
