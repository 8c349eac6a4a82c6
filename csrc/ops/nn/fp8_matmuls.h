// The three matmuls of linear layers in FP8, below autograd.
#pragma once

#include <span>

#include "ops/nn/fp8_rows.h"

namespace hotops::ops {

// out = x W^T + bias. The bias may be undefined, and else has the dtype of `out`.
void fp8_forward_into(const at::Tensor& out, const Fp8Matrix& x, const Fp8Matrix& weight,
                      const at::Tensor& bias);

// `dy` holds the gradients of all these layers' outputs, side by side.
at::Tensor fp8_input_gradient(const Fp8Matrix& dy, std::span<const Fp8Matrix> weights,
                              at::ScalarType type);

// Transposes the operands once for all the layers.
class Fp8WeightGradients {
 public:
  Fp8WeightGradients(const Fp8Matrix& dy, const Fp8Matrix& x);

  // Of the layer that has these columns of `dy`.
  [[nodiscard]] at::Tensor of(int64_t first, int64_t outputs, at::ScalarType type,
                              bool is_column_major) const;

 private:
  Fp8Matrix dy_;
  Fp8Matrix x_;
};

// For a backward pass that is differentiated: the values that `x` stands for, joined to the graph
// in place of the running node's input number `edge`.
at::Tensor as_node_input(const at::Tensor& x, size_t edge);

}  // namespace hotops::ops
