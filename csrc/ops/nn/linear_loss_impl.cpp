#include "ops/nn/linear_loss_impl.h"

#include <ATen/ops/where.h>

#include "core/nn/head_exponentials.h"
#include "ops/common/hopper_gemm.h"
#include "ops/common/matmul.h"
#include "ops/nn/cross_entropy_impl.h"
#include "ops/nn/head.h"

namespace hotops::ops {
namespace {

using at::Tensor;

void check_linear_loss_operands(const LinearLossOperands& operands, WantedGradients wanted) {
  const auto& [input, weight, bias, target, class_weights] = operands;
  Head{input, weight, or_undefined(bias)}.check_operands(kLinearLossOp, wanted);
  check_tensor(kLinearLossOp, "target", target, {input.size(0)}, at::kLong, input);
  if (class_weights)
    check_tensor(kLinearLossOp, "weight", *class_weights, {weight.size(0)}, at::kFloat, input);
}

// The cross-entropy of each chunk's logits, as a part of the whole batch's.
class ChunkLoss {
 public:
  ChunkLoss(const LinearLossOperands& operands, const LossOptions& options)
      : target_(operands.target.contiguous()),
        class_weights_(packed(or_undefined(operands.class_weights))),
        options_(options),
        on_kernel_(target_.is_cuda() && target_.numel() > 0) {
    options_.reduction = at::Reduction::None;
    // Also where the targets' range is checked on a GPU.
    const Tensor weights = target_weights(operands.linear_weight.size(0));
    if (options.reduction == at::Reduction::Mean) denominator_ = weights.sum();
    if (class_weights_.defined()) weight_sum_ = class_weights_.sum();
  }

  // Fills the chunk's `losses`, and either its `row_terms` or, if they are undefined, its gradient.
  void forward(Chunk chunk, const Tensor& logits, const Tensor& losses,
               const Tensor& row_terms) const {
    if (!on_kernel_) {
      chunk.of(losses).copy_(normalized(
          aten_cross_entropy(logits.to(at::kFloat), chunk.of(target_), class_weights_, options_)));
      if (row_terms.defined()) return;
      const Tensor ones = losses.new_ones({chunk.count});
      aten_overwrite(
          chunk, logits,
          logits.scalar_type() == at::kHalf ? ones * kFloat16GradientScale : normalized(ones));
      return;
    }
    const nn::CrossEntropyTotals totals{floats_of(denominator_), floats_of(weight_sum_)};
    float* const out = losses.mutable_data_ptr<float>() + chunk.first;
    on_gpu(logits, [&](auto stream) {
      if (row_terms.defined()) {
        auto* terms = static_cast<nn::RowGradient*>(row_terms.mutable_data_ptr()) + chunk.first;
        return nn::cross_entropy_forward_cuda(problem(chunk, logits), totals, out, terms, stream);
      }
      const Tensor ones = empty_on(logits, {chunk.count}, at::kFloat);
      nn::cross_entropy_overwrite_cuda(problem(chunk, logits), totals, out,
                                       ones.mutable_data_ptr<float>(), stream,
                                       kFloat16GradientScale);
    });
  }

  // The same from the head's input, as a MakeGradient. It needs suits_exponentials().
  [[nodiscard]] Tensor forward_in_gemm(Chunk chunk, const Tensor& input, const PaddedLinear& layer,
                                       const Tensor& gradient, const Tensor& losses) const {
    Tensor factors = empty_on(input, {chunk.count}, at::kFloat);
    const nn::HeadExponentials args{
        problem(chunk, gradient.slice(1, 0, layer.classes)), floats_of(denominator_),
        losses.mutable_data_ptr<float>() + chunk.first, factors.mutable_data_ptr<float>()};
    Workspace workspace(input);
    on_hopper(input, [&](auto stream) {
      nn::head_exponentials_cuda(gemm_problem(chunk.of(input), layer.weight.t()), args,
                                 workspace.allocator(), stream);
    });
    return factors;
  }

