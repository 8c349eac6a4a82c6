#include "ops/nn/sublayer_pass.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "ops/common/routing.h"
#include "ops/nn/fp8_matmuls.h"
#include "ops/nn/gated_impl.h"
#include "ops/nn/gated_mlp.h"
#include "ops/nn/norm.h"
#include "ops/nn/norm_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using Tensors = SublayerPass::Tensors;
using NormUse = InputNorm::Use;

std::vector<int64_t> output_widths(const LinearLayers& layers) {
  std::vector<int64_t> widths;
  widths.reserve(layers.size());
  for (const LinearLayer& layer : layers) {
    widths.push_back((layer.weight.defined() ? layer.weight : layer.lora_b).size(0));
  }
  return widths;
}

NormOptions input_norm_options(const InputNorm& norm) {
  return {1, norm.subtract_mean, norm.eps, norm.weight_offset};
}

Tensor composed_norm(const InputNorm& norm, const Tensor& stream, at::ScalarType type) {
  const c10::SymInt width = stream.sym_size(-1);
  const OptionalTensor weight = if_defined(norm.weight);
  return norm.subtract_mean
             ? layer_norm(stream, width, weight, if_defined(norm.bias), norm.eps, type)
             : rms_norm(stream, width, weight, norm.eps, norm.weight_offset, type);
}

// Whether to run the norm again in the backward pass, rather than keep its result. A small result
// isn't worth two launches. Layer norms sit in narrower models, where they are more of a step.
bool repeating_pays(const InputNorm& norm, const Tensor& input) {
  constexpr int64_t kSmall = int64_t{1} << 21;
  return norm.use == NormUse::kRepeated || (norm.use == NormUse::kApplied && !norm.subtract_mean &&
                                            !norm.bias.defined() && input.numel() > kSmall);
}

Tensor second_or_undefined(const Tensors& tensors) {
  return tensors.size() > 1 ? tensors[1] : Tensor();
}

}  // namespace

SublayerPass::SublayerPass(const Sublayer& sublayer, const SublayerInputs& inputs,
                           at::ScalarType type, Recording recording)
    : activation(sublayer.activation),
      type_(type),
      shape_(inputs.input.sizes().vec()),
      widths_(output_widths(sublayer.layers)),
      norm_(sublayer.norm),
      head_dim_(sublayer.head_dim),
      heads_(sublayer.heads),
      gates_(!sublayer.down.empty()),
      down_widths_(output_widths(sublayer.down)),
      has_backward_(recording.has_backward),
      repeats_norm_(has_backward_ && !recording.has_saved_tensor_hooks &&
                    repeating_pays(norm_, inputs.input)) {
  MatrixCopies copies;
  // The backward pass must read what it would in the plain model. That one keeps the norm's result,
  // and a weight with an offset as their sum, so later changes to the weight don't reach those.
  const auto keep = [&](Tensor& weight, at::ScalarType wanted, bool has_offset) {
    if (weight.defined() && ((has_offset && has_backward_) || weight.scalar_type() != wanted)) {
      weight = copies.copy_of(weight, wanted);
    }
  };
  repeated_weight_ = norm_.weight;
  if (norm_.use == NormUse::kApplied) {
    const at::ScalarType wanted = parameter_type(inputs.input, {norm_.weight, norm_.bias});
    repeated_weight_ = repeats_norm_ ? copies.copy_of(norm_.weight, wanted) : Tensor();
    keep(norm_.weight, wanted, norm_.weight_offset != 0);
    keep(norm_.bias, wanted, false);
  }
  for (Tensor* weight : {&heads_.q_weight, &heads_.k_weight}) {
    const bool has_type = weight->defined() && weight->scalar_type() == type;
    keep(*weight, has_type ? type : at::kFloat, heads_.weight_offset != 0);
  }
  // A lone layer would gain nothing. Without a graph, only autocast's cache keeps a copy for reuse.
  const bool copies_weights = has_backward_ && widths_.size() + down_widths_.size() > 1;
  group_ = LinearGroup(sublayer.layers, type, copies, copies_weights);
  down_ = LinearGroup(sublayer.down, type, copies, copies_weights);
  copies.run();
  // A bias's gradient is a sum of the unquantised gradient, which the FP8 kernel never writes.
  gates_in_fp8_ = gates_ && group_.is_all_fp8() && down_.is_all_fp8() &&
                  std::ranges::none_of(sublayer.layers, [](const LinearLayer& layer) {
                    return layer.bias.defined();
                  });
}

