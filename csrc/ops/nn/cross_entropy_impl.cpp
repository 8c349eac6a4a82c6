#include "ops/nn/cross_entropy_impl.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core/common/vector_sum.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

void check_matrix(const at::Tensor& logits) {
  check_kernel_dtype(kCrossEntropyOp, "logits", logits.scalar_type());
  TORCH_CHECK(logits.dim() == 2, kCrossEntropyOp,
              ": expected logits of shape [rows, classes], but got ", logits.sizes());
}

at::Tensor kernel_sum(const at::Tensor& rows) {
  at::Tensor sum = empty_on(rows, {}, at::kFloat);
  Workspace workspace(rows);
  on_gpu(rows, [&](auto stream) {
    vector_sum_cuda(floats_of(rows), rows.numel(), sum.mutable_data_ptr<float>(),
                    workspace.allocator(), stream);
  });
  return sum;
}

// Checked arguments, in the form that the kernels read.
struct Problem {
  Problem(const at::Tensor& logits, const at::Tensor& raw_target, const OptionalTensor& raw_weight,
          const LossOptions& options)
      : logits(logits),
        target(raw_target.contiguous()),
        weight(packed(or_undefined(raw_weight))),
        options(options) {
    check_matrix(logits);
    check_tensor(kCrossEntropyOp, "target", target, {logits.size(0)}, at::kLong, logits);
    if (weight.defined())
      check_tensor(kCrossEntropyOp, "weight", weight, {logits.size(1)}, at::kFloat, logits);
  }

  [[nodiscard]] nn::CrossEntropy for_kernel() const {
    return kernel_problem(logits, target, weight, options);
  }

  // Runs launch(totals, losses, stream) between the sums that come before and after it.
  template <class Launch>
  [[nodiscard]] at::Tensor kernel_loss(const Launch& launch) const {
    at::Tensor rows = empty_on(logits, {logits.size(0)}, at::kFloat);
    on_gpu(logits, [&](auto stream) {
      nn::cross_entropy_target_weights_cuda(for_kernel(), rows.mutable_data_ptr<float>(), stream);
      const at::Tensor denominator =
          options.reduction == at::Reduction::Mean ? kernel_sum(rows) : at::Tensor();
      const at::Tensor weight_sum = weight.defined() ? weight.sum() : at::Tensor();
      launch(nn::CrossEntropyTotals{floats_of(denominator), floats_of(weight_sum)},
             rows.mutable_data_ptr<float>(), stream);
    });
    return options.reduction == at::Reduction::None ? rows : kernel_sum(rows);
  }

  [[nodiscard]] at::Tensor aten_loss() const {
    return aten_cross_entropy(logits.to(at::kFloat), target, weight, options);
  }

  at::Tensor logits;
  at::Tensor target;
  at::Tensor weight;
  LossOptions options;
};

std::tuple<at::Tensor, at::Tensor> cross_entropy_forward_kernel(
    const at::Tensor& logits, const at::Tensor& target, const OptionalTensor& weight,
    int64_t reduction, int64_t ignore_index, double label_smoothing, double z_loss,
    double softcap) {
  const Problem problem(logits.contiguous(), target, weight,
                        {reduction, ignore_index, label_smoothing, z_loss, softcap});
  at::Tensor row_terms = empty_on(logits, {logits.size(0), kCrossEntropyRowTerms}, at::kFloat);
  // ATen's backward pass starts again from the logits.
  if (!runs_on_kernel(logits)) return {problem.aten_loss(), row_terms.zero_()};
  const at::Tensor loss = problem.kernel_loss([&](auto totals, float* losses, auto stream) {
    nn::cross_entropy_forward_cuda(problem.for_kernel(), totals, losses,
                                   static_cast<nn::RowGradient*>(row_terms.mutable_data_ptr()),
                                   stream);
  });
  return {loss, row_terms};
}

