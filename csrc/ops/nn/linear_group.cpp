// An adapter's matmuls are bound by memory, so the aim is few passes over the activations. One
// matmul gives all of `hidden`. The adapter's term is written first and the base matmul adds to it,
// or, for a wide output, both come from one matmul: [x, hidden] [W, B]^T.
#include "ops/nn/linear_group.h"

#include <algorithm>
#include <utility>

#include "core/common/portability.h"
#include "core/nn/fp8.h"
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/nn/autocast_copies.h"
#include "ops/nn/bias_gradient.h"
#include "ops/nn/dropout.h"
#include "ops/nn/fp8_matmuls.h"
#include "ops/nn/fp8_weight_cache.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// cuBLAS's fast kernels need rows of a multiple of 16 bytes, and are fastest with 128.
constexpr int64_t kRankAlignment = 8;
constexpr int64_t kExtensionAlignment = 64;

int64_t aligned_to(int64_t count, int64_t alignment) {
  return ceil_div(count, alignment) * alignment;
}

// Whether to append the adapters' columns to a matmul's operands. That copies the input and the
// weights, and spares a write and a read of the outputs.
bool extension_pays(int64_t tokens, int64_t inputs, int64_t outputs, int64_t rank) {
  return rank <= 2 * kExtensionAlignment && 2 * tokens * outputs > 3 * inputs * (tokens + outputs);
}

// `left` and `right` side by side, with `right` from column `first` of the extension, and zeros.
Tensor extended_columns(MatrixCopies& copies, const Tensor& left, const Tensor& right,
                        int64_t first, int64_t extension) {
  const int64_t start = left.size(1) + first;
  Tensor joined = empty_on(left, {left.size(0), left.size(1) + extension}, left.scalar_type());
  copies.add(joined.slice(1, 0, start), left);
  copies.add(joined.slice(1, start), right);
  return joined;
}

// a @ b in the parameter's dtype and memory order, or autograd would copy it into those.
Tensor gradient_like(const Tensor& parameter, const Tensor& a, const Tensor& b, double scale = 1) {
  if (parameter.dim() == 2 && parameter.stride(1) != 1 && parameter.stride(0) == 1) {
    return gradient_like(parameter.t(), b.t(), a.t(), scale).t();
  }
  if (scale == 1) return gemm_as(parameter.scalar_type(), a, b);
  Tensor gradient = empty_on(a, {a.size(0), b.size(1)}, parameter.scalar_type());
  gemm_into(gradient, a, b, /*accumulate=*/false, scale);
  return gradient;
}

}  // namespace

bool suit_linear_group(const LinearLayers& layers, int64_t inputs, at::ScalarType type,
                       at::Device device) {
  const auto fits = [&](const Tensor& tensor, at::IntArrayRef shape, bool is_adapter) {
    if (!tensor.defined()) return true;
    if (!kernels_cover({tensor}) || tensor.device() != device || tensor.sizes() != shape) {
      return false;
    }
    // Outside autocast, PEFT multiplies in the adapter's dtype. float16 lacks the others' range.
    return matmul_dtype(tensor) == type || (is_adapter && type != at::kHalf);
  };
  return std::ranges::all_of(layers, [&](const LinearLayer& layer) {
    const Tensor& matrix = layer.weight.defined() ? layer.weight : layer.lora_b;
    const bool adapts = layer.lora_a.defined();
    if (!matrix.defined() || matrix.dim() != 2 || matrix.numel() == 0) return false;
    if (adapts && (layer.lora_a.dim() != 2 || layer.lora_a.numel() == 0)) return false;
    const int64_t outputs = matrix.size(0);
    if (layer.fp8 && (!layer.weight.defined() || inputs % nn::kFp8Alignment != 0 ||
                      outputs % nn::kFp8Alignment != 0)) {
      return false;
    }
    const int64_t rank = adapts ? layer.lora_a.size(0) : 0;
    return adapts == layer.lora_b.defined() && fits(layer.weight, {outputs, inputs}, false) &&
           fits(layer.bias, {outputs}, false) && fits(layer.lora_a, {rank, inputs}, true) &&
           fits(layer.lora_b, {outputs, rank}, true) && fits(layer.lora_bias, {outputs}, true);
  });
}

bool gradients_read_input(const LinearLayers& trained, bool has_hidden) {
  return std::ranges::any_of(trained, [&](const LinearLayer& layer) {
    return (layer.weight.defined() && !layer.fp8) || layer.lora_a.defined() ||
           (layer.lora_b.defined() && !has_hidden);
  });
}

bool gradients_read_fp8_input(const LinearLayers& trained) {
  return std::ranges::any_of(
      trained, [](const LinearLayer& layer) { return layer.weight.defined() && layer.fp8; });
}

