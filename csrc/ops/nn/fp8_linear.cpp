// A linear layer in FP8, as an op that a compiler can trace. Quantising the input is a helper op of
// its own, so that the compiler does it once for layers that share an input.
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/bias_gradient.h"
#include "ops/nn/fp8_matmuls.h"
#include "ops/nn/fp8_weight_cache.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kFp8LinearOp = "_fp8_linear";

// GPT-2 stores its weights transposed. The ops take them as stored, since a compiler's view of a
// parameter would not lead back to it, and its FP8 copy would be dropped.
Tensor outputs_by_inputs(const Tensor& stored, bool transposed) {
  return transposed && stored.dim() == 2 ? stored.t() : stored;
}

Tensor without_padding(const Tensor& matrix, int64_t rows, int64_t columns) {
  if (matrix.size(0) == rows && matrix.size(1) == columns) return matrix.contiguous();
  return matrix.narrow(0, 0, rows).narrow(1, 0, columns).clone(at::MemoryFormat::Contiguous);
}

void check_fp8_matrix(const char* name, const Tensor& matrix) {
  check_kernel_dtype(kFp8LinearOp, name, matrix.scalar_type());
  TORCH_CHECK(matrix.dim() == 2 && matrix.numel() > 0, kFp8LinearOp, ": expected ", name,
              " to be a matrix that isn't empty, but got shape ", matrix.sizes());
}

Fp8Matrix checked_fp8_input(const Tensor& values, const Tensor& scales, int64_t tokens,
                            const Tensor& weight) {
  const int64_t width = weight.size(1) + fp8_padding(weight.size(1));
  check_tensor(kFp8LinearOp, "values", values, {tokens, width}, at::kByte, weight);
  check_tensor(kFp8LinearOp, "scales", scales, {tokens}, at::kFloat, weight);
  return {packed(values), packed(scales)};
}

std::tuple<Tensor, Tensor> fp8_quantize_kernel(const Tensor& input) {
  check_fp8_matrix("input", input);
  const auto [values, scales] = quantize_joined(padded_for_fp8(input, 1));
  return {values, scales};
}

Tensor fp8_linear_forward_kernel(const Tensor& values, const Tensor& scales, const Tensor& stored,
                                 const OptionalTensor& bias, at::ScalarType type, bool transposed) {
  const WithoutAutocast guard;
  const Tensor weight = outputs_by_inputs(stored, transposed);
  check_fp8_matrix("weight", weight);
  check_kernel_dtype(kFp8LinearOp, "dtype", type);
  if (bias) check_tensor(kFp8LinearOp, "bias", *bias, {weight.size(0)}, type, weight);
  const int64_t tokens = scales.numel();
  const Fp8Matrix x = checked_fp8_input(values, scales, tokens, weight);
  cache_fp8_weight(stored);
  const Fp8Matrix w = fp8_weight(weight);
  const Tensor out = empty_on(weight, {tokens, w.values.size(0)}, type);
  fp8_forward_into(out, x, w, padded_for_fp8(or_undefined(bias), 1));
  return without_padding(out, tokens, weight.size(0));
}

// The input's gradient if it is asked for, and the weight's, as outputs by inputs, if the input is
// given.
std::tuple<Tensor, Tensor> fp8_linear_backward_kernel(const Tensor& grad_output,
                                                      const OptionalTensor& values,
                                                      const OptionalTensor& scales,
                                                      const Tensor& stored, bool trains_input,
                                                      bool transposed) {
  const WithoutAutocast guard;
  const Tensor weight = outputs_by_inputs(stored, transposed);
  check_fp8_matrix("weight", weight);
  check_fp8_matrix("grad_output", grad_output);
  const int64_t tokens = grad_output.size(0);
  const at::ScalarType type = grad_output.scalar_type();
  check_tensor(kFp8LinearOp, "grad_output", grad_output, {tokens, weight.size(0)}, type, weight);
  const Fp8Matrix dy = quantize_joined(padded_for_fp8(grad_output, 1));
  Tensor grad_input;
  Tensor grad_weight;
  if (values && scales) {
    const Fp8WeightGradients gradients(dy, checked_fp8_input(*values, *scales, tokens, weight));
    grad_weight = without_padding(
        gradients.of(0, dy.values.size(1), weight.scalar_type(), /*is_column_major=*/false),
        weight.size(0), weight.size(1));
  }
  if (trains_input) {
    const Fp8Matrix w = fp8_weight(weight);
    grad_input = without_padding(fp8_input_gradient(dy, {&w, 1}, type), tokens, weight.size(1));
  }
  return {grad_input, grad_weight};
}

