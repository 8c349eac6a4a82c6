#include "ops/nn/gated_mlp.h"

#include <algorithm>

#include "ops/nn/activation.h"
#include "ops/nn/gated_matmul.h"

namespace hotops::gemm { int* tuning_values(); }  // TUNING
namespace hotops::ops {
namespace {

using at::Tensor;

GateAndUp gate_and_up_of(at::TensorList tensors) {
  if (tensors.size() == 2) return {tensors[0], tensors[1]};
  return GateAndUp::in(tensors.empty() ? Tensor() : tensors[0], nn::Gating::kSeparate);
}

nn::GatedForm mlp_form(std::string_view activation) {
  return {parse_activation(activation), nn::Gating::kSeparate};
}

// For a matmul of `rows` whose result has the product's width.
bool fusing_gate_pays(const Tensor& rows, int64_t width) {
  return width % gemm::kAlignment == 0 && suits_hopper_gemm(rows);
}

}  // namespace

Tensor fused_gated_forward(const LinearGroup& layers, const Tensor& x, std::string_view activation,
                           at::TensorList outputs) {
  if (!has_hopper_gemm(x) || gemm::tuning_values()[6] & 1) return {};
  auto [all_weights, biases] = layers.plain_parameters();
  if (all_weights.empty()) return {};
  const GateAndUp weights = gate_and_up_of(all_weights);
  if (!fusing_gate_pays(x, weights.gate.size(1)) || weights.gate.strides() != weights.up.strides() ||
      !suits_hopper_gemm(weights.gate.t()) || !suits_hopper_gemm(weights.up.t())) {
    return {};
  }
  std::ranges::transform(biases, biases.begin(), packed);
  return gated_matmul(x, weights, gate_and_up_of(biases), gate_and_up_of(outputs), mlp_form(activation));
}

std::optional<std::tuple<Tensor, Tensor, Tensor>> fused_gated_backward(
    const LinearGroup& down, const Tensor& dy, at::TensorList outputs, std::string_view activation,
    bool wants_product) {
  if (!has_hopper_gemm(dy) || gemm::tuning_values()[6] & 2) return {};
  const std::vector<Tensor> weights = down.plain_parameters().first;
  if (weights.empty()) return {};
  const Tensor weight = weights[0].t();
  // A saved-tensor hook may have given the outputs back in another layout.
  if (!fusing_gate_pays(dy, weight.size(1)) || !suits_hopper_gemm(weight) ||
      !std::ranges::all_of(outputs, suits_hopper_gemm)) {
    return {};
  }
  std::vector<Tensor> gradients;
  for (const Tensor& output : outputs) gradients.push_back(output.new_empty(output.sizes()));
  const Tensor product = gated_matmul_backward(dy, weight, gate_and_up_of(outputs), gate_and_up_of(gradients),
                                               mlp_form(activation), wants_product).product;
  gradients.resize(2);
  return std::tuple(gradients[0], gradients[1], product);
}

}  // namespace hotops::ops
