// What attention does to its queries and keys after their projections: an RMS norm of each head,
// and the rotary embedding. Both are optional. q and k are [batch, length, heads, dim].
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace hotops::ops {

struct HeadSteps {
  at::Tensor q_weight;  // with k_weight, or no norm; float32 or of the heads' dtype
  at::Tensor k_weight;
  double eps = 0;
  double weight_offset = 0;
  at::Tensor cos;  // with sin, or no rotation; [batch or 1, length, width]
  at::Tensor sin;
  bool interleaved = false;

  void fields(auto& archive) {
    archive(q_weight, k_weight, eps, weight_offset, cos, sin, interleaved);
  }
};

using HeadPair = std::tuple<at::Tensor, at::Tensor>;

// Autograd can differentiate this one.
HeadPair composed_heads(const at::Tensor& q, const at::Tensor& k, const HeadSteps& steps);

HeadPair heads_forward(const at::Tensor& q, const at::Tensor& k, const HeadSteps& steps);

// The gradients of q, k and the two weights. Only a norm reads the forward pass's `q` and `k`.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> heads_backward(
    const at::Tensor& grad_q, const at::Tensor& grad_k, const at::Tensor& q, const at::Tensor& k,
    const HeadSteps& steps, bool trains_weights);

}  // namespace hotops::ops
