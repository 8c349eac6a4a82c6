#pragma once

#include <ATen/core/Tensor.h>

namespace hotops::ops {

// In a backward pass: a linear layer's bias gradient, from that of its rows of output.
at::Tensor bias_gradient(const at::Tensor& grad_rows, at::ScalarType type);

}  // namespace hotops::ops