struct Fp8Linear : torch::autograd::Function<Fp8Linear> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, bool transposed) {
    const auto [values, scales] =
        call_helper<fp8_quantize_kernel>("hotops::_fp8_quantize", as_rows(input));
    const bool keeps_input = weight.requires_grad();
    context->save_for_backward(
        {weight, keeps_input ? values : Tensor(), keeps_input ? scales : Tensor()});
    context->saved_data["trains_bias"] = bias && bias->requires_grad();
    context->saved_data["transposed"] = transposed;
    return as_function_output(input, call_helper<fp8_linear_forward_kernel>(
                                         "hotops::_fp8_linear_forward", values, scales, weight,
                                         bias, input.scalar_type(), transposed));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const WithoutAutocast guard;
    const bool transposed = context->saved_data["transposed"].toBool();
    const Fp8Matrix x = context->needs_input_grad(1) ? Fp8Matrix{saved[1], saved[2]} : Fp8Matrix();
    const Tensor dy = as_rows(gradients[0]);
    const at::ScalarType type = dy.scalar_type();
    Tensor grad_input;
    Tensor grad_weight;
    if (needs_aten_backward(dy)) {
      const Tensor weight = outputs_by_inputs(saved[0], transposed);
      grad_input = gemm(dy, weight.to(type));
      if (x.defined()) {
        const Tensor rows = x.dequantized(type).narrow(1, 0, weight.size(1)).contiguous();
        const Tensor input = as_node_input(with_leading_dims_of(gradients[0], rows), 0);
        grad_weight = gemm(dy.t(), as_rows(input)).to(weight.scalar_type());
      }
    } else {
      std::tie(grad_input, grad_weight) = call_helper<fp8_linear_backward_kernel>(
          "hotops::_fp8_linear_backward", dy, if_defined(x.values), if_defined(x.scales), saved[0],
          context->needs_input_grad(0), transposed);
    }
    return {grad_input.defined() ? with_leading_dims_of(gradients[0], grad_input) : Tensor(),
            outputs_by_inputs(grad_weight, transposed && grad_weight.defined()),
            context->saved_data["trains_bias"].toBool() ? bias_gradient(dy, type) : Tensor(),
            Tensor()};
  }
};

Tensor fp8_linear(const Tensor& input, const Tensor& stored, const OptionalTensor& optional_bias,
                  bool transposed) {
  const Tensor weight = outputs_by_inputs(stored, transposed);
  const Tensor bias = or_undefined(optional_bias);
  const at::ScalarType type = matmul_dtype(input);
  const auto goes_with_input = [&](const Tensor& tensor) {
    return matmul_dtype(tensor) == type && tensor.device() == input.device();
  };
  // ATen takes what no kernel covers, and raises torch's errors.
  if (!kernels_cover({input, weight, bias}) || input.dim() == 0 || weight.dim() != 2 ||
      input.sym_size(-1) != weight.sym_size(1) || input.sym_numel() == 0 ||
      weight.sym_numel() == 0 || !goes_with_input(weight) ||
      (bias.defined() &&
       (bias.dim() != 1 || bias.sym_size(0) != weight.sym_size(0) || !goes_with_input(bias)))) {
    return linear_forward(input, weight, bias);
  }
  // As in torch's linear layer, the saved weight keeps its values after `weight.data = ...`.
  return Fp8Linear::apply(as_type(input, type),
                          at::GradMode::is_enabled() ? stored.alias() : stored,
                          if_defined(as_type(bias, type)), transposed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<fp8_linear>(
      library, "_fp8_linear",
      "(Tensor input, Tensor weight, Tensor? bias, bool transposed=False) -> Tensor");
  define_helper<fp8_quantize_kernel>(library, "_fp8_quantize",
                                     "(Tensor input) -> (Tensor, Tensor)");
  define_helper<fp8_linear_forward_kernel>(library, "_fp8_linear_forward",
                                           "(Tensor values, Tensor scales, Tensor weight, Tensor? "
                                           "bias, ScalarType dtype, bool transposed) -> Tensor");
  define_helper<fp8_linear_backward_kernel>(library, "_fp8_linear_backward",
                                            "(Tensor grad_output, Tensor? values, Tensor? scales, "
                                            "Tensor weight, bool trains_input, bool transposed) -> "
                                            "(Tensor, Tensor)");
}

}  // namespace hotops::ops