LinearGroup::LinearGroup(const LinearLayers& layers, at::ScalarType type, MatrixCopies& copies,
                         bool copies_weights) {
  const auto operand = [&](const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (copies_weights && tensor.scalar_type() != type) return autocast_copy(tensor, type, copies);
    return as_saved_values(as_matmul_operand(tensor));
  };
  int64_t ranks = 0;
  for (const LinearLayer& layer : layers) {
    Operands& operands = layers_.emplace_back();
    operands.weight = layer.fp8 ? as_saved_values(layer.weight) : operand(layer.weight);
    if (layer.fp8) {
      cache_fp8_weight(layer.weight);
      if (at::GradMode::is_enabled()) operands.receipt = blank_fp8_receipt();
      operands.fp8_outputs = layer.weight.size(0);
    }
    if (layer.lora_bias.defined()) {
      const Tensor scaled = layer.lora_bias.detach() * layer.scale;
      operands.bias = (layer.bias.defined() ? scaled + layer.bias.detach() : scaled).to(type);
    } else {
      operands.bias = operand(layer.bias);
    }
    if (!layer.lora_b.defined()) continue;
    const int64_t rank = aligned_to(layer.lora_b.size(1), kRankAlignment);
    operands.lora_b = empty_on(layer.lora_b, {layer.lora_b.size(0), rank}, type);
    copies.add(operands.lora_b, layer.lora_b, layer.scale);
    operands.dropout = layer.dropout;
    if (layer.dropout > 0) operands.seed = draw_dropout_seed(layer.lora_b);
    operands.first = ranks;
    ranks += rank;
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const Tensor& a = layers[i].lora_a;
    if (!a.defined()) continue;
    if (!lora_a_.defined()) lora_a_ = empty_on(a, {ranks, a.size(1)}, type);
    copies.add(layers_[i].share_of(lora_a_, 0), a);
  }
}

Tensor LinearGroup::Operands::dropped(const Tensor& x) const {
  return seed.defined() ? apply_dropout(x, dropout, seed) : x;
}

bool LinearGroup::has_dropout() const {
  return std::ranges::any_of(layers_, [](const Operands& layer) { return layer.seed.defined(); });
}

bool LinearGroup::has_fp8() const { return std::ranges::any_of(layers_, &Operands::is_fp8); }

bool LinearGroup::has_only_fp8_weights() const {
  return std::ranges::all_of(layers_, &Operands::is_fp8);
}

Fp8Matrix LinearGroup::quantized(const Tensor& x) const {
  return has_fp8() ? quantize_joined(x) : Fp8Matrix();
}

Tensor LinearGroup::hidden(const Tensor& x) const {
  if (!lora_a_.defined()) return {};
  if (!has_dropout()) return gemm(x, lora_a_.t());
  Tensor joined = empty_on(x, {x.size(0), lora_a_.size(0)}, x.scalar_type());
  for (const Operands& layer : layers_) {
    if (!layer.lora_b.defined()) continue;
    gemm_into(layer.share_of(joined, 1), layer.dropped(x), layer.share_of(lora_a_, 0).t(),
              /*accumulate=*/false);
  }
  return joined;
}

std::optional<LinearGroup::Matmuls> LinearGroup::extended(const Tensor& x,
                                                          const Tensor& hidden) const {
  int64_t adapted = 0;
  for (const Operands& layer : layers_) {
    if (layer.lora_b.defined() && layer.weight.defined()) adapted += layer.weight.size(0);
  }
  if (!extension_pays(x.size(0), x.size(1), adapted, hidden.size(1))) return {};
  const int64_t extension = aligned_to(hidden.size(1), kExtensionAlignment);
  MatrixCopies copies;
  Matmuls matmuls{extended_columns(copies, x, hidden, 0, extension), {}, {}};
  for (const Operands& layer : layers_) {
    if (!layer.lora_b.defined()) continue;
    matmuls.rights.push_back(
        extended_columns(copies, layer.weight, layer.lora_b, layer.first, extension).t());
    matmuls.biases.push_back(layer.bias);
  }
  copies.run();
  return matmuls;
}

std::optional<LinearGroup::Matmuls> LinearGroup::forward_matmuls(const Tensor& x,
                                                                 const Tensor& hidden) const {
  if (has_fp8()) return {};
  if (hidden.defined()) {
    const auto adapts = [](const Operands& layer) { return layer.lora_b.defined(); };
    return std::ranges::all_of(layers_, adapts) ? extended(x, hidden) : std::nullopt;
  }
  Matmuls matmuls{x, {}, {}};
  for (const Operands& layer : layers_) {
    matmuls.rights.push_back(layer.weight.t());
    matmuls.biases.push_back(layer.bias);
  }
  return matmuls;
}

