"""The FP8 recipe in plain torch. A quantised matrix is its values and a scale for each row."""

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
LARGEST = 448
SMALLEST_EXPONENT = -126


def power_of_two(exponents):
    return torch.exp2(exponents.clamp(min=SMALLEST_EXPONENT).double()).float()


def exponent(scales):
    return torch.frexp(scales).exponent - 1


def quantize(x):
    x = x.float()
    amax = x.abs().amax(1).double()
    is_finite = amax.isfinite()
    # log2 is not exact on a GPU, so a comparison settles the rounding.
    scales = power_of_two((amax.where(is_finite, 0) / LARGEST).log2().round())
    scales = scales.where(~is_finite | (amax <= LARGEST * scales.double()), 2 * scales)
    return (x / scales[:, None]).where(is_finite[:, None], torch.nan).to(E4M3), scales


def dequantize(values, scales):
    return values.double() * scales.double()[:, None]


def _shifted_transpose(values, shifts):
    return (values.float() * power_of_two(shifts)[:, None]).to(E4M3).t()


def transposed(values, scales):
    top = scales.max()
    shifts = exponent(scales) - exponent(top)
    return _shifted_transpose(values, shifts), top.expand(values.shape[1])


def transposed_pair(a, b):
    exponents = exponent(a[1]) + exponent(b[1])
    top = exponents.max()[None]
    shifts = exponents - top
    shift, scale = (each.div(2, rounding_mode="trunc") for each in (shifts, top))
    return (
        (_shifted_transpose(a[0], shifts - shift), power_of_two(top - scale)),
        (_shifted_transpose(b[0], shift), power_of_two(scale)),
    )


def product(a, b):
    return dequantize(*a) @ dequantize(*b).t()


def linear_and_gradients(x, weight, bias, dy):
    """The output, and the gradients of the input and of the weight, from exact sums."""
    x8, w8, dy8 = quantize(x), quantize(weight), quantize(dy)
    y = product(x8, w8) + (0 if bias is None else bias.double())
    return y, product(dy8, transposed(*w8)), product(*transposed_pair(dy8, x8))


def assert_same_bytes(matrix, expected):
    """Zeros may follow each expected row. A NaN's or a zero's sign doesn't count."""
    values, scales = expected
    padded = F.pad(values.float(), (0, matrix.values.shape[1] - values.shape[1]))
    actual = matrix.values.view(E4M3).float()
    torch.testing.assert_close(matrix.scales, scales, rtol=0, atol=0)
    torch.testing.assert_close(actual, padded, rtol=0, atol=0, equal_nan=True)


def error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


class Linear(torch.autograd.Function):
    """For float32 tensors."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        y = product(quantize(x.flatten(0, -2)), quantize(weight))
        return y.bfloat16().float().view(*x.shape[:-1], -1)

    @staticmethod
    def backward(context, dy):
        x, weight = context.saved_tensors
        _, dx, dw = linear_and_gradients(x.flatten(0, -2), weight, None, dy.flatten(0, -2))
        return dx.bfloat16().float().view_as(x), dw.float()
