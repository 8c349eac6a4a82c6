// The helper ops under cross-entropy. They take [rows, classes] logits, int64 class indices and
// float32 weights, and return float32 losses.
#pragma once

#include "ops/common/buffers.h"
#include "ops/nn/cross_entropy_aten.h"

namespace hotops::ops {

// The loss, and what cross_entropy_backward needs of each row.
std::tuple<at::Tensor, at::Tensor> cross_entropy_forward(const at::Tensor& logits,
                                                         const at::Tensor& target,
                                                         const OptionalTensor& weight,
                                                         const LossOptions& options);

at::Tensor cross_entropy_backward(const at::Tensor& grad_loss, const at::Tensor& logits,
                                  const at::Tensor& target, const OptionalTensor& weight,
                                  const at::Tensor& row_terms, const LossOptions& options);

// The loss, and each row's pending factor. The logits become their gradient over that factor.
std::tuple<at::Tensor, at::Tensor> cross_entropy_forward_overwriting(const at::Tensor& logits,
                                                                     const at::Tensor& target,
                                                                     const OptionalTensor& weight,
                                                                     const LossOptions& options);

// Multiplies the rows of such a gradient, in place, by their pending factor and grad_loss.
void cross_entropy_rescale(const at::Tensor& gradient, const at::Tensor& pending,
                           const at::Tensor& grad_loss);

}  // namespace hotops::ops
