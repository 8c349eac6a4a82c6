// The activations that have kernels: "silu", "gelu", "gelu_tanh" and "squared_relu".
#pragma once

#include "core/nn/activation.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

nn::Activation parse_activation(std::string_view name);

// These two are made of ATen's ops, and can be differentiated.
at::Tensor aten_activation(const at::Tensor& input, std::string_view activation);

at::Tensor aten_activation_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                    std::string_view activation);

}  // namespace hotops::ops
