// The public cross-entropy ops: torch's shapes and arguments, and autograd.
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cmath>

#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/nn/cross_entropy_helpers.h"

namespace hotops::ops {
namespace {

constexpr const char* kOp = "cross_entropy";

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& target, const OptionalTensor& weight,
                            const LossOptions& options) {
    auto [loss, row_terms] = cross_entropy_forward(logits, target, weight, options);
    context->save_for_backward({logits, target, or_undefined(weight), row_terms});
    context->saved_data["reduction"] = options.reduction;
    context->saved_data["ignore_index"] = options.ignore_index;
    context->saved_data["label_smoothing"] = options.label_smoothing;
    context->saved_data["z_loss"] = options.z_loss;
    context->saved_data["softcap"] = options.softcap;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& [logits, target, weight, row_terms] =
        std::tie(saved[0], saved[1], saved[2], saved[3]);
    auto& data = context->saved_data;
    const LossOptions options{data["reduction"].toInt(), data["ignore_index"].toInt(),
                              data["label_smoothing"].toDouble(), data["z_loss"].toDouble(),
                              data["softcap"].toDouble()};
    const at::Tensor grad_logits =
        needs_aten_backward(gradients[0])
            ? aten_cross_entropy_gradient(gradients[0], logits, target, weight, options)
                  .to(logits.scalar_type())
            : cross_entropy_backward(gradients[0], logits, target, if_defined(weight), row_terms,
                                     options);
    return {grad_logits, {}, {}, {}};
  }
};

struct OverwritingCrossEntropy : torch::autograd::Function<OverwritingCrossEntropy> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& target, const OptionalTensor& weight,
                            const LossOptions& options) {
    // Detached, because autograd allows no write to a leaf.
    const at::Tensor gradient = logits.detach();
    auto [loss, pending] = cross_entropy_forward_overwriting(gradient, target, weight, options);
    context->save_for_backward({gradient, pending});
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), kOp,
                ": create_graph=True needs the logits, but overwrite_logits has replaced them");
    const variable_list saved = context->get_saved_variables();
    const auto& [gradient, pending] = std::tie(saved[0], saved[1]);
    // A retained graph needs the stored gradient again, and a compiler cannot trace a write here.
    if (torch::autograd::get_current_graph_task_keep_graph() ||
        at::areAnyTensorSubclassLike({gradient, gradients[0]})) {
      const at::Tensor factors = pending.mul(gradients[0]).unsqueeze(1);
      return {gradient.mul(factors).to(gradient.scalar_type()), {}, {}, {}};
    }
    cross_entropy_rescale(gradient, pending, gradients[0]);
    return {gradient, {}, {}, {}};
  }
};

LossOptions parse_options(std::string_view reduction, int64_t ignore_index, double label_smoothing,
                          double z_loss, std::optional<double> softcap) {
  if (reduction == "elementwise_mean") reduction = "mean";  // torch's old name
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", kOp,
                    ": expected reduction to be 'mean', 'sum' or 'none', but got '", reduction,
                    "'");
  TORCH_CHECK(label_smoothing >= 0 && label_smoothing <= 1, kOp,
              ": expected label_smoothing between 0 and 1, but got ", label_smoothing);
  TORCH_CHECK_VALUE(z_loss >= 0 && std::isfinite(z_loss), kOp,
                    ": expected a finite z_loss of 0 or more, but got ", z_loss);
  const double cap = softcap.value_or(0);
  TORCH_CHECK_VALUE(!softcap || (cap > 0 && std::isfinite(cap)), kOp,
                    ": expected softcap to be None or finite and above 0, but got ", cap);
  int64_t code = at::Reduction::None;
  if (reduction == "mean") code = at::Reduction::Mean;
  if (reduction == "sum") code = at::Reduction::Sum;
  return {code, ignore_index, label_smoothing, z_loss, cap};
}

