// A dense MLP's gated activation as the epilogue of its matmuls. Both functions do nothing where
// our GEMM is missing, or slower than cuBLAS and a kernel of its own.
#pragma once

#include <optional>
#include <string_view>

#include "ops/nn/linear_group.h"

namespace hotops::ops {

// `layers` are the gate and up, or one layer for both. It fills their `outputs`, if there are any,
// and returns the product, or else an undefined tensor.
at::Tensor fused_gated_forward(const LinearGroup& layers, const at::Tensor& x,
                               const at::Tensor& hidden, std::string_view activation,
                               at::TensorList outputs);

// From the gradient of the output of `down`. The results are those of gated_backward().
std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> fused_gated_backward(
    const LinearGroup& down, const LinearGroup::Gradients& dy, at::TensorList outputs,
    std::string_view activation, bool wants_product);

}  // namespace hotops::ops
