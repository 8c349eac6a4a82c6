#include "ops/nn/expert_matmuls.h"

#include <utility>

#include "ops/common/matmul.h"
#include "ops/common/scale_rows.h"
#include "ops/nn/activation.h"
#include "ops/nn/gated_matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

nn::GatedForm expert_form(const ExpertActivation& activation) {
  nn::GatedForm form{parse_activation(activation.function), nn::Gating::kNone};
  if (activation.gated) {
    form.gating = activation.interleaved ? nn::Gating::kInterleaved : nn::Gating::kSeparate;
  }
  if (activation.limit) form.limit = static_cast<float>(*activation.limit);
  form.alpha = static_cast<float>(activation.alpha);
  form.up_offset = static_cast<float>(activation.up_offset);
  return form;
}

bool can_fuse_experts(const Tensor& rows, const Tensor& weight, const MoeOperands& operands) {
  return has_hopper_gemm(rows) && suits_hopper_gemm(rows) &&
         operands.down_weight.size(2) % gemm::kAlignment == 0 &&
         suits_hopper_gemm(as_stored(weight));
}

ActivationGradients composed_activation_gradients(const Tensor& grad_rows, const Tensor& hidden,
                                                  const MoeOperands& operands,
                                                  const ExpertActivation& activation,
                                                  const ExpertRouting& routing,
                                                  std::array<bool, 3> wanted) {
  const auto [wants_hidden, wants_weighted, wants_weights] = wanted;
  const bool wants_active = wants_weighted || wants_weights;
  const Tensor scales = routing.of_pairs(operands.expert_weights);
  ActivationGradients found;
  Tensor grad_active;
  Tensor active;
  if (wants_hidden || wants_weights) {
    grad_active = grouped_gemm(grad_rows, operands.down_weight, routing.ends());
  }
  if (wants_hidden) {
    const Tensor scaled =
        scale_rows_into(grad_active.new_empty(grad_active.sizes()), grad_active, scales);
    std::tie(found.hidden, active) = activation.backward(scaled, hidden, wants_active);
  } else {
    active = activation.forward(hidden);
  }
  if (wants_weights) {
    // Float16 lacks the range for these products.
    if (grad_active.scalar_type() == at::kHalf) grad_active = grad_active.to(at::kFloat);
    found.weights =
        routing.to_pairs(grad_active.mul_(active).sum(1, /*keepdim=*/false, at::kFloat));
  }
  if (wants_weighted) found.weighted_active = active.mul_(scales);
  return found;
}

}  // namespace

std::pair<Tensor, Tensor> expert_activations(const MoeOperands& operands,
                                             const ExpertActivation& activation,
                                             const ExpertRouting& routing) {
  Tensor rows = routing.of_tokens(operands.input);
  const Tensor weight = operands.gate_up_weight.mT();
  const nn::GatedForm form = expert_form(activation);
  // The GEMM can load a tile from a separate gate and up only if each output is a row in memory.
  const bool can_pair = form.gating != nn::Gating::kSeparate || is_column_major(weight);
  if (can_pair && can_fuse_experts(rows, weight, operands)) {
    const Tensor hidden = rows.new_empty({rows.size(0), weight.size(2)});
    return {hidden, gated_matmul(rows, GateAndUp::in(weight, form.gating),
                                 GateAndUp::in(packed(operands.gate_up_bias), form.gating),
                                 GateAndUp::in(hidden, form.gating), form, routing.ends())};
  }
  const Tensor hidden = grouped_gemm(std::exchange(rows, {}), weight, routing.ends());
  if (operands.gate_up_bias.defined()) hidden.add_(routing.of_experts(operands.gate_up_bias));
  return {hidden, activation.forward(hidden)};
}

ActivationGradients expert_activation_gradients(const Tensor& grad_rows, const Tensor& hidden,
                                                const MoeOperands& operands,
                                                const ExpertActivation& activation,
                                                const ExpertRouting& routing,
                                                std::array<bool, 3> wanted) {
  if (wanted == std::array<bool, 3>{}) return {};
  if (!can_fuse_experts(grad_rows, operands.down_weight, operands)) {
    return composed_activation_gradients(grad_rows, hidden, operands, activation, routing, wanted);
  }
  const auto [wants_hidden, wants_weighted, wants_weights] = wanted;
  const nn::GatedForm form = expert_form(activation);
  const Tensor grad_hidden = wants_hidden ? hidden.new_empty(hidden.sizes()) : Tensor();
  const auto [weighted_active, grad_weights] = gated_matmul_backward(
      grad_rows, operands.down_weight, GateAndUp::in(packed(hidden), form.gating),
      GateAndUp::in(grad_hidden, form.gating), form, wants_weighted, routing.ends(),
      {packed(as_type(operands.expert_weights, at::kFloat)), routing.row_pairs(), wants_weights});
  return {grad_hidden, weighted_active, grad_weights};
}

}  // namespace hotops::ops
