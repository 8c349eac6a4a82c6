// The public gated activations, and their fusion with the linear layer that follows.
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/bias_gradient.h"
#include "ops/nn/gated_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

struct Gated : torch::autograd::Function<Gated> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& gate, const OptionalTensor& up,
                        std::string_view activation) {
    context->save_for_backward({gate, or_undefined(up)});
    context->saved_data["activation"] = std::string(activation);
    return gated_forward(gate, or_undefined(up), activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto results = gated_backward(gradients[0], saved[0], saved[1],
                                        context->saved_data["activation"].toStringView(), false);
    return {std::get<0>(results), std::get<1>(results), {}};
  }
};

// The weight's gradient needs the product. Writing it again costs less than keeping it.
struct GatedLinear : torch::autograd::Function<GatedLinear> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& weight, const Tensor& gate,
                        const OptionalTensor& up, const OptionalTensor& bias,
                        std::string_view activation) {
    context->save_for_backward({gate, or_undefined(up), weight});
    context->saved_data["activation"] = std::string(activation);
    context->saved_data["trains_bias"] = bias && bias->requires_grad();
    const Tensor product = gated_forward(gate, or_undefined(up), activation);
    return as_function_output(gate, linear_forward(as_rows(product), weight, or_undefined(bias)));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const WithoutAutocast guard;
    const auto& [gate, up, weight] = std::tie(saved[0], saved[1], saved[2]);
    const Tensor dy = as_rows(gradients[0]);
    const auto [grad_gate, grad_up, product] = gated_backward(
        with_leading_dims_of(gate, gemm(dy, weight)), gate, up,
        context->saved_data["activation"].toStringView(), context->needs_input_grad(0));
    return {product.defined() ? gemm(dy.t(), as_rows(product)) : Tensor(),
            grad_gate,
            grad_up,
            context->saved_data["trains_bias"].toBool() ? bias_gradient(dy, dy.scalar_type())
                                                        : Tensor(),
            {}};
  }
};

bool has_kernel(const Tensor& gate, const Tensor& up) {
  return kernels_cover({gate, up}) &&
         (!up.defined() || (up.scalar_type() == gate.scalar_type() &&
                            up.device() == gate.device() && up.sym_sizes() == gate.sym_sizes()));
}

Tensor gated(const Tensor& gate, const OptionalTensor& up, std::string_view activation) {
  return has_kernel(gate, or_undefined(up)) ? Gated::apply(gate, up, activation)
                                            : aten_gated(gate, or_undefined(up), activation);
}

Tensor swiglu(const Tensor& gate, const OptionalTensor& up) { return gated(gate, up, "silu"); }

Tensor geglu(const Tensor& gate, const OptionalTensor& up, std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "geglu: expected approximate to be 'none' or 'tanh', but got '", approximate, "'");
  return gated(gate, up, approximate == "none" ? "gelu" : "gelu_tanh");
}

Tensor gated_linear(const Tensor& gate, const OptionalTensor& up, const Tensor& weight,
                    const OptionalTensor& optional_bias, std::string_view activation) {
  const Tensor bias = or_undefined(optional_bias);
  const at::ScalarType type = gate.scalar_type();
  const bool has_one_type =
      autocast_enabled(gate) ? matmul_dtype(gate) == type : weight.scalar_type() == type;
  if (!has_kernel(gate, or_undefined(up)) || !kernels_cover({weight, bias}) || !has_one_type ||
      gate.dim() == 0 || weight.dim() != 2 || (bias.defined() && bias.dim() != 1)) {
    return linear_forward(gated(gate, up, activation), weight, or_undefined(optional_bias));
  }
  return GatedLinear::apply(as_saved_operand(weight), gate, up, if_defined(as_type(bias, type)),
                            activation);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<gated>(library, "_gated", "(Tensor gate, Tensor? up, str activation) -> Tensor");
  define_public<swiglu>(library, "swiglu", "(Tensor gate, Tensor? up=None) -> Tensor");
  define_public<geglu>(library, "geglu",
                       "(Tensor gate, Tensor? up=None, str approximate=\"none\") -> Tensor");
  define_public<gated_linear>(
      library, "_gated_linear",
      "(Tensor gate, Tensor? up, Tensor weight, Tensor? bias, str activation) -> Tensor");
}

}  // namespace hotops::ops
