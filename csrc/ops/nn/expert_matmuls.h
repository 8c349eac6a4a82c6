// The two matmuls of the experts that end in their activation: the first of each pass. Our GEMM
// has the activation in its epilogue. Elsewhere it is a pass of its own.
#pragma once

#include "ops/nn/expert_routing.h"
#include "ops/nn/moe_impl.h"

namespace hotops::ops {

// The first matmul's output and its activation, with a row for each pair.
std::pair<at::Tensor, at::Tensor> expert_activations(const MoeOperands& operands,
                                                     const ExpertActivation& activation,
                                                     const ExpertRouting& routing);

// With dA = grad_output @ down_weight for a pair, and A its activation, the gradient of the pair's
// weight w is dA . A, that of A is w * dA, and down_weight's gradient takes w * A.
struct ActivationGradients {
  at::Tensor hidden;
  at::Tensor weighted_active;
  at::Tensor weights;  // float32 [tokens, choices], without the part from down_bias
};

// `grad_rows` is the output's gradient for each pair. `wanted` is in the order of the result's
// members.
ActivationGradients expert_activation_gradients(
    const at::Tensor& grad_rows, const at::Tensor& hidden, const MoeOperands& operands,
    const ExpertActivation& activation, const ExpertRouting& routing, std::array<bool, 3> wanted);

}  // namespace hotops::ops
