#include "ops/nn/head.h"

#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/nn/cross_entropy_impl.h"

namespace hotops::ops {

void Head::check(const char* op, const HeadNames& names) const {
  TORCH_CHECK(input.dim() >= 1 && weight.dim() == 2 && weight.sym_size(0) >= 1 &&
                  input.sym_size(-1) == weight.sym_size(1),
              op, ": expected ", names.input, " of shape [..., features] and ", names.weight,
              " of shape [classes, features], but got ", input.sym_sizes(), " and ",
              weight.sym_sizes());
  TORCH_CHECK_TYPE(input.is_floating_point() && weight.is_floating_point(), op,
                   ": expected a floating-point ", names.input, " and ", names.weight, ", but got ",
                   input.scalar_type(), " and ", weight.scalar_type());
  check_same_device(op, names.weight, weight, input);
  check_class_vector(op, names.bias, bias, weight.sym_size(0), input);
}

void Head::check_operands(const char* op, WantedGradients wanted, const HeadNames& names) const {
  TORCH_CHECK(input.dim() == 2 && weight.dim() == 2 && weight.size(0) >= 1 &&
                  weight.size(0) <= kMaxRowWidth,
              op, ": expected two matrices and from 1 to ", kMaxRowWidth, " classes, but got ",
              input.sizes(), " and ", weight.sizes());
  const int64_t classes = weight.size(0);
  check_kernel_dtype(op, names.input, input.scalar_type());
  check_kernel_dtype(op, names.weight, weight.scalar_type());
  check_tensor(op, names.weight, weight, {classes, input.size(1)}, weight.scalar_type(), input);
  if (bias.defined()) {
    check_kernel_dtype(op, names.bias, bias.scalar_type());
    check_tensor(op, names.bias, bias, {classes}, bias.scalar_type(), input);
  }
  TORCH_CHECK(bias.defined() || !wanted[2], op, ": the gradient of an absent ", names.bias,
              " was asked for");
}

at::Tensor Head::logits() const {
  const at::ScalarType type = input.scalar_type();
  return linear_forward(input, weight.to(type), as_type(bias, type));
}

void check_class_vector(const char* op, const char* name, const at::Tensor& vector,
                        const c10::SymInt& classes, const at::Tensor& input) {
  if (!vector.defined()) return;
  TORCH_CHECK(vector.dim() == 1 && vector.sym_size(0) == classes, op, ": expected a ", name,
              " for each of ", classes, " classes, but got shape ", vector.sym_sizes());
  check_same_device(op, name, vector, input);
}

void save_wanted(AutogradContext* context, WantedGradients wanted) {
  context->saved_data["input"] = wanted[0];
  context->saved_data["weight"] = wanted[1];
  context->saved_data["bias"] = wanted[2];
}

WantedGradients saved_wanted(AutogradContext* context) {
  auto& data = context->saved_data;
  return {data["input"].toBool(), data["weight"].toBool(), data["bias"].toBool()};
}

LinearGradients times_upstream(LinearGradients gradients, const at::Tensor& upstream) {
  for (at::Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    const at::Tensor matrix = as_rows(gradient);
    const at::Tensor scaled =
        cross_entropy_rescaled(matrix, upstream.new_ones_symint({matrix.sym_size(0)}), upstream);
    gradient = gradient.dim() == 1 ? scaled.squeeze(0) : scaled;
  }
  return gradients;
}

}  // namespace hotops::ops
