// The public linear_cross_entropy: its shapes and dtypes, and autograd.
#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/common/scale_rows.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/cross_entropy_impl.h"
#include "ops/nn/head.h"
#include "ops/nn/linear_loss_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

LinearGradients aten_linear_loss_backward(const Tensor& grad_loss,
                                          const LinearLossOperands& operands,
                                          const LossOptions& options) {
  const WithoutAutocast guard;
  const auto& [input, weight, bias, target, class_weights] = operands;
  const Tensor logits = Head{input, weight, or_undefined(bias)}.logits();
  const Tensor gradient =
      aten_cross_entropy_gradient(grad_loss, logits, target, or_undefined(class_weights), options)
          .to(logits.scalar_type());
  return {gemm(gradient, weight.to(input.scalar_type())), gemm(gradient.t(), input),
          bias ? gradient.sum(0) : Tensor()};
}

bool suits_early_float16_gradients(const LinearLossOperands& operands, const LossOptions& options) {
  // With that flag, torch's float16 GEMMs can't write float32.
  return has_bounded_gradient(operands, options) &&
         !at::globalContext().allowFP16AccumulationCuBLAS();
}

// From the forward pass's: see kFloat16GradientScale.
LinearGradients float16_gradients(LinearGradients gradients, const Tensor& grad_loss,
                                  const LinearLossOperands& operands, const LossOptions& options) {
  Tensor factor = grad_loss / kFloat16GradientScale;
  if (options.reduction == at::Reduction::Mean) {
    factor = factor / operands.target.ne(options.ignore_index).sum().clamp_min(1);
  }
  const LinearGradients likes{operands.input, operands.linear_weight,
                              or_undefined(operands.linear_bias)};
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Tensor wide = gradients[i];
    if (!wide.defined()) continue;
    if (likes[i].scalar_type() == at::kFloat) {
      gradients[i] = times_upstream({wide}, factor)[0];
    } else if (at::areAnyTensorSubclassLike({wide, factor})) {
      gradients[i] = (wide * factor).to(likes[i].scalar_type());
    } else {  // One pass, and no second float32 copy.
      gradients[i] = empty_on(wide, wide.sizes(), likes[i].scalar_type());
      scale_rows_into(gradients[i].view({1, wide.numel()}), wide.reshape({1, wide.numel()}),
                      factor);
    }
  }
  return gradients;
}

struct LinearLoss : torch::autograd::Function<LinearLoss> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, const Tensor& target,
                        const OptionalTensor& class_weights, const LossOptions& options) {
    const WantedGradients wanted = Head{input, weight, or_undefined(bias)}.learned();
    // Usually the forward pass also computes the gradients. It can't when each token has its own
    // upstream gradient, or when only the loss scale tells how to fit them into float16.
    const LinearLossOperands operands{input, weight, bias, target, class_weights};
    const bool defers =
        options.reduction == at::Reduction::None ||
        (input.scalar_type() == at::kHalf && !suits_early_float16_gradients(operands, options));
    const auto [loss, row_terms, gradients] =
        linear_loss_forward(operands, defers ? WantedGradients{} : wanted, options);
    context->save_for_backward({input, weight, or_undefined(bias), target,
                                or_undefined(class_weights), row_terms, gradients[0], gradients[1],
                                gradients[2]});
    save_wanted(context, wanted);
    options.save(context);
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    const LinearLossOperands operands{saved[0], saved[1], if_defined(saved[2]), saved[3],
                                      if_defined(saved[4])};
    const Tensor& row_terms = saved[5];
    const Tensor& grad_loss = upstream[0];
    const LossOptions options = LossOptions::saved(context);
    LinearGradients gradients;
    if (needs_aten_backward(grad_loss)) {
      gradients = aten_linear_loss_backward(grad_loss, operands, options);
    } else if (row_terms.defined()) {
      gradients =
          linear_loss_backward(grad_loss, row_terms, operands, saved_wanted(context), options);
    } else if (operands.input.scalar_type() == at::kHalf) {
      gradients = float16_gradients({saved[6], saved[7], saved[8]}, grad_loss, operands, options);
    } else {
      gradients = times_upstream({saved[6], saved[7], saved[8]}, grad_loss);
    }
    return {gradients[0], gradients[1], gradients[2], {}, {}, {}};
  }
};