Tensor SublayerPass::as_result(const Tensor& rows) const {
  std::vector<int64_t> shape = shape_;
  shape.back() = rows.size(1);
  return rows.view(shape);
}

Tensor SublayerPass::as_heads(const Tensor& rows) const {
  return rows.view({shape_[0], shape_[1], -1, head_dim_});
}

Tensors SublayerPass::empty_outputs(const std::vector<int64_t>& widths, at::ScalarType type) const {
  const Tensor& input = x8_.defined() ? x8_.values : rows_;
  Tensors outputs;
  for (const int64_t width : widths)
    outputs.push_back(empty_on(input, {input.size(0), width}, type));
  return outputs;
}

void SublayerPass::apply_norm(const SublayerInputs& inputs) {
  const auto run = [&](const auto& norm, auto... more) {
    return norm(inputs.input, inputs.branch, {norm_.weight, norm_.bias}, input_norm_options(norm_),
                type_, has_backward_, more...);
  };
  if (group_.has_fp8()) {
    std::tie(x8_, stream_, moments_) = run(quantized_norm, group_.is_all_fp8() ? nullptr : &x_);
  } else {
    std::tie(x_, stream_, moments_) = run(norm_forward);
  }
  if (!stream_.defined()) stream_ = inputs.input;
  branch_type_ = (inputs.branch.defined() ? inputs.branch : stream_).scalar_type();
}

Tensors SublayerPass::start(const SublayerInputs& inputs) {
  if (norm_.use == NormUse::kApplied) {
    apply_norm(inputs);
  } else {
    x_ = inputs.input;
    stream_ = inputs.norm_input;
  }
  if (x_.defined()) rows_ = as_rows(x_);
  if (!x8_.defined()) x8_ = group_.quantized(rows_);
  if (inputs.base_output.defined()) base_output_ = as_rows(inputs.base_output);
  Tensors outputs =
      empty_outputs(widths_, base_output_.defined() ? base_output_.scalar_type() : type_);
  if (gates_ || head_dim_ != 0) {
    hidden_ = group_.hidden(rows_);
    if (gates_ && !down_.has_fp8()) {
      product_ = fused_gated_forward(group_, rows_, hidden_, activation,
                                     has_backward_ ? outputs : Tensors());
    }
    if (!product_.defined()) group_.forward_into(outputs, rows_, x8_, hidden_, {});
    projected_ = std::exchange(outputs, empty_outputs(down_widths_, type_));
  }
  if (gates_in_fp8_) {
    std::tie(product8_, gate_up8_) = quantized_gated(projected_[0], second_or_undefined(projected_),
                                                     activation, has_backward_, nullptr);
    projected_.clear();
  }
  unfinished_ = outputs;

  Tensors results;
  if (head_dim_ != 0) {
    const auto [q, k] = heads_forward(as_heads(projected_[0]), as_heads(projected_[1]), heads_);
    results = {q.transpose(1, 2), k.transpose(1, 2), as_heads(projected_[2]).transpose(1, 2)};
    projected_.resize(heads_.q_weight.defined() ? 2 : 0);
  }
  for (const Tensor& output : outputs) results.push_back(as_result(output));
  if (norm_.use == NormUse::kApplied) results.push_back(stream_);
  return results;
}

