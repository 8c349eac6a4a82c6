// The helper ops under cross-entropy. They take [rows, classes] logits, int64 class indices and
// float32 weights, and return float32 losses.
#pragma once

#include "core/nn/cross_entropy.h"
#include "ops/nn/cross_entropy_aten.h"

namespace hotops::ops {

inline constexpr const char* kCrossEntropyOp = "cross_entropy";

// The loss, and what cross_entropy_backward needs of each row.
std::tuple<at::Tensor, at::Tensor> cross_entropy_forward(const at::Tensor& logits,
                                                         const at::Tensor& target,
                                                         const OptionalTensor& weight,
                                                         const LossOptions& options);

at::Tensor cross_entropy_backward(const at::Tensor& grad_loss, const at::Tensor& logits,
                                  const at::Tensor& target, const OptionalTensor& weight,
                                  const at::Tensor& row_terms, const LossOptions& options);

// The loss, and a scale for each row. The logits become their gradient divided by that scale.
std::tuple<at::Tensor, at::Tensor> cross_entropy_forward_overwriting(const at::Tensor& logits,
                                                                     const at::Tensor& target,
                                                                     const OptionalTensor& weight,
                                                                     const LossOptions& options);

// Such a gradient times each row's scale and grad_loss, in place where that is safe. For
// use in a backward pass.
at::Tensor cross_entropy_rescaled(const at::Tensor& gradient, const at::Tensor& row_scales,
                                  const at::Tensor& grad_loss);

// The rest is shared with the linear loss and the sharded loss.

inline bool runs_on_kernel(const at::Tensor& logits) {
  return logits.is_cuda() && is_kernel_dtype(logits.scalar_type()) && logits.numel() > 0 &&
         logits.size(1) <= kMaxRowWidth;
}

inline constexpr int64_t kCrossEntropyRowTerms = sizeof(nn::RowGradient) / sizeof(float);

void check_target_dtype(const char* op, const at::Tensor& target);

// The logits' rows and the other tensors are contiguous. `weight` may be undefined.
nn::CrossEntropy kernel_problem(const at::Tensor& logits, const at::Tensor& target,
                                const at::Tensor& weight, const LossOptions& options);

// The loss's gradient, as one value for each row of `matrix`. A scalar is expanded.
at::Tensor checked_upstream(const at::Tensor& grad_loss, const at::Tensor& matrix);

inline nn::Upstream upstream_of(const at::Tensor& rows) {
  return {floats_of(rows), rows.stride(0)};
}

}  // namespace hotops::ops
