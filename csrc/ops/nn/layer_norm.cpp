#include "ops/nn/layer_norm.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "core/nn/layer_norm.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

constexpr const char* kOp = "layer_norm";
using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

bool is_kernel_pair(at::ScalarType input, at::ScalarType output) {
  return is_kernel_dtype(input) && is_kernel_dtype(output) &&
         (input == output || input == at::kFloat || output == at::kFloat);
}

at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return !tensor.defined() || tensor.scalar_type() == type ? tensor : tensor.to(type);
}

// The kernels read both parameters in the input's dtype, or both in float32.
at::ScalarType parameter_type(const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& bias) {
  const auto matches = [&](const at::Tensor& parameter) {
    return !parameter.defined() || parameter.scalar_type() == input.scalar_type();
  };
  return matches(weight) && matches(bias) ? input.scalar_type() : at::kFloat;
}

// The input as a matrix whose rows are its last `dims` dimensions.
struct Rows {
  Rows(const at::Tensor& input, int64_t dims, at::ScalarType out_dtype, const at::Tensor& weight,
       const at::Tensor& bias) {
    TORCH_CHECK_TYPE(is_kernel_pair(input.scalar_type(), out_dtype), kOp, ": no kernel takes ",
                     input.scalar_type(), " to ", out_dtype);
    TORCH_CHECK(dims >= 1 && dims <= input.dim(), kOp, ": expected dims from 1 to ", input.dim(),
                ", but got ", dims);
    shape = input.sizes().slice(input.dim() - dims);
    const at::IntArrayRef leading = input.sizes().slice(0, input.dim() - dims);
    count = c10::multiply_integers(leading);
    width = c10::multiply_integers(shape);
    moments_shape.assign(leading.begin(), leading.end());
    moments_shape.push_back(2);
    const at::ScalarType type = parameter_type(input, weight, bias);
    if (weight.defined()) check_tensor(kOp, "weight", weight, shape, type, input);
    if (bias.defined()) check_tensor(kOp, "bias", bias, shape, type, input);
    on_kernel = input.is_cuda() && input.numel() > 0 && width <= kMaxRowWidth;
  }

  at::IntArrayRef shape;
  at::DimVector moments_shape;
  int64_t count;
  int64_t width;
  bool on_kernel;
};

std::tuple<at::Tensor, at::Tensor> forward_kernel(const at::Tensor& input, int64_t dims,
                                                  const OptionalTensor& optional_weight,
                                                  const OptionalTensor& optional_bias, double eps,
                                                  at::ScalarType out_dtype, bool keep_moments) {
  const at::Tensor weight = packed(or_undefined(optional_weight));
  const at::Tensor bias = packed(or_undefined(optional_bias));
  const Rows rows(input, dims, out_dtype, weight, bias);
  const at::Tensor x = packed(input);
  if (!rows.on_kernel) {
    const auto [output, mean, inverse_deviation] = at::native_layer_norm(
        x.to(at::kFloat), rows.shape, as_type(weight, at::kFloat), as_type(bias, at::kFloat), eps);
    const at::Tensor moments = at::stack({mean, inverse_deviation}, -1).view(rows.moments_shape);
    return {output.to(out_dtype), keep_moments ? moments : at::Tensor()};
  }

  const at::Tensor output = empty_on(x, x.sizes(), out_dtype);
  const at::Tensor moments =
      keep_moments ? empty_on(x, rows.moments_shape, at::kFloat) : at::Tensor();
  on_gpu(x, [&](auto stream) {
    nn::layer_norm_forward_cuda({rows.count, rows.width, reading(x), reading(weight), reading(bias),
                                 static_cast<float>(eps), writing(output),
                                 static_cast<nn::RowMoments*>(writing(moments).data)},
                                stream);
  });
  return {output, moments};
}

Gradients aten_backward(const at::Tensor& grad_output, const at::Tensor& input, int64_t dims,
                        const at::Tensor& weight, const at::Tensor& bias,
                        const at::Tensor& moments) {
  at::SymDimVector moment_shape(input.sym_sizes().begin(), input.sym_sizes().end());
  std::fill(moment_shape.end() - dims, moment_shape.end(), 1);
  const auto moment = [&](int64_t which) {
    return moments.select(-1, which).contiguous().view_symint(moment_shape);
  };
  // ATen's CPU kernel loses precision on a large mean, so it gets centred rows.
  const at::Tensor mean = moment(0);
  const auto [grad_input, grad_weight, grad_bias] = at::native_layer_norm_backward_symint(
      grad_output.to(at::kFloat).contiguous(), (input.to(at::kFloat) - mean).contiguous(),
      input.sym_sizes().slice(input.dim() - dims), at::zeros_like(mean), moment(1),
      as_type(weight, at::kFloat), as_type(bias, at::kFloat),
      {true, weight.defined(), bias.defined()});
  const auto like = [](const at::Tensor& gradient, const at::Tensor& tensor) {
    return tensor.defined() ? gradient.to(tensor.scalar_type()) : at::Tensor();
  };
  return {like(grad_input, input), like(grad_weight, weight), like(grad_bias, bias)};
}