void SublayerPass::finish() {
  if (gates_in_fp8_) {
    down_.forward_into(unfinished_, {}, product8_, {}, {});
  } else if (gates_) {
    const Tensor up = second_or_undefined(projected_);
    Tensor product = std::exchange(product_, {});
    Fp8Matrix product8;
    if (down_.has_fp8()) {
      product8 = quantized_gated(projected_[0], up, activation, false, &product).first;
    } else if (!product.defined()) {
      product = gated_forward(projected_[0], up, activation);
    }
    down_hidden_ = down_.hidden(product);
    down_.forward_into(unfinished_, product, product8, down_hidden_, {});
  } else if (head_dim_ == 0) {
    hidden_ = group_.hidden(rows_);
    group_.forward_into(unfinished_, rows_, x8_, hidden_, base_output_);
  }
}

SublayerPass SublayerPass::for_backward(const Sublayer& trained, bool needs_input_gradient) const {
  SublayerPass kept = *this;
  kept.product_.reset();
  kept.group_ = group_.for_backward(needs_input_gradient);
  const bool reads_x = gradients_read_input(trained.layers, /*has_hidden=*/false);
  // A second derivative starts from the input too, unless it is that of frozen linear layers.
  const bool derives_from_x = norm_.use == NormUse::kNone && (gates_ || head_dim_ != 0);
  // Where the input itself is needed, quantising it again costs no memory.
  const bool keeps_x8 = !reads_x && gradients_read_fp8_input(trained.layers);
  if (repeats_norm_ || keeps_x8 || !(reads_x || derives_from_x)) kept.x_.reset();
  if (!keeps_x8) kept.x8_ = {};
  return kept;
}

bool SublayerPass::uses_any_of(const Tensors& gradients) const {
  const auto end = gradients.end() - (norm_.use == NormUse::kApplied ? 1 : 0);
  return std::any_of(gradients.begin(), end, [](const Tensor& each) { return each.defined(); });
}

Tensors SublayerPass::with_zeros(Tensors gradients) const {
  const Tensor neighbour = *std::ranges::find_if(gradients, &Tensor::defined);
  for (size_t i = 0; i < widths_.size() && !gates_; ++i) {
    if (gradients[i].defined()) continue;
    const int64_t tokens = c10::multiply_integers(shape_) / shape_.back();
    const Tensor rows = at::zeros({tokens, widths_[i]}, neighbour.options());
    gradients[i] = head_dim_ == 0 ? rows : as_heads(rows).transpose(1, 2);
  }
  return gradients;
}

Tensor SublayerPass::normed_rows() const {
  if (x_.defined()) return as_rows(x_);
  return as_rows(std::get<0>(
      norm_forward(stream_, {}, {repeated_weight_, {}}, input_norm_options(norm_), type_, false)));
}

LinearGroup::Gradients SublayerPass::gated_gradients(const Tensor& gradient, Sublayer& trained) {
  const LinearGroup::Gradients dy = down_.gradients({as_rows(gradient)});
  // The product is not kept: writing it again costs less.
  const bool wants_product = gradients_read_input(trained.down, down_hidden_.defined()) ||
                             gradients_read_fp8_input(trained.down);
  if (gate_up8_.defined()) {
    const auto [grad_gate_up, product8] = quantized_gated_backward(
        down_.input_gradient(dy, type_), gate_up8_, activation, wants_product);
    down_.parameter_gradients(trained.down, dy, {}, product8, {});
    return {{}, {}, grad_gate_up};
  }
  const auto run = [&](const auto& backward) {
    return backward(down_.input_gradient(dy, type_), projected_[0], second_or_undefined(projected_),
                    activation, wants_product);
  };
  const auto unquantized = [&] {
    const auto fused = fused_gated_backward(down_, dy, projected_, activation, wants_product);
    return std::tuple_cat(std::tuple(Fp8Matrix()), fused ? *fused : run(gated_backward));
  };
  const auto [quantized, grad_gate, grad_up, product] =
      group_.has_only_fp8_weights() ? run(gated_backward_with_fp8) : unquantized();
  projected_.clear();
  down_.parameter_gradients(trained.down, dy, product, {}, down_hidden_);
  return group_.gradients(grad_up.defined() ? Tensors{grad_gate, grad_up} : Tensors{grad_gate},
                          quantized);
}