void check_shapes(const at::Tensor& classes_last, const at::Tensor& target,
                  const at::Tensor& weight) {
  const c10::SymIntArrayRef tokens = classes_last.sym_sizes().slice(0, classes_last.dim() - 1);
  const bool unbatched_in_a_list = tokens.empty() && target.dim() == 1 && target.sym_size(0) == 1;
  TORCH_CHECK_VALUE(target.sym_sizes() == tokens || unbatched_in_a_list, kOp,
                    ": expected a target of shape ", tokens,
                    ", the input's without its class dim, but got ", target.sym_sizes());
  check_same_device(kOp, "target", target, classes_last);
  if (!weight.defined()) return;
  TORCH_CHECK(weight.dim() == 1 && weight.sym_size(0) == classes_last.sym_size(-1), kOp,
              ": expected a weight for each of ", classes_last.sym_size(-1),
              " classes, but got shape ", weight.sym_sizes());
  check_same_device(kOp, "weight", weight, classes_last);
}

// Parts of one tensor share a version counter, so a write to one fails the losses of the others.
bool is_one_of_several_parts(const at::Tensor& input) {
  if (!input.is_view()) return false;
  const auto made_by = torch::autograd::impl::get_view_autograd_meta(input)->get_creation_meta();
  return made_by == torch::autograd::CreationMeta::MULTI_OUTPUT_NODE ||
         input.sym_numel() * 2 <= input._base().sym_numel();
}

// An op that saved the logits learns of the write from their version counter, with two exceptions.
bool may_overwrite(const at::Tensor& input) {
  // Saved-tensor hooks, and so activation checkpointing, skip the version check.
  if (at::SavedTensorDefaultHooks::get_hooks()) return false;
  // A compiled graph may have saved an alias with a counter of its own.
  const at::TensorBase& base = input.is_view() ? input._base() : input;
  const bool compiled = base.grad_fn() && base.grad_fn()->name() == "CompiledFunctionBackward";
  return !compiled || input.storage().use_count() <= (input.is_view() ? 2U : 1U);
}

template <bool kOverwrite>
at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                         const OptionalTensor& optional_weight, std::string_view reduction,
                         int64_t ignore_index, double label_smoothing, double z_loss,
                         std::optional<double> softcap) {
  const LossOptions options =
      parse_options(reduction, ignore_index, label_smoothing, z_loss, softcap);
  const at::Tensor weight = or_undefined(optional_weight);
  TORCH_CHECK(input.dim() >= 1, kOp, ": expected an input with a class dim, but got a scalar");
  TORCH_CHECK(target.scalar_type() != at::kBool && !target.is_complex(), kOp,
              ": expected a target of class indices or probabilities, but got ",
              target.scalar_type());
  const bool soft = target.is_floating_point();
  TORCH_CHECK(!soft || target.sym_sizes() == input.sym_sizes(), kOp,
              ": expected a floating-point target to hold probabilities of the input's shape, ",
              input.sym_sizes(), ", but got ", target.sym_sizes(), "; class indices are integers");
  const at::Tensor labels = soft ? target : target.to(at::kLong);
  if (soft || !kernels_cover({input, weight}) || needs_gradient({weight})) {
    return aten_cross_entropy(input, labels, weight, options);
  }

  const bool overwrites = kOverwrite && needs_gradient({input}) && may_overwrite(input) &&
                          !is_one_of_several_parts(input);
  const at::Tensor classes_last = input.dim() <= 2 ? input : input.movedim(1, -1);
  check_shapes(classes_last, labels, weight);
  const at::Tensor logits = input.dim() == 1 ? input.unsqueeze(0) : classes_last.flatten(0, -2);
  const OptionalTensor class_weights = weight.defined() ? weight.to(at::kFloat) : OptionalTensor();
  at::Tensor loss = overwrites
                        ? OverwritingCrossEntropy::apply(logits.contiguous(), labels.flatten(),
                                                         class_weights, options)
                        : CrossEntropy::apply(logits, labels.flatten(), class_weights, options);
  if (options.reduction == at::Reduction::None && input.dim() != 2) {
    loss = loss.view_symint(classes_last.sym_sizes().slice(0, input.dim() - 1));
  }
  return autocast_enabled(input) ? loss : loss.to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string rest =
      " input, Tensor target, Tensor? weight=None, str reduction=\"mean\", int ignore_index=-100, "
      "float label_smoothing=0.0, float z_loss=0.0, float? softcap=None) -> Tensor";
  define_public<cross_entropy<false>>(library, kOp, "(Tensor" + rest);
  define_public<cross_entropy<true>>(library, "cross_entropy_overwrite", "(Tensor(a!)" + rest);
}

}  // namespace hotops::ops