void LinearGroup::forward_into(const Tensors& outputs, const Tensor& x, const Fp8Matrix& x8,
                               const Tensor& hidden, const Tensor& base_output) const {
  const std::optional<Matmuls> whole =
      hidden.defined() && !x8.defined() ? extended(x, hidden) : std::nullopt;
  size_t adapted = 0;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Operands& layer = layers_[i];
    const Tensor& output = outputs[i];
    if (layer.is_fp8()) {
      fp8_forward_into(output, x8, fp8_weight(layer.weight, layer.receipt), layer.bias);
      if (!layer.lora_b.defined()) continue;
      gemm_into(output, layer.share_of(hidden, 1), layer.lora_b.t(), /*accumulate=*/true);
    } else if (!layer.lora_b.defined()) {
      linear_forward_into(output, x, layer.weight, layer.bias);
    } else if (!layer.weight.defined()) {
      output.copy_(base_output);
      if (layer.bias.defined()) output.add_(layer.bias);
      gemm_into(output, layer.share_of(hidden, 1), layer.lora_b.t(), /*accumulate=*/true);
    } else if (whole) {
      linear_forward_into(output, whole->left, whole->rights[adapted++].t(), layer.bias);
    } else {
      linear_forward_into(output, layer.share_of(hidden, 1), layer.lora_b, layer.bias);
      gemm_into(output, x, layer.weight.t(), /*accumulate=*/true);
    }
  }
}

LinearGroup::Tensors LinearGroup::composed(const LinearLayers& layers, const Tensor& x) const {
  const auto linear = [&](const Tensor& input, const Tensor& weight, const Tensor& bias) {
    return linear_forward(input, weight.to(x.scalar_type()), as_type(bias, x.scalar_type()));
  };
  Tensors outputs;
  for (size_t i = 0; i < layers.size(); ++i) {
    const LinearLayer& layer = layers[i];
    Tensor output = layer.weight.defined() ? linear(x, layer.weight, layer.bias) : Tensor();
    if (layer.lora_a.defined()) {
      const Tensor& seed = layers_[i].seed;
      const Tensor input = seed.defined() ? seeded_dropout(x, layer.dropout, seed) : x;
      const Tensor update =
          linear(linear(input, layer.lora_a, {}), layer.lora_b, layer.lora_bias) * layer.scale;
      output = output.defined() ? output + update : update;
    }
    outputs.push_back(output);
  }
  return outputs;
}

LinearGroup LinearGroup::for_backward(bool needs_input_gradient) const {
  LinearGroup kept = *this;
  for (Operands& layer : kept.layers_) {
    if (!needs_input_gradient) layer.weight.reset();
  }
  return kept;
}

Tensor LinearGroup::hidden_gradient(const Tensors& grad_outputs) const {
  const auto any = std::ranges::find_if(grad_outputs, &Tensor::defined);
  if (!lora_a_.defined() || any == grad_outputs.end()) return {};
  Tensor joined = empty_on(*any, {any->size(0), lora_a_.size(0)}, any->scalar_type());
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Operands& layer = layers_[i];
    if (!layer.lora_b.defined()) continue;
    if (grad_outputs[i].defined()) {
      gemm_into(layer.share_of(joined, 1), grad_outputs[i], layer.lora_b, /*accumulate=*/false);
    } else {
      layer.share_of(joined, 1).zero_();
    }
  }
  return joined;
}

LinearGroup::Gradients LinearGroup::gradients(Tensors grad_outputs, Fp8Matrix fp8) const {
  Tensors of_fp8;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].is_fp8() && grad_outputs[i].defined()) of_fp8.push_back(grad_outputs[i]);
  }
  Tensor grad_hidden = hidden_gradient(grad_outputs);
  if (!fp8.defined() && !of_fp8.empty()) fp8 = quantize_joined(of_fp8);
  return {std::move(grad_outputs), std::move(grad_hidden), std::move(fp8)};
}

Tensor LinearGroup::adapters_input_gradient(const Tensor& grad_hidden, Tensor sum) const {
  if (!has_dropout()) {
    if (!sum.defined()) return gemm(grad_hidden, lora_a_);
    gemm_into(sum, grad_hidden, lora_a_, /*accumulate=*/true);
    return sum;
  }
  for (const Operands& layer : layers_) {
    if (!layer.lora_b.defined()) continue;
    const Tensor term = gemm(layer.share_of(grad_hidden, 1), layer.share_of(lora_a_, 0));
    if (layer.seed.defined()) {
      sum = apply_dropout(term, layer.dropout, layer.seed, sum);
    } else {
      sum = sum.defined() ? sum.add_(term) : term;
    }
  }
  return sum;
}