Tensors SublayerPass::head_gradients(const Tensors& gradients, Sublayer& trained) const {
  const auto raw = [&](size_t i) {
    return projected_.empty() ? Tensor() : as_heads(projected_[i]);
  };
  Tensor& q_weight = trained.heads.q_weight;
  Tensor& k_weight = trained.heads.k_weight;
  const auto [dq, dk, dq_weight, dk_weight] =
      heads_backward(gradients[0].transpose(1, 2), gradients[1].transpose(1, 2), raw(0), raw(1),
                     heads_, q_weight.defined() || k_weight.defined());
  if (q_weight.defined()) q_weight = dq_weight;
  if (k_weight.defined()) k_weight = dk_weight;
  const int64_t tokens = shape_[0] * shape_[1];
  return {dq.reshape({tokens, -1}), dk.reshape({tokens, -1}),
          gradients[2].transpose(1, 2).reshape({tokens, -1})};
}

SublayerInputs SublayerPass::backward(Tensors gradients, Sublayer& trained,
                                      bool needs_input_gradient) {
  SublayerInputs result;
  Tensor grad_stream;
  if (norm_.use == NormUse::kApplied) {
    grad_stream = gradients.back();
    gradients.pop_back();
  }
  LinearGroup::Gradients dy;
  if (gates_) {
    dy = gated_gradients(gradients[0], trained);
  } else if (head_dim_ != 0) {
    dy = group_.gradients(head_gradients(with_zeros(gradients), trained));
  } else {
    result.base_output = gradients[0];
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = as_rows(as_type(gradient, type_));
    }
    dy = group_.gradients(std::move(gradients));
  }
  const bool reads_x = gradients_read_input(trained.layers, hidden_.defined()) ||
                       (!x8_.defined() && gradients_read_fp8_input(trained.layers));
  group_.parameter_gradients(trained.layers, dy, reads_x ? normed_rows() : Tensor(), x8_, hidden_);
  if (!needs_input_gradient) return result;
  result.input = as_result(group_.input_gradient(dy, type_));
  if (norm_.use != NormUse::kApplied) return result;

  dy = {};
  const NormGradients of_norm =
      norm_backward(result.input, grad_stream, stream_, {norm_.weight, norm_.bias}, moments_,
                    input_norm_options(norm_), branch_type_);
  if (trained.norm.weight.defined()) trained.norm.weight = of_norm.weight;
  if (trained.norm.bias.defined()) trained.norm.bias = of_norm.bias;
  return {of_norm.input, of_norm.residual.defined() ? of_norm.residual : of_norm.input, {}, {}};
}

Tensor SublayerPass::composed_input(const Sublayer& sublayer, const Tensor& neighbour,
                                    bool trains_input) const {
  if (norm_.use == NormUse::kApplied) return stream_;
  if (x_.defined()) return x_;
  if (norm_.use == NormUse::kRepeated) return composed_norm(sublayer.norm, stream_, type_);
  if (x8_.defined()) {
    const Tensor x = as_result(x8_.dequantized(type_));
    return trains_input ? as_node_input(x, 0) : x;
  }
  // Frozen linear layers have not kept their input, and none of their derivatives depends on it.
  return at::zeros(shape_, neighbour.options().dtype(type_)).requires_grad_();
}

Tensors SublayerPass::composed(const Sublayer& sublayer, const Tensor& input) const {
  const bool applies_norm = norm_.use == NormUse::kApplied;
  Tensors outputs = group_.composed(
      sublayer.layers, as_rows(applies_norm ? composed_norm(sublayer.norm, input, type_) : input));
  if (gates_) {
    return down_.composed(sublayer.down,
                          aten_gated(outputs[0], second_or_undefined(outputs), activation));
  }
  if (head_dim_ == 0) return outputs;
  HeadSteps steps = heads_;
  steps.q_weight = sublayer.heads.q_weight;
  steps.k_weight = sublayer.heads.k_weight;
  const auto [q, k] = composed_heads(as_heads(outputs[0]), as_heads(outputs[1]), steps);
  return {q.transpose(1, 2), k.transpose(1, 2), as_heads(outputs[2]).transpose(1, 2)};
}

}  // namespace hotops::ops
