#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "core/nn/activation.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

constexpr const char* kGeluOp = "gelu";

nn::Activation parse_form(std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh", kGeluOp,
              ": expected approximate to be 'none' or 'tanh', but got '", approximate, "'");
  return approximate == "none" ? nn::Activation::kGelu : nn::Activation::kGeluTanh;
}

// Results keep the input's memory order, as torch's do, and operands are brought into it.
at::Tensor in_order_of(const at::Tensor& result, const at::Tensor& operand) {
  if (operand.strides() == result.strides() && is_aligned(operand)) return operand;
  return at::empty_like(result).copy_(operand);
}

at::Tensor gelu_forward_kernel(const at::Tensor& input, std::string_view approximate) {
  check_kernel_dtype(kGeluOp, "input", input.scalar_type());
  const nn::Activation form = parse_form(approximate);
  at::Tensor output = at::empty_like(input);
  if (input.numel() == 0) return output;
  const at::Tensor x = in_order_of(output, input);
  if (!x.is_cuda()) return at::gelu_out(output, x, approximate);
  on_gpu(x, [&](auto stream) {
    nn::activation_forward_cuda(reading(x), writing(output), x.numel(), form, stream);
  });
  return output;
}

at::Tensor gelu_backward_kernel(const at::Tensor& grad_output, const at::Tensor& input,
                                std::string_view approximate) {
  check_kernel_dtype(kGeluOp, "input", input.scalar_type());
  check_tensor(kGeluOp, "grad_output", grad_output, input.sizes(), input.scalar_type(), input);
  const nn::Activation form = parse_form(approximate);
  at::Tensor grad_input = at::empty_like(input);
  if (input.numel() == 0) return grad_input;
  const at::Tensor dy = in_order_of(grad_input, grad_output);
  const at::Tensor x = in_order_of(grad_input, input);
  if (!x.is_cuda()) return at::gelu_backward_out(grad_input, dy, x, approximate);
  on_gpu(x, [&](auto stream) {
    nn::activation_backward_cuda(reading(dy), reading(x), writing(grad_input), x.numel(), form,
                                 stream);
  });
  return grad_input;
}

struct Gelu : torch::autograd::Function<Gelu> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            std::string_view approximate) {
    context->save_for_backward({input});
    context->saved_data["approximate"] = std::string(approximate);
    return call_helper<gelu_forward_kernel>("hotops::_gelu_forward", input, approximate);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor input = context->get_saved_variables()[0];
    const std::string_view approximate = context->saved_data["approximate"].toStringView();
    if (needs_aten_backward(gradients[0])) {
      return {at::gelu_backward(gradients[0], input, approximate), {}};
    }
    return {call_helper<gelu_backward_kernel>("hotops::_gelu_backward", gradients[0], input,
                                              approximate),
            {}};
  }
};

at::Tensor gelu(const at::Tensor& input, std::string_view approximate) {
  parse_form(approximate);
  return kernels_cover({input}) ? Gelu::apply(input, approximate) : at::gelu(input, approximate);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<gelu>(library, kGeluOp, "(Tensor input, str approximate=\"none\") -> Tensor");
  define_helper<gelu_forward_kernel>(library, "_gelu_forward",
                                     "(Tensor input, str approximate) -> Tensor");
  define_helper<gelu_backward_kernel>(
      library, "_gelu_backward", "(Tensor grad_output, Tensor input, str approximate) -> Tensor");
}

}  // namespace hotops::ops
