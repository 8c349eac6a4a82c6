// The helper ops under SwiGLU and GeGLU. An undefined `up` means that `gate` holds both, as the
// halves of its last dim. activation.h lists the activations.
#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

// Made of ATen's ops, so it broadcasts, takes any dtype and can be differentiated.
at::Tensor aten_gated(const at::Tensor& gate, const at::Tensor& up, std::string_view activation);

at::Tensor gated_forward(const at::Tensor& gate, const at::Tensor& up, std::string_view activation);

// The gradients of `gate` and of `up`, and with `recompute` the forward pass's output.
std::tuple<at::Tensor, at::Tensor, at::Tensor> gated_backward(const at::Tensor& grad_output,
                                                              const at::Tensor& gate,
                                                              const at::Tensor& up,
                                                              std::string_view activation,
                                                              bool recompute);

}  // namespace hotops::ops
