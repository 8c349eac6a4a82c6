// RoPE on heads of shape [batch, heads, length, dim].
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace hotops::ops {

// What torch.ops.hotops.apply_rotary runs.
std::tuple<at::Tensor, at::Tensor> apply_rotary(const at::Tensor& q, const at::Tensor& k,
                                                const at::Tensor& cos, const at::Tensor& sin,
                                                bool interleaved);

// The helper op, below autograd. The backward pass is the `transposed` rotation.
std::tuple<at::Tensor, at::Tensor> rotate_heads(const at::Tensor& q, const at::Tensor& k,
                                                const at::Tensor& cos, const at::Tensor& sin,
                                                bool interleaved, bool transposed);

}  // namespace hotops::ops