at::Tensor cross_entropy_backward_kernel(const at::Tensor& grad_loss, const at::Tensor& logits,
                                         const at::Tensor& target, const OptionalTensor& weight,
                                         const at::Tensor& row_terms, int64_t reduction,
                                         int64_t ignore_index, double label_smoothing,
                                         double z_loss, double softcap) {
  const Problem problem(packed(logits), target, weight,
                        {reduction, ignore_index, label_smoothing, z_loss, softcap});
  check_tensor(kCrossEntropyOp, "row_terms", row_terms, {logits.size(0), kCrossEntropyRowTerms},
               at::kFloat, logits);
  const at::Tensor upstream = checked_upstream(grad_loss, logits);
  if (logits.numel() == 0) return empty_on(logits, logits.sizes(), logits.scalar_type());
  if (!runs_on_kernel(logits)) {
    return aten_cross_entropy_gradient(upstream, problem.logits, target, problem.weight,
                                       problem.options)
        .to(logits.scalar_type());
  }
  at::Tensor grad_logits = empty_on(logits, logits.sizes(), logits.scalar_type());
  const at::Tensor terms = row_terms.contiguous();
  on_gpu(logits, [&](auto stream) {
    nn::cross_entropy_backward_cuda(problem.for_kernel(),
                                    static_cast<const nn::RowGradient*>(terms.const_data_ptr()),
                                    upstream_of(upstream), writing(grad_logits), stream);
  });
  return grad_logits;
}

// Returns the rows' scales.
at::Tensor aten_overwrite(const Problem& problem) {
  const at::Tensor& logits = problem.logits;
  at::Tensor row_scales = at::ones({logits.size(0)}, logits.options().dtype(at::kFloat));
  if (logits.numel() == 0) return row_scales;
  const at::Tensor gradient = aten_cross_entropy_gradient(row_scales, logits, problem.target,
                                                          problem.weight, problem.options);
  if (logits.scalar_type() == at::kHalf) {
    // Each row's largest value goes near the top of float16's range.
    constexpr int kExponent = 14;
    row_scales =
        gradient.abs().amax(1).clamp_min_(0x1p-100).log2_().floor_().sub_(kExponent).exp2_();
    gradient.div_(row_scales.unsqueeze(1));
  }
  logits.copy_(gradient);
  return row_scales;
}

std::tuple<at::Tensor, at::Tensor> overwriting_kernel(const at::Tensor& logits,
                                                      const at::Tensor& target,
                                                      const OptionalTensor& weight,
                                                      int64_t reduction, int64_t ignore_index,
                                                      double label_smoothing, double z_loss,
                                                      double softcap) {
  const Problem problem(logits, target, weight,
                        {reduction, ignore_index, label_smoothing, z_loss, softcap});
  TORCH_CHECK(logits.is_contiguous(), kCrossEntropyOp,
              ": expected contiguous logits to overwrite, but got strides ", logits.strides());
  if (!runs_on_kernel(logits)) {
    const at::Tensor loss = problem.aten_loss();
    return {loss, aten_overwrite(problem)};
  }
  const at::Tensor row_scales = empty_on(logits, {logits.size(0)}, at::kFloat);
  const at::Tensor loss = problem.kernel_loss([&](auto totals, float* losses, auto stream) {
    nn::cross_entropy_overwrite_cuda(problem.for_kernel(), totals, losses,
                                     row_scales.mutable_data_ptr<float>(), stream);
  });
  return {loss, row_scales};
}

