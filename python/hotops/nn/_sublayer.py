"""Up to half of a transformer layer as one call and one autograd node. See ops/nn/sublayer.h."""

from collections.abc import Sequence

from torch import Tensor

from hotops._native import _C

# Plain tuples, as a model builds dozens of them in each layer's call.

# A, B, B's bias, the scale, and the probability of dropout.
Adapter = tuple[Tensor, Tensor, Tensor | None, float, float]
# The weight as [outputs, inputs], the bias, the adapter, and whether the weight's matmuls use FP8.
Layer = tuple[Tensor | None, Tensor | None, Adapter | None, bool]
# The weight, the bias, whether it is a layer norm, eps, and the weight's offset.
Norm = tuple[Tensor | None, Tensor | None, bool, float, float]
# The head size; q's and k's RMS norm weights, their eps and offset; cos, sin, and `interleaved`.
Heads = tuple[int, Tensor | None, Tensor | None, float, float, Tensor | None, Tensor | None, bool]
# The activation's name, and the layer after it.
Gating = tuple[str, Layer]


def sublayer(
    input: Tensor,
    layers: Sequence[Layer],
    *,
    norm: Norm | None = None,
    branch: Tensor | None = None,
    heads: Heads | None = None,
    gating: Gating | None = None,
    norm_input: Tensor | None = None,
    base_output: Tensor | None = None,
) -> list[Tensor]:
    """The layers' results; or with `heads` q, k and v; or with `gating` that layer's result.

    `norm` applies to `input + branch` first, and that sum then ends the list. With `norm_input`,
    `input` is already the norm of that, and need not be kept for the backward pass. `base_output`
    stands for a layer's own matmul. The list is empty if the tensors don't suit the kernels.
    """
    return _C.sublayer(input, layers, norm, branch, heads, gating, norm_input, base_output)
