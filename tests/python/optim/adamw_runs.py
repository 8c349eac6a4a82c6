"""Parameters and gradients that several optimizers can be given in turn."""

import torch
from torch import nn

# A scalar, an empty tensor, less than a pack, and more than a chunk of each kernel.
SHAPES = [(), (0, 3), (3,), (19, 111), (2, 3, 4, 5), (16384 + 4099,)]


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(_draw(shape, dtype, generator).to(device)) for shape in shapes]


def copies_of(params, dtype=None):
    return [nn.Parameter(p.detach().to(dtype or p.dtype, copy=True)) for p in params]


def set_gradients(params, step, scale=1.0):
    """The same values in any dtype."""
    generator = torch.Generator().manual_seed(100 + step)
    for p in params:
        p.grad = (_draw(p.shape, p.dtype, generator) * scale).to(p.device)


def _draw(shape, dtype, generator):
    parts = torch.randn(2, *shape, generator=generator).bfloat16().float()
    return (torch.complex(*parts) if dtype.is_complex else parts[0].clone()).to(dtype)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def run(optimizer, steps, clip=None, scale=1.0):
    for step in steps:
        set_gradients(params_of(optimizer), step, scale)
        if clip is not None:
            nn.utils.clip_grad_norm_(params_of(optimizer), clip)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    return [
        {"value": p.detach().cpu().clone()}
        | {name: x.cpu().clone() for name, x in optimizer.state.get(p, {}).items()}
        for p in params_of(optimizer)
    ]


def assert_same_bits(optimizer, expected):
    expected = expected if isinstance(expected, list) else snapshot(expected)
    torch.testing.assert_close(snapshot(optimizer), expected, rtol=0, atol=0)


def assert_matches(optimizer, expected, rtol=1e-5, atol=1e-6):
    torch.testing.assert_close(
        snapshot(optimizer), snapshot(expected), rtol=rtol, atol=atol, check_dtype=False
    )