void rescale_kernel(const at::Tensor& gradient, const at::Tensor& row_scales,
                    const at::Tensor& grad_loss) {
  check_matrix(gradient);
  check_tensor(kCrossEntropyOp, "row_scales", row_scales, {gradient.size(0)}, at::kFloat, gradient);
  const at::Tensor upstream = checked_upstream(grad_loss, gradient);
  if (!runs_on_kernel(gradient) || !gradient.is_contiguous()) {
    gradient.mul_(row_scales.mul(upstream).unsqueeze(1));
    return;
  }
  const at::Tensor scales = row_scales.contiguous();
  on_gpu(gradient, [&](auto stream) {
    nn::cross_entropy_rescale_cuda(writing(gradient), gradient.size(0), gradient.size(1),
                                   floats_of(scales), upstream_of(upstream), stream);
  });
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> cross_entropy_forward(const at::Tensor& logits,
                                                         const at::Tensor& target,
                                                         const OptionalTensor& weight,
                                                         const LossOptions& options) {
  return call_with_options<cross_entropy_forward_kernel>("hotops::_cross_entropy_forward", options,
                                                         logits, target, weight);
}

at::Tensor cross_entropy_backward(const at::Tensor& grad_loss, const at::Tensor& logits,
                                  const at::Tensor& target, const OptionalTensor& weight,
                                  const at::Tensor& row_terms, const LossOptions& options) {
  return call_with_options<cross_entropy_backward_kernel>(
      "hotops::_cross_entropy_backward", options, grad_loss, logits, target, weight, row_terms);
}

std::tuple<at::Tensor, at::Tensor> cross_entropy_forward_overwriting(const at::Tensor& logits,
                                                                     const at::Tensor& target,
                                                                     const OptionalTensor& weight,
                                                                     const LossOptions& options) {
  auto result = call_with_options<overwriting_kernel>("hotops::_cross_entropy_forward_overwriting",
                                                      options, logits, target, weight);
  // An op that saved the logits now fails in its backward pass, rather than read the gradient.
  torch::autograd::impl::bump_version(logits);
  return result;
}

at::Tensor cross_entropy_rescaled(const at::Tensor& gradient, const at::Tensor& row_scales,
                                  const at::Tensor& grad_loss) {
  // A retained graph needs the stored gradient again, and a compiler cannot trace a write here.
  if (torch::autograd::get_current_graph_task_keep_graph() ||
      at::areAnyTensorSubclassLike({gradient, grad_loss})) {
    return gradient.mul(row_scales.mul(grad_loss).unsqueeze(1)).to(gradient.scalar_type());
  }
  call_helper<rescale_kernel>("hotops::_cross_entropy_rescale", gradient, row_scales, grad_loss);
  torch::autograd::impl::bump_version(gradient);
  return gradient;
}

void check_target_dtype(const char* op, const at::Tensor& target) {
  TORCH_CHECK(target.scalar_type() != at::kBool && !target.is_complex(), op,
              ": expected a target of class indices or probabilities, but got ",
              target.scalar_type());
}

nn::CrossEntropy kernel_problem(const at::Tensor& logits, const at::Tensor& target,
                                const at::Tensor& weight, const LossOptions& options) {
  return {logits.size(0),
          logits.size(1),
          logits.stride(0),
          /*first_class=*/0,
          /*classes=*/logits.size(1),
          reading(logits),
          target.const_data_ptr<int64_t>(),
          floats_of(weight),
          options.ignore_index,
          static_cast<float>(options.label_smoothing),
          static_cast<float>(options.z_loss),
          static_cast<float>(options.softcap)};
}

at::Tensor checked_upstream(const at::Tensor& grad_loss, const at::Tensor& matrix) {
  const at::IntArrayRef shape = matrix.sizes().slice(0, grad_loss.dim() == 0 ? 0 : 1);
  check_tensor(kCrossEntropyOp, "grad_loss", grad_loss, shape, at::kFloat, matrix);
  return grad_loss.expand({matrix.size(0)});
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string options = kLossOptionsSchema;
  const std::string forward =
      " logits, Tensor target, Tensor? weight, " + options + ") -> (Tensor, Tensor)";
  define_helper<cross_entropy_forward_kernel>(library, "_cross_entropy_forward",
                                              "(Tensor" + forward);
  define_helper<overwriting_kernel>(library, "_cross_entropy_forward_overwriting",
                                    "(Tensor(a!)" + forward);
  define_helper<cross_entropy_backward_kernel>(
      library, "_cross_entropy_backward",
      "(Tensor grad_loss, Tensor logits, Tensor target, Tensor? weight, Tensor row_terms, " +
          options + ") -> Tensor");
  define_helper<rescale_kernel>(library, "_cross_entropy_rescale",
                                "(Tensor(a!) gradient, Tensor row_scales, Tensor grad_loss) -> ()");
}

}  // namespace hotops::ops
