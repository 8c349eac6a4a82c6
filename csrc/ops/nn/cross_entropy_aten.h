// Cross-entropy composed from ATen: the CPU's implementation, and any device's where no kernel
// applies. All of it can be differentiated.
#pragma once

#include "ops/nn/loss_options.h"

namespace hotops::ops {

// z = cap * tanh(logits / cap), or the logits if `cap` is 0.
at::Tensor soft_capped(const at::Tensor& logits, double cap);

// The logits' gradient, from that of z.
at::Tensor soft_cap_gradient(const at::Tensor& grad_z, const at::Tensor& z, double cap);

// Takes all of torch's shapes, and class indices or probabilities. `weight` may be undefined.
at::Tensor aten_cross_entropy(const at::Tensor& input, const at::Tensor& target,
                              const at::Tensor& weight, const LossOptions& options);

// The float32 gradient of [rows, classes] logits with class indices.
at::Tensor aten_cross_entropy_gradient(const at::Tensor& grad_loss, const at::Tensor& logits,
                                       const at::Tensor& target, const at::Tensor& weight,
                                       const LossOptions& options);

}  // namespace hotops::ops
