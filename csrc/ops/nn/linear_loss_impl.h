// The helper ops under the linear loss. They hold the logits of one chunk of tokens at a time.
#pragma once

#include "ops/nn/chunked_linear.h"
#include "ops/nn/loss_options.h"

namespace hotops::ops {

inline constexpr const char* kLinearLossOp = "linear_cross_entropy";

struct LinearLossOperands {
  at::Tensor input;  // [tokens, features], in the dtype of the matmuls
  at::Tensor linear_weight;
  OptionalTensor linear_bias;
  at::Tensor target;             // int64
  OptionalTensor class_weights;  // float32
};

// In float16 the loss scale isn't known yet, and most of a gradient would underflow without one. So
// the forward pass gives float32 gradients of this multiple of the summed loss.
inline constexpr float kFloat16GradientScale = 1 << 15;

// Whether no logit's gradient of the summed loss exceeds 1, so that float16 can hold that multiple.
inline bool has_bounded_gradient(const LinearLossOperands& operands, const LossOptions& options) {
  return !operands.class_weights && options.z_loss == 0;
}

struct LinearLossResults {
  at::Tensor loss;       // float32
  at::Tensor row_terms;  // for linear_loss_backward, if no gradient was wanted
  LinearGradients gradients;
};

// Gradients are those of an upstream gradient of 1, except in float16.
LinearLossResults linear_loss_forward(const LinearLossOperands& operands, WantedGradients wanted,
                                      const LossOptions& options);

// Computes the logits again.
LinearGradients linear_loss_backward(const at::Tensor& grad_loss, const at::Tensor& row_terms,
                                     const LinearLossOperands& operands, WantedGradients wanted,
                                     const LossOptions& options);

}  // namespace hotops::ops
