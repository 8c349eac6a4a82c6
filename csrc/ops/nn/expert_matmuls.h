// The two matmuls of the experts that end in their activation: the first of each pass. Our GEMM
// gathers their rows in its loads and has the activation in its epilogue. Elsewhere each of those
// is a pass of its own.
#pragma once

#include "ops/nn/expert_routing.h"
#include "ops/nn/moe_impl.h"

namespace hotops::ops {

// The first matmul's output and its activation, with a row for each pair.
std::pair<at::Tensor, at::Tensor> expert_activations(const MoeOperands& operands,
                                                     const ExpertActivation& activation,
                                                     const ExpertRouting& routing);

struct OutputGradient {
  at::Tensor of_tokens;
  at::Tensor of_rows;  // if it has been gathered already
};

// With dA = grad_output @ down_weight for a pair, and A its activation, the gradient of the pair's
// weight w is dA . A, that of A is w * dA, and down_weight's gradient takes w * A.
struct ActivationGradients {
  at::Tensor hidden;
  at::Tensor weighted_active;
  at::Tensor weights;  // float32 [tokens, choices], without the part from down_bias
};

// `wanted` is in the order of the result's members.
ActivationGradients expert_activation_gradients(const OutputGradient& gradient,
                                                const at::Tensor& hidden,
                                                const MoeOperands& operands,
                                                const ExpertActivation& activation,
                                                const ExpertRouting& routing,
                                                std::array<bool, 3> wanted);

}  // namespace hotops::ops
