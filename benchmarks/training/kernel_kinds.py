"""Sorts a step's GPU time by kind of kernel."""

import re
from collections.abc import Iterable

from common.kernel_profile import Cost

MATMULS, ATTENTION, OPTIMIZER, IDLE = "matmuls", "attention", "optimizer", "idle"
FUSED, COPIES = "fused kernels", "casts, adds, copies"
KINDS = MATMULS, ATTENTION, FUSED, COPIES, OPTIMIZER, IDLE

# The first pattern found in a kernel's name decides. What matches none is a Triton kernel.
_PATTERNS = (
    # The compiler names its kernels after the ops around them, attention included.
    (FUSED, r"^triton_(poi|red|per)_"),
    (OPTIMIZER, r"hotops::optim|adam|lpnorm|multi_tensor_apply.*(multiplies|plus)"),
    (FUSED, r"^(?!.*hotops::gemm::gemm_kernel).*hotops::"),
    (ATTENTION, r"flash|fmha|sdpa|cudnn"),
    (MATMULS, r"nvjet|gemm|gemv|cutlass|cublas|^_fused_\w+_proj|^_moe_bwd"),
    (COPIES, r"\bat::|at_cuda_detail|softmax_warp|^mem(cpy|set)"),
)


def kind_of(kernel: str) -> str:
    found = (kind for kind, pattern in _PATTERNS if re.search(pattern, kernel, re.IGNORECASE))
    return next(found, FUSED)


def split_ms(kernels: Iterable[Cost], step_ms: float) -> dict[str, float]:
    times = dict.fromkeys(KINDS, 0.0)
    for kernel in kernels:
        times[kind_of(kernel.name)] += kernel.time_us / 1e3
    # The kernels come from another step than `step_ms`, so they can add up to slightly more.
    times[IDLE] = max(0.0, step_ms - sum(times.values()))
    return times
