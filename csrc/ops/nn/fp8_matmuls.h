// The three matmuls of linear layers in FP8, below autograd.
//
// A weight is quantised for each pass, and no copy is kept. A write through `.data` leaves no
// trace, so only reading the weight could tell that a copy is current, and that is most of the
// work.
#pragma once

#include "ops/nn/fp8_rows.h"

namespace hotops::ops {

// out = x W^T + bias. The bias may be undefined, and else has the dtype of `out`.
void fp8_forward_into(const at::Tensor& out, const Fp8Matrix& x, const at::Tensor& weight,
                      const at::Tensor& bias);

// `dy` holds the gradients of all these layers' outputs, side by side.
at::Tensor fp8_input_gradient(const Fp8Matrix& dy, at::TensorList weights, at::ScalarType type);

// Transposes the operands once for all the layers.
class Fp8WeightGradients {
 public:
  Fp8WeightGradients(const Fp8Matrix& dy, const Fp8Matrix& x);

  // In the weight's dtype and memory order. Its layer's output starts at column `first` of `dy`.
  [[nodiscard]] at::Tensor of(const at::Tensor& weight, int64_t first) const;

 private:
  Fp8Matrix dy_;
  Fp8Matrix x_;
};

// For a backward pass that is differentiated: the values that `x` stands for, joined to the graph
// in place of the running node's input number `edge`.
at::Tensor as_node_input(const at::Tensor& x, size_t edge);

}  // namespace hotops::ops
