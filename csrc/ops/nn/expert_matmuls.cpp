#include "ops/nn/expert_matmuls.h"

#include <ATen/ops/mul.h>

#include "ops/common/matmul.h"
#include "ops/nn/activation.h"
#include "ops/nn/gated_matmul.h"

namespace hotops::gemm { int* tuning_values(); }  // TUNING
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

bool can_fuse_experts(const Tensor& tokens, const Tensor& weight, const MoeOperands& operands) {
  const int64_t pairs = operands.expert_ids.numel();
  return has_hopper_gemm(tokens) && pairs > 0 && pairs <= gemm::kMaxExtent &&
         suits_hopper_gemm(tokens) && operands.down_weight.size(2) % gemm::kAlignment == 0 &&
         suits_hopper_gemm(is_column_major(weight) ? weight.mT() : weight);
}

// Of 16-bit rows and float32 scales, `*` would make a float32 tensor.
Tensor scaled_expert_rows(const Tensor& rows, const Tensor& scales) {
  Tensor result = rows.new_empty(rows.sizes());
  return at::mul_out(result, rows, scales);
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
    std::tie(found.hidden, active) =
        activation.backward(scaled_expert_rows(grad_active, scales), hidden, wants_active);
  } else {
    active = activation.forward(hidden);
  }
  if (wants_weights) {
    // Float16 lacks the range for these products.
    if (grad_active.scalar_type() == at::kHalf) grad_active = grad_active.to(at::kFloat);
    found.weights = routing.to_pairs(grad_active.mul_(active).sum(1, /*keepdim=*/false, at::kFloat));
  }
  if (wants_weighted) found.weighted_active = active.mul_(scales);
  return found;
}

}  // namespace

std::pair<Tensor, Tensor> expert_activations(const MoeOperands& operands,
                                             const ExpertActivation& activation,
                                             const ExpertRouting& routing) {
  const Tensor input = packed(operands.input);
  const Tensor weight = operands.gate_up_weight.mT();
  const nn::GatedForm form = expert_form(activation);
  // Half a tile's columns aren't whole panels, so a tile can join only two sets of stored rows.
  const bool can_pair = form.gating != nn::Gating::kSeparate || is_column_major(weight);
  if (can_pair && can_fuse_experts(input, weight, operands)) {
    const Tensor hidden = input.new_empty({operands.expert_ids.numel(), weight.size(2)});
    const bool gathers = !gemm::tuning_values()[8];
    return {hidden, gated_matmul(gathers ? input : routing.of_tokens(input), GateAndUp::in(weight, form.gating),
                                 GateAndUp::in(packed(operands.gate_up_bias), form.gating),
                                 GateAndUp::in(hidden, form.gating), form,
                                 {routing.ends(), gathers ? routing.row_tokens() : Tensor()})};
  }
  const Tensor hidden = grouped_gemm(routing.of_tokens(input), weight, routing.ends());
  if (operands.gate_up_bias.defined()) hidden.add_(routing.of_experts(operands.gate_up_bias));
  return {hidden, activation.forward(hidden)};
}

ActivationGradients expert_activation_gradients(const OutputGradient& gradient,
                                                const Tensor& hidden, const MoeOperands& operands,
                                                const ExpertActivation& activation,
                                                const ExpertRouting& routing,
                                                std::array<bool, 3> wanted) {
  if (wanted == std::array<bool, 3>{}) return {};
  const bool is_gathered = gradient.of_rows.defined() && !gemm::tuning_values()[5];
  const Tensor dy = packed(is_gathered ? gradient.of_rows : gradient.of_tokens);
  if (!can_fuse_experts(dy, operands.down_weight, operands)) {
    return composed_activation_gradients(is_gathered ? dy : routing.of_tokens(dy), hidden, operands,
                                         activation, routing, wanted);
  }
  const auto [wants_hidden, wants_weighted, wants_weights] = wanted;
  const nn::GatedForm form = expert_form(activation);
  const Tensor grad_hidden = wants_hidden ? hidden.new_empty(hidden.sizes()) : Tensor();
  const auto [weighted_active, grad_weights] = gated_matmul_backward(
      dy, operands.down_weight, GateAndUp::in(packed(hidden), form.gating),
      GateAndUp::in(grad_hidden, form.gating), form, wants_weighted,
      {routing.ends(), is_gathered ? Tensor() : routing.row_tokens()},
      {packed(as_type(operands.expert_weights, at::kFloat)), routing.row_pairs(), wants_weights});
  return {grad_hidden, weighted_active, grad_weights};
}

}  // namespace hotops::ops