Gradients backward_kernel(const at::Tensor& grad_output, const at::Tensor& input, int64_t dims,
                          const OptionalTensor& optional_weight,
                          const OptionalTensor& optional_bias, const at::Tensor& moments) {
  const at::Tensor weight = packed(or_undefined(optional_weight));
  const at::Tensor bias = or_undefined(optional_bias);
  const Rows rows(input, dims, grad_output.scalar_type(), weight, bias);
  check_tensor(kOp, "grad_output", grad_output, input.sizes(), grad_output.scalar_type(), input);
  check_tensor(kOp, "moments", moments, rows.moments_shape, at::kFloat, input);
  if (!rows.on_kernel && input.numel() > 0) {
    return aten_backward(grad_output, input, dims, weight, bias, moments);
  }

  const auto gradient_of = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return at::Tensor();
    return rows.on_kernel ? at::empty(tensor.sizes(), tensor.options())
                          : at::zeros(tensor.sizes(), tensor.options());
  };
  const at::Tensor grad_input = gradient_of(input);
  const at::Tensor grad_weight = gradient_of(weight);
  const at::Tensor grad_bias = gradient_of(bias);
  if (rows.on_kernel) {
    const at::Tensor dy = packed(grad_output);
    const at::Tensor x = packed(input);
    const at::Tensor row_moments = packed(moments);
    Workspace workspace(x);
    on_gpu(x, [&](auto stream) {
      nn::layer_norm_backward_cuda(
          {rows.count, rows.width, reading(dy), reading(x), reading(weight),
           static_cast<const nn::RowMoments*>(row_moments.const_data_ptr()), writing(grad_input),
           writing(grad_weight), writing(grad_bias)},
          workspace.allocator(), stream);
    });
  }
  return {grad_input, grad_weight, grad_bias};
}

constexpr const char* kForward = "hotops::_layer_norm_forward";

struct LayerNorm : torch::autograd::Function<LayerNorm> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& weight, const OptionalTensor& bias, int64_t dims,
                            double eps, at::ScalarType out_dtype) {
    auto [output, moments] =
        call_helper<forward_kernel>(kForward, input, dims, weight, bias, eps, out_dtype, true);
    context->save_for_backward({input, or_undefined(weight), or_undefined(bias), moments});
    context->saved_data["dims"] = dims;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& [input, weight, bias, moments] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const int64_t dims = context->saved_data["dims"].toInt();
    const auto [grad_input, grad_weight, grad_bias] =
        needs_aten_backward(gradients[0])
            ? aten_backward(gradients[0], input, dims, weight, bias, moments)
            : call_helper<backward_kernel>("hotops::_layer_norm_backward", gradients[0], input,
                                           dims, if_defined(weight), if_defined(bias), moments);
    return {grad_input, grad_weight, grad_bias, {}, {}, {}};
  }
};

void check_parameter(const char* name, const at::Tensor& parameter, c10::SymIntArrayRef shape,
                     const at::Tensor& input) {
  if (!parameter.defined()) return;
  TORCH_CHECK(parameter.sym_sizes() == shape, kOp, ": expected ", name, " of normalized_shape ",
              shape, ", but got ", parameter.sym_sizes());
  check_same_device(kOp, name, parameter, input);
}

}  // namespace

at::Tensor layer_norm(const at::Tensor& input, c10::SymIntArrayRef normalized_shape,
                      const OptionalTensor& optional_weight, const OptionalTensor& optional_bias,
                      double eps, std::optional<at::ScalarType> out_dtype) {
  const at::Tensor weight = or_undefined(optional_weight);
  const at::Tensor bias = or_undefined(optional_bias);
  const at::ScalarType type = input.scalar_type();
  const at::ScalarType result_type = out_dtype.value_or(autocast_widens(input) ? at::kFloat : type);
  TORCH_CHECK_TYPE(!out_dtype || at::isFloatingType(result_type), kOp,
                   ": expected a floating-point out_dtype, but got ", result_type);
  if (!kernels_cover({input, weight, bias})) {
    // ATen on a GPU refuses float32 parameters beside 16-bit input.
    const at::ScalarType wide = is_kernel_dtype(type) ? at::kFloat : type;
    return at::layer_norm_symint(input.to(wide), normalized_shape, as_type(weight, wide),
                                 as_type(bias, wide), eps)
        .to(result_type);
  }

  const auto dims = static_cast<int64_t>(normalized_shape.size());
  TORCH_CHECK(dims >= 1 && dims <= input.dim() &&
                  input.sym_sizes().slice(input.dim() - dims) == normalized_shape,
              kOp, ": expected the input's shape to end in a non-empty normalized_shape, ",
              normalized_shape, ", but got ", input.sym_sizes());
  check_parameter("weight", weight, normalized_shape, input);
  check_parameter("bias", bias, normalized_shape, input);

  const auto readable = [&](const at::Tensor& parameter) {
    return if_defined(as_type(parameter, parameter_type(input, weight, bias)));
  };
  const at::ScalarType kernel_type = is_kernel_pair(type, result_type) ? result_type : at::kFloat;
  const at::Tensor output =
      needs_gradient({input, weight, bias})
          ? LayerNorm::apply(input, readable(weight), readable(bias), dims, eps, kernel_type)
          : std::get<0>(call_helper<forward_kernel>(kForward, input, dims, readable(weight),
                                                    readable(bias), eps, kernel_type, false));
  return as_type(output, result_type);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<layer_norm>(
      library, kOp,
      "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, ScalarType? out_dtype=None) -> Tensor");
  define_helper<forward_kernel>(
      library, "_layer_norm_forward",
      "(Tensor input, int dims, Tensor? weight, Tensor? bias, float eps, ScalarType out_dtype, "
      "bool keep_moments) -> (Tensor, Tensor)");
  define_helper<backward_kernel>(
      library, "_layer_norm_backward",
      "(Tensor grad_output, Tensor input, int dims, Tensor? weight, Tensor? bias, Tensor moments) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
