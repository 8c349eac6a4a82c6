// The kernels of core/nn/gated_matmul.h on tensors, below autograd. All the matrices must pass
// suits_hopper_gemm(), as they are stored.
#pragma once

#include "core/nn/gated_matmul.h"
#include "ops/common/hopper_gemm.h"

namespace hotops::ops {

// Views of the gate and of up, or of what belongs to them. `up` is defined only if it is separate.
struct GateAndUp {
  at::Tensor gate;
  at::Tensor up;

  // From a tensor, which may be undefined, that has both along its last dim.
  static GateAndUp in(const at::Tensor& both, nn::Gating gating);
};

// Fills `hidden` with x @ weights + biases, unless it is undefined, and returns the product.
// Separate weights are column-major, with the same strides.
at::Tensor gated_matmul(const at::Tensor& x, const GateAndUp& weights, const GateAndUp& biases,
                        const GateAndUp& hidden, const nn::GatedForm& form,
                        const at::Tensor& ends = {});

// A factor for each row of the product: values[indices[row]].
struct ProductScales {
  at::Tensor values;   // float32
  at::Tensor indices;  // int32
  bool is_trained = false;
};

struct GatedMatmulGradients {
  at::Tensor product;  // times its scales, if it was asked for
  at::Tensor grad_scales;
};

// For a product whose gradient is dy @ weight. It fills `grad_hidden`, unless that is undefined.
GatedMatmulGradients gated_matmul_backward(const at::Tensor& dy, const at::Tensor& weight,
                                           const GateAndUp& hidden, const GateAndUp& grad_hidden,
                                           const nn::GatedForm& form, bool wants_product,
                                           const at::Tensor& ends = {},
                                           const ProductScales& scales = {});

}  // namespace hotops::ops