void check_arguments(const Tensor& input, const Tensor& linear_weight, const Tensor& bias,
                     const Tensor& target, const Tensor& weight) {
  Head{input, linear_weight, bias}.check(kLinearLossOp);
  const c10::SymInt classes = linear_weight.sym_size(0);
  check_class_vector(kLinearLossOp, "weight", weight, classes, input);

  check_target_dtype(kLinearLossOp, target);
  at::SymDimVector shape(token_shape(input));
  if (target.is_floating_point()) shape.push_back(classes);
  TORCH_CHECK_VALUE(target.sym_sizes() == c10::SymIntArrayRef(shape), kLinearLossOp,
                    ": expected a target of shape ", c10::SymIntArrayRef(shape), " to hold ",
                    target.is_floating_point() ? "probabilities" : "class indices", ", but got ",
                    target.sym_sizes());
  check_same_device(kLinearLossOp, "target", target, input);
}

// Of a matrix of tokens, in float32 or wider.
Tensor loss_of_rows(const Tensor& x, const Tensor& linear_weight, const Tensor& bias,
                    const Tensor& target, const Tensor& weight, const LossOptions& options) {
  const bool soft = target.is_floating_point();
  const Tensor labels = soft ? as_rows(target) : target.to(at::kLong).flatten();
  if (soft || !kernels_cover({x, linear_weight, bias, weight}) || needs_gradient({weight})) {
    const Tensor logits = Head{x, linear_weight, bias}.logits();
    const at::ScalarType wide = c10::promoteTypes(logits.scalar_type(), at::kFloat);
    return aten_cross_entropy(logits.to(wide), labels, as_type(weight, wide), options);
  }
  const OptionalTensor class_weights = if_defined(as_type(weight, at::kFloat));
  if (needs_gradient({x, linear_weight, bias})) {
    return LinearLoss::apply(x, linear_weight, if_defined(bias), labels, class_weights, options);
  }
  return linear_loss_forward({x, linear_weight, if_defined(bias), labels, class_weights}, {},
                             options)
      .loss;
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const OptionalTensor& linear_bias, const OptionalTensor& weight,
                            std::string_view reduction, int64_t ignore_index,
                            double label_smoothing, double z_loss, std::optional<double> softcap,
                            std::optional<at::ScalarType> out_dtype) {
  const LossOptions options =
      LossOptions::parse(kLinearLossOp, reduction, ignore_index, label_smoothing, z_loss, softcap);
  check_arguments(input, linear_weight, or_undefined(linear_bias), target, or_undefined(weight));
  TORCH_CHECK_TYPE(!out_dtype || at::isFloatingType(*out_dtype), kLinearLossOp,
                   ": expected a floating-point out_dtype, but got ", *out_dtype);
  Tensor loss = loss_of_rows(as_rows(input).to(matmul_dtype(input)), linear_weight,
                             or_undefined(linear_bias), target, or_undefined(weight), options);
  if (options.reduction == at::Reduction::None && input.dim() != 2) {
    loss = loss.view_symint(token_shape(input));
  }
  return loss.to(out_dtype.value_or((autocast_enabled(input) ? loss : input).scalar_type()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<linear_cross_entropy>(
      library, kLinearLossOp,
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, "
      "Tensor? weight=None, str reduction=\"mean\", int ignore_index=-100, "
      "float label_smoothing=0.0, float z_loss=0.0, float? softcap=None, "
      "ScalarType? out_dtype=None) -> Tensor");
}

}  // namespace hotops::ops