std::optional<LinearGroup::Matmuls> LinearGroup::input_gradient_matmul(
    const Gradients& gradients) const {
  const auto& [grad_outputs, grad_hidden, dy8] = gradients;
  const Tensor& weight = layers_[0].weight;
  if (layers_.size() != 1 || !weight.defined() || dy8.defined() || !grad_outputs[0].defined())
    return {};
  if (!grad_hidden.defined()) return Matmuls{grad_outputs[0], {weight}, {}};
  if (has_dropout() ||
      !extension_pays(grad_hidden.size(0), weight.size(0), weight.size(1), grad_hidden.size(1)))
    return {};
  const int64_t extension = aligned_to(grad_hidden.size(1), kExtensionAlignment);
  const Tensor stacked =
      empty_on(weight, {weight.size(0) + extension, weight.size(1)}, weight.scalar_type());
  MatrixCopies copies;
  copies.add(stacked.slice(0, 0, weight.size(0)), weight);
  copies.add(stacked.slice(0, weight.size(0)), lora_a_);
  const Tensor left = extended_columns(copies, grad_outputs[0], grad_hidden, 0, extension);
  copies.run();
  return Matmuls{left, {stacked}, {}};
}

Tensor LinearGroup::input_gradient(const Gradients& gradients, at::ScalarType type) const {
  if (const auto whole = input_gradient_matmul(gradients))
    return gemm(whole->left, whole->rights[0]);
  const auto& [grad_outputs, grad_hidden, dy8] = gradients;
  // An FP8 matmul can't add to its output, so it comes first.
  std::vector<Fp8Matrix> fp8_weights;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!layers_[i].is_fp8() || !gradients.has(i)) continue;
    fp8_weights.push_back(fp8_weight(layers_[i].weight, layers_[i].receipt));
  }
  Tensor sum = dy8.defined() ? fp8_input_gradient(dy8, fp8_weights, type) : Tensor();
  if (grad_hidden.defined()) sum = adapters_input_gradient(grad_hidden, sum);
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].is_fp8() || !gradients.has(i) || !layers_[i].weight.defined()) continue;
    if (sum.defined()) {
      gemm_into(sum, grad_outputs[i], layers_[i].weight, /*accumulate=*/true);
    } else {
      sum = gemm(grad_outputs[i], layers_[i].weight);
    }
  }
  return sum;
}

void LinearGroup::fp8_weight_gradients(LinearLayers& trained, const Gradients& gradients,
                                       const Fp8Matrix& x8) const {
  const Fp8WeightGradients found(gradients.fp8, x8);
  int64_t first = 0;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!layers_[i].is_fp8() || !gradients.has(i)) continue;
    if (Tensor& weight = trained[i].weight; weight.defined()) {
      weight = found.of(first, weight.size(0), weight.scalar_type(), is_column_major(weight));
    }
    first += layers_[i].fp8_outputs;
  }
}

void LinearGroup::parameter_gradients(LinearLayers& trained, const Gradients& gradients,
                                      const Tensor& x, const Fp8Matrix& x8,
                                      const Tensor& hidden) const {
  const auto& [grad_outputs, grad_hidden, dy8] = gradients;
  if (dy8.defined() && gradients_read_fp8_input(trained)) {
    fp8_weight_gradients(trained, gradients, x8.defined() ? x8 : quantized(x));
  }
  Tensor grad_a;  // of all the adapters, from one pass over x
  Tensor activations = hidden;
  for (size_t i = 0; i < grad_outputs.size(); ++i) {
    const Operands& operands = layers_[i];
    const Tensor& dy = grad_outputs[i];
    auto& [weight, bias, a, b, lora_bias, scale, dropout, fp8] = trained[i];
    // A layer whose result goes unused gets no gradient, as in torch, and so no weight decay.
    if (!dy.defined()) trained[i] = {};
    if (bias.defined()) bias = bias_gradient(dy, bias.scalar_type());
    if (lora_bias.defined()) lora_bias = bias_gradient(dy, lora_bias.scalar_type()).mul_(scale);
    if (weight.defined() && !fp8) weight = gradient_like(weight, dy.t(), x);
    if (b.defined()) {
      if (!activations.defined()) activations = this->hidden(x);
      b = gradient_like(b, dy.t(), operands.share_of(activations, 1), scale).slice(1, 0, b.size(1));
    }
    if (a.defined() && has_dropout()) {
      a = gradient_like(a, operands.share_of(grad_hidden, 1).t(), operands.dropped(x))
              .slice(0, 0, a.size(0));
    } else if (a.defined()) {
      if (!grad_a.defined()) grad_a = gradient_like(a, grad_hidden.t(), x);
      a = grad_a.narrow(0, operands.first, a.size(0));
    }
  }
}

}  // namespace hotops::ops
