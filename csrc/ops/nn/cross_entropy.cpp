// The public cross-entropy ops: torch's shapes and arguments, and autograd.
#include <ATen/SavedTensorHooks.h>

#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/nn/cross_entropy_impl.h"

namespace hotops::ops {
namespace {

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& target, const OptionalTensor& weight,
                            const LossOptions& options) {
    auto [loss, row_terms] = cross_entropy_forward(logits, target, weight, options);
    context->save_for_backward({logits, target, or_undefined(weight), row_terms});
    options.save(context);
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& [logits, target, weight, row_terms] =
        std::tie(saved[0], saved[1], saved[2], saved[3]);
    const LossOptions options = LossOptions::saved(context);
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
    auto [loss, row_scales] = cross_entropy_forward_overwriting(gradient, target, weight, options);
    context->save_for_backward({gradient, row_scales});
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), kCrossEntropyOp,
                ": create_graph=True needs the logits, but overwrite_logits has replaced them");
    const variable_list saved = context->get_saved_variables();
    return {cross_entropy_rescaled(saved[0], saved[1], gradients[0]), {}, {}, {}};
  }
};

void check_shapes(const at::Tensor& classes_last, const at::Tensor& target,
                  const at::Tensor& weight) {
  const c10::SymIntArrayRef tokens = classes_last.sym_sizes().slice(0, classes_last.dim() - 1);
  const bool unbatched_in_a_list = tokens.empty() && target.dim() == 1 && target.sym_size(0) == 1;
  TORCH_CHECK_VALUE(target.sym_sizes() == tokens || unbatched_in_a_list, kCrossEntropyOp,
                    ": expected a target of shape ", tokens,
                    ", the input's without its class dim, but got ", target.sym_sizes());
  check_same_device(kCrossEntropyOp, "target", target, classes_last);
  if (!weight.defined()) return;
  TORCH_CHECK(weight.dim() == 1 && weight.sym_size(0) == classes_last.sym_size(-1), kCrossEntropyOp,
              ": expected a weight for each of ", classes_last.sym_size(-1),
              " classes, but got shape ", weight.sym_sizes());
  check_same_device(kCrossEntropyOp, "weight", weight, classes_last);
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
  const LossOptions options = LossOptions::parse(kCrossEntropyOp, reduction, ignore_index,
                                                 label_smoothing, z_loss, softcap);
  const at::Tensor weight = or_undefined(optional_weight);
  TORCH_CHECK(input.dim() >= 1, kCrossEntropyOp,
              ": expected an input with a class dim, but got a scalar");
  check_target_dtype(kCrossEntropyOp, target);
  const bool soft = target.is_floating_point();
  TORCH_CHECK(!soft || target.sym_sizes() == input.sym_sizes(), kCrossEntropyOp,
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
  define_public<cross_entropy<false>>(library, kCrossEntropyOp, "(Tensor" + rest);
  define_public<cross_entropy<true>>(library, "cross_entropy_overwrite", "(Tensor(a!)" + rest);
}

}  // namespace hotops::ops
