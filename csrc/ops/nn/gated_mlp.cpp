#include "ops/nn/gated_mlp.h"

#include <algorithm>

#include "ops/nn/activation.h"
#include "ops/nn/gated_matmul.h"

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

// For a matmul of these rows by a weight. With fewer rows the tiles don't fill the GPU, and with
// shorter ones the mainloop doesn't hide the epilogue.
bool fusing_gate_pays(const Tensor& rows) {
  constexpr int64_t kLeast = 512;
  return rows.size(0) >= kLeast && rows.size(1) >= kLeast && has_hopper_gemm(rows) &&
         suits_hopper_gemm(rows);
}

}  // namespace

Tensor fused_gated_forward(const LinearGroup& layers, const Tensor& x, const Tensor& hidden,
                           std::string_view activation, at::TensorList outputs) {
  if (!x.defined() || !fusing_gate_pays(x)) return {};
  auto matmuls = layers.forward_matmuls(x, hidden);
  if (!matmuls) return {};
  const GateAndUp weights = gate_and_up_of(matmuls->rights);
  if (weights.gate.size(1) % gemm::kAlignment != 0 ||
      weights.gate.strides() != weights.up.strides() || !suits_hopper_gemm(weights.gate.t()) ||
      !suits_hopper_gemm(weights.up.t())) {
    return {};
  }
  std::ranges::transform(matmuls->biases, matmuls->biases.begin(), packed);
  return gated_matmul(matmuls->left, weights, gate_and_up_of(matmuls->biases),
                      gate_and_up_of(outputs), mlp_form(activation));
}

std::optional<std::tuple<Tensor, Tensor, Tensor>> fused_gated_backward(
    const LinearGroup& down, const LinearGroup::Gradients& dy, at::TensorList outputs,
    std::string_view activation, bool wants_product) {
  // A saved-tensor hook may have given the outputs back in another layout.
  if (!fusing_gate_pays(dy.outputs[0]) || !std::ranges::all_of(outputs, suits_hopper_gemm))
    return {};
  const auto matmul = down.input_gradient_matmul(dy);
  if (!matmul || !suits_hopper_gemm(matmul->rights[0])) return {};
  std::vector<Tensor> gradients;
  for (const Tensor& output : outputs) gradients.push_back(output.new_empty(output.sizes()));
  const Tensor product =
      gated_matmul_backward(matmul->left, matmul->rights[0], gate_and_up_of(outputs),
                            gate_and_up_of(gradients), mlp_form(activation), wants_product)
          .product;
  gradients.resize(2);
  return std::tuple(gradients[0], gradients[1], product);
}

}  // namespace hotops::ops
