// The helper ops under `moe`. The forward pass keeps only the first matmul's output. The backward
// pass sorts the pairs and computes the activation again, and never needs the experts' outputs.
#pragma once

#include <array>

#include "ops/nn/expert_activation.h"

namespace hotops::ops {

struct MoeOperands {
  at::Tensor input;           // [tokens, in]
  at::Tensor gate_up_weight;  // [experts, 2 * intermediate or intermediate, in]
  at::Tensor down_weight;     // [experts, out, intermediate]
  at::Tensor expert_ids;      // [tokens, choices]
  at::Tensor expert_weights;  // [tokens, choices]
  at::Tensor gate_up_bias;    // These two may be undefined.
  at::Tensor down_bias;

  // Of shapes, devices and kinds of dtype. Any number of dims may stand for the tokens.
  void check(const ExpertActivation& activation) const;
};

// The output, and the first matmul's output.
using MoeResults = std::tuple<at::Tensor, at::Tensor>;

// For the operands other than the ids, in their order. Those not wanted are undefined.
using MoeGradients =
    std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using MoeWanted = std::array<bool, 6>;

MoeResults moe_forward(const MoeOperands& operands, const ExpertActivation& activation);

MoeGradients moe_backward(const at::Tensor& grad_output, const at::Tensor& hidden,
                          const MoeOperands& operands, const ExpertActivation& activation,
                          MoeWanted wanted);

}  // namespace hotops::ops