  // Replaces the logits by their gradient. `upstream` has a value for each token.
  void backward(Chunk chunk, const Tensor& logits, const Tensor& row_terms,
                const Tensor& upstream) const {
    if (!on_kernel_) return aten_overwrite(chunk, logits, normalized(chunk.of(upstream)));
    const auto* terms = static_cast<const nn::RowGradient*>(row_terms.const_data_ptr());
    on_gpu(logits, [&](auto stream) {
      nn::cross_entropy_backward_cuda(problem(chunk, logits), terms + chunk.first,
                                      upstream_of(chunk.of(upstream)), writing(logits), stream);
    });
  }

  // The sum of the losses, or torch's 0 / 0 for a mean over no tokens.
  [[nodiscard]] Tensor total(const Tensor& losses) const {
    return losses.numel() == 0 ? normalized(losses.sum()) : losses.sum();
  }

 private:
  [[nodiscard]] Tensor target_weights(int64_t classes) const {
    if (!on_kernel_) {
      Tensor counted = target_.ne(options_.ignore_index).to(at::kFloat);
      if (!class_weights_.defined()) return counted;
      return at::where(counted > 0, class_weights_.index_select(0, target_.clamp(0, classes - 1)),
                       0);
    }
    Tensor weights = empty_on(target_, target_.sizes(), at::kFloat);
    nn::CrossEntropy targets_only{};
    targets_only.rows = target_.numel();
    targets_only.classes = classes;
    targets_only.targets = target_.const_data_ptr<int64_t>();
    targets_only.class_weights = floats_of(class_weights_);
    targets_only.ignore_index = options_.ignore_index;
    on_gpu(target_, [&](auto stream) {
      nn::cross_entropy_target_weights_cuda(targets_only, weights.mutable_data_ptr<float>(),
                                            stream);
    });
    return weights;
  }

  [[nodiscard]] nn::CrossEntropy problem(Chunk chunk, const Tensor& logits) const {
    return kernel_problem(logits, chunk.of(target_), class_weights_, options_);
  }

  [[nodiscard]] Tensor normalized(const Tensor& values) const {
    return denominator_.defined() ? values / denominator_ : values;
  }

  void aten_overwrite(Chunk chunk, const Tensor& logits, const Tensor& upstream) const {
    logits.copy_(
        aten_cross_entropy_gradient(upstream, logits, chunk.of(target_), class_weights_, options_));
  }

