#include "ops/nn/activation.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>

#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

bool is_gelu(std::string_view activation) { return activation.starts_with("gelu"); }

const char* gelu_form(std::string_view activation) {
  return activation == "gelu" ? "none" : "tanh";
}

const char* activation_op(std::string_view activation) {
  return is_gelu(activation) ? "gelu" : "_activation";
}

// Results keep the input's memory order, as torch's do, and operands are brought into it.
at::Tensor in_order_of(const at::Tensor& result, const at::Tensor& operand) {
  if (operand.strides() == result.strides() && is_aligned(operand)) return operand;
  return at::empty_like(result).copy_(operand);
}

at::Tensor activation_forward_kernel(const at::Tensor& input, std::string_view activation) {
  check_kernel_dtype(activation_op(activation), "input", input.scalar_type());
  const nn::Activation form = parse_activation(activation);
  at::Tensor output = at::empty_like(input);
  if (input.numel() == 0) return output;
  const at::Tensor x = in_order_of(output, input);
  if (!x.is_cuda()) {
    return is_gelu(activation) ? at::gelu_out(output, x, gelu_form(activation))
                               : output.copy_(aten_activation(x, activation));
  }
  on_gpu(x, [&](auto stream) {
    nn::activation_forward_cuda(reading(x), writing(output), x.numel(), form, stream);
  });
  return output;
}

at::Tensor activation_backward_kernel(const at::Tensor& grad_output, const at::Tensor& input,
                                      std::string_view activation) {
  check_kernel_dtype(activation_op(activation), "input", input.scalar_type());
  check_tensor(activation_op(activation), "grad_output", grad_output, input.sizes(),
               input.scalar_type(), input);
  const nn::Activation form = parse_activation(activation);
  at::Tensor grad_input = at::empty_like(input);
  if (input.numel() == 0) return grad_input;
  const at::Tensor dy = in_order_of(grad_input, grad_output);
  const at::Tensor x = in_order_of(grad_input, input);
  if (!x.is_cuda()) {
    return is_gelu(activation) ? at::gelu_backward_out(grad_input, dy, x, gelu_form(activation))
                               : grad_input.copy_(aten_activation_backward(
                                     dy.to(at::kFloat), x.to(at::kFloat), activation));
  }
  on_gpu(x, [&](auto stream) {
    nn::activation_backward_cuda(reading(dy), reading(x), writing(grad_input), x.numel(), form,
                                 stream);
  });
  return grad_input;
}

struct Activate : torch::autograd::Function<Activate> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            std::string_view activation) {
    context->save_for_backward({input});
    context->saved_data["activation"] = std::string(activation);
    return call_helper<activation_forward_kernel>("hotops::_activation_forward", input, activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor input = context->get_saved_variables()[0];
    const std::string_view activation = context->saved_data["activation"].toStringView();
    if (needs_aten_backward(gradients[0])) {
      return {aten_activation_backward(gradients[0], input, activation), {}};
    }
    return {call_helper<activation_backward_kernel>("hotops::_activation_backward", gradients[0],
                                                    input, activation),
            {}};
  }
};

at::Tensor activate(const at::Tensor& input, std::string_view activation) {
  return kernels_cover({input}) ? Activate::apply(input, activation)
                                : aten_activation(input, activation);
}

at::Tensor gelu(const at::Tensor& input, std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "gelu: expected approximate to be 'none' or 'tanh', but got '", approximate, "'");
  return activate(input, approximate == "none" ? "gelu" : "gelu_tanh");
}

}  // namespace

nn::Activation parse_activation(std::string_view name) {
  if (name == "silu") return nn::Activation::kSilu;
  if (name == "gelu") return nn::Activation::kGelu;
  if (name == "gelu_tanh") return nn::Activation::kGeluTanh;
  TORCH_CHECK_VALUE(
      name == "squared_relu",
      "expected activation to be 'silu', 'gelu', 'gelu_tanh' or 'squared_relu', but got '", name,
      "'");
  return nn::Activation::kSquaredRelu;
}

at::Tensor aten_activation(const at::Tensor& input, std::string_view activation) {
  const nn::Activation form = parse_activation(activation);
  if (form == nn::Activation::kSilu) return at::silu(input);
  if (form != nn::Activation::kSquaredRelu) return at::gelu(input, gelu_form(activation));
  const at::Tensor positive = input.relu();
  return positive * positive;  // CUDA's autocast would make square() return float32.
}

at::Tensor aten_activation_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                    std::string_view activation) {
  const nn::Activation form = parse_activation(activation);
  if (form == nn::Activation::kSquaredRelu) return grad_output * input.relu() * 2;
  if (form != nn::Activation::kSilu)
    return at::gelu_backward(grad_output, input, gelu_form(activation));
  // ATen's own backward op for SiLU can't be differentiated.
  return grad_output * (input.sigmoid() + at::silu(input) * (-input).sigmoid());
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<activate>(library, "_activation", "(Tensor input, str activation) -> Tensor");
  define_public<gelu>(library, "gelu", "(Tensor input, str approximate=\"none\") -> Tensor");
  define_helper<activation_forward_kernel>(library, "_activation_forward",
                                           "(Tensor input, str activation) -> Tensor");
  define_helper<activation_backward_kernel>(
      library, "_activation_backward",
      "(Tensor grad_output, Tensor input, str activation) -> Tensor");
}

}  // namespace hotops::ops