  Tensor target_;
  Tensor class_weights_;
  LossOptions options_;
  bool on_kernel_;
  Tensor denominator_;
  Tensor weight_sum_;
};

// Label smoothing, a cap and a bias's gradient would each need a pass over the logits after all.
bool suits_exponentials(const Tensor& input, const LinearLossOperands& operands,
                        const LossOptions& options) {
  return input.scalar_type() == at::kBFloat16 && has_hopper_gemm(input) &&
         suits_hopper_gemm(input) && suits_hopper_gemm(operands.linear_weight) &&
         !or_undefined(operands.linear_bias).defined() && options.label_smoothing == 0 &&
         options.softcap == 0;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> linear_loss_forward_kernel(
    const Tensor& input, const Tensor& linear_weight, const OptionalTensor& linear_bias,
    const Tensor& target, const OptionalTensor& weight, WantedGradients wanted, int64_t reduction,
    int64_t ignore_index, double label_smoothing, double z_loss, double softcap) {
  const LinearLossOperands operands{input, linear_weight, linear_bias, target, weight};
  check_linear_loss_operands(operands, wanted);
  const bool differentiates = wanted != WantedGradients{};
  const LossOptions options{reduction, ignore_index, label_smoothing, z_loss, softcap};
  const bool is_float16 = input.scalar_type() == at::kHalf;
  TORCH_CHECK(!differentiates || !is_float16 || has_bounded_gradient(operands, options),
              kLinearLossOp,
              ": these float16 gradients must wait for the backward pass's loss scale");
  const ChunkLoss chunk_loss(operands, options);
  const Tensor losses = empty_on(input, {input.size(0)}, at::kFloat);
  const Tensor row_terms =
      differentiates ? Tensor() : losses.new_zeros({input.size(0), kCrossEntropyRowTerms});
  const Tensor x = packed(input);
  const bool fuses = differentiates && suits_exponentials(x, operands, options);
  const auto make = [&](Chunk chunk, const PaddedLinear& layer, const Tensor& logits) {
    if (fuses) return chunk_loss.forward_in_gemm(chunk, x, layer, logits, losses);
    linear_forward_into(logits, chunk.of(x), layer.weight, layer.bias);
    chunk_loss.forward(chunk, logits.slice(1, 0, layer.classes), losses, row_terms);
    return Tensor();
  };
  const auto [grad_input, grad_weight, grad_bias] = chunked_gradients(
      x, linear_weight, or_undefined(linear_bias), wanted, make, {is_float16, {}});
  return {reduction == at::Reduction::None ? losses : chunk_loss.total(losses), row_terms,
          grad_input, grad_weight, grad_bias};
}

std::tuple<Tensor, Tensor, Tensor> linear_loss_backward_kernel(
    const Tensor& grad_loss, const Tensor& row_terms, const Tensor& input,
    const Tensor& linear_weight, const OptionalTensor& linear_bias, const Tensor& target,
    const OptionalTensor& weight, WantedGradients wanted, int64_t reduction, int64_t ignore_index,
    double label_smoothing, double z_loss, double softcap) {
  const LinearLossOperands operands{input, linear_weight, linear_bias, target, weight};
  check_linear_loss_operands(operands, wanted);
  check_tensor(kLinearLossOp, "row_terms", row_terms, {input.size(0), kCrossEntropyRowTerms},
               at::kFloat, input);
  const Tensor upstream = checked_upstream(grad_loss, input);
  const Tensor terms = row_terms.contiguous();
  const ChunkLoss chunk_loss(operands, {reduction, ignore_index, label_smoothing, z_loss, softcap});
  const auto [grad_input, grad_weight, grad_bias] =
      chunked_linear(input, linear_weight, or_undefined(linear_bias), wanted,
                     [&](Chunk chunk, const Tensor& logits) {
                       chunk_loss.backward(chunk, logits, terms, upstream);
                     });
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

LinearLossResults linear_loss_forward(const LinearLossOperands& operands, WantedGradients wanted,
                                      const LossOptions& options) {
  const auto& [input, weight, bias, target, class_weights] = operands;
  const auto [loss, row_terms, grad_input, grad_weight, grad_bias] =
      call_with_options<linear_loss_forward_kernel>("hotops::_linear_cross_entropy_forward",
                                                    options, input, weight, bias, target,
                                                    class_weights, wanted);
  return {loss, row_terms, {grad_input, grad_weight, grad_bias}};
}

LinearGradients linear_loss_backward(const Tensor& grad_loss, const Tensor& row_terms,
                                     const LinearLossOperands& operands, WantedGradients wanted,
                                     const LossOptions& options) {
  const auto& [input, weight, bias, target, class_weights] = operands;
  const auto [grad_input, grad_weight, grad_bias] = call_with_options<linear_loss_backward_kernel>(
      "hotops::_linear_cross_entropy_backward", options, grad_loss, row_terms, input, weight, bias,
      target, class_weights, wanted);
  return {grad_input, grad_weight, grad_bias};
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string operands =
      std::string(
          "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
          "Tensor? weight, bool[3] wanted, ") +
      kLossOptionsSchema;
  define_helper<linear_loss_forward_kernel>(
      library, "_linear_cross_entropy_forward",
      "(" + operands + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_helper<linear_loss_backward_kernel>(
      library, "_linear_cross_entropy_backward",
      "(Tensor grad_loss, Tensor row_terms, " + operands + ") -> (Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
