#include "ops/nn/norm_impl.h"

#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "core/nn/norm.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kNormOp = "norm";

// The input as a matrix whose rows are its last `dims` dimensions.
struct Rows {
  Rows(const Tensor& input, int64_t dims, at::ScalarType out_dtype, at::ScalarType residual_dtype,
       const NormParameters& parameters) {
    const at::ScalarType type = input.scalar_type();
    TORCH_CHECK_TYPE(is_norm_pair(type, out_dtype), kNormOp, ": no kernel takes ", type, " to ",
                     out_dtype);
    TORCH_CHECK_TYPE(
        residual_dtype == type || (type == at::kFloat && is_kernel_dtype(residual_dtype)), kNormOp,
        ": no kernel adds ", residual_dtype, " to ", type);
    TORCH_CHECK(dims >= 1 && dims <= input.dim(), kNormOp, ": expected dims from 1 to ",
                input.dim(), ", but got ", dims);
    shape = input.sizes().slice(input.dim() - dims);
    const at::IntArrayRef leading = input.sizes().slice(0, input.dim() - dims);
    count = c10::multiply_integers(leading);
    width = c10::multiply_integers(shape);
    moments_shape.assign(leading.begin(), leading.end());
    moments_shape.push_back(2);
    const auto& [weight, bias] = parameters;
    const at::ScalarType wanted = parameter_type(input, parameters);
    if (weight.defined()) check_tensor(kNormOp, "weight", weight, shape, wanted, input);
    if (bias.defined()) check_tensor(kNormOp, "bias", bias, shape, wanted, input);
    on_kernel = input.is_cuda() && input.numel() > 0 && width <= kMaxRowWidth;
  }

  [[nodiscard]] nn::Norm for_kernel(const Tensor& input, const Tensor& weight,
                                    const NormOptions& options) const {
    const auto offset = static_cast<float>(weight.defined() ? options.weight_offset : 0);
    return {count, width, options.subtract_mean, reading(input), reading(weight), offset};
  }

  at::IntArrayRef shape;
  at::DimVector moments_shape;
  int64_t count;
  int64_t width;
  bool on_kernel;
};

Tensor gain_of(const Tensor& weight, const NormOptions& options) {
  const Tensor wide = as_type(weight, at::kFloat);
  return wide.defined() && options.weight_offset != 0 ? wide + options.weight_offset : wide;
}

Tensor row_mean(const Tensor& values, const NormOptions& options) {
  std::vector<int64_t> last(options.dims);
  std::iota(last.begin(), last.end(), -options.dims);
  return values.mean(at::IntArrayRef(last), /*keepdim=*/true);
}

Tensor inverse_rms(const Tensor& x, const NormOptions& options) {
  return (row_mean(x.square(), options) + options.eps).rsqrt();
}

// The output, the mean and the rstd, of float32 tensors.
std::tuple<Tensor, Tensor, Tensor> aten_norm_forward(const Tensor& x, at::IntArrayRef shape,
                                                     const Tensor& gain, const Tensor& bias,
                                                     const NormOptions& options) {
  if (options.subtract_mean) return at::native_layer_norm(x, shape, gain, bias, options.eps);
  const Tensor scale = inverse_rms(x, options);
  Tensor output = x * scale;
  if (gain.defined()) output.mul_(gain);
  if (bias.defined()) output.add_(bias);
  return {output, at::zeros_like(scale), scale};
}

std::tuple<Tensor, Tensor, Tensor> norm_forward_kernel(
    const Tensor& input, const OptionalTensor& optional_residual,
    const OptionalTensor& optional_weight, const OptionalTensor& optional_bias, int64_t dims,
    bool subtract_mean, double eps, double weight_offset, at::ScalarType out_dtype,
    bool keep_moments) {
  const NormOptions options{dims, subtract_mean, eps, weight_offset};
  const Tensor weight = packed(or_undefined(optional_weight));
  const Tensor bias = packed(or_undefined(optional_bias));
  const Tensor residual = packed(or_undefined(optional_residual));
  const bool adds = residual.defined();
  const Rows rows(input, dims, out_dtype, (adds ? residual : input).scalar_type(), {weight, bias});
  if (adds)
    check_tensor(kNormOp, "residual", residual, input.sizes(), residual.scalar_type(), input);
  const Tensor x = packed(input);
  const Tensor sum = adds ? empty_on(x, x.sizes(), x.scalar_type()) : Tensor();
  if (!rows.on_kernel) {
    const auto [output, mean, rstd] =
        aten_norm_forward((adds ? sum.copy_(x).add_(residual) : x).to(at::kFloat), rows.shape,
                          gain_of(weight, options), as_type(bias, at::kFloat), options);
    const Tensor moments = at::stack({mean, rstd}, -1).view(rows.moments_shape);
    return {output.to(out_dtype), sum, keep_moments ? moments : Tensor()};
  }

  const Tensor output = empty_on(x, x.sizes(), out_dtype);
  const Tensor moments = keep_moments ? empty_on(x, rows.moments_shape, at::kFloat) : Tensor();
  on_gpu(x, [&](auto stream) {
    nn::norm_forward_cuda(
        {rows.for_kernel(x, weight, options), reading(bias), static_cast<float>(eps),
         writing(output), static_cast<nn::RowMoments*>(writing(moments).data), reading(residual),
         writing(sum)},
        stream);
  });
  return {output, sum, moments};
}

// These two take float32 tensors, and can be differentiated.

std::tuple<Tensor, Tensor, Tensor> aten_layer_norm_backward(const Tensor& dy, const Tensor& x,
                                                            const NormParameters& parameters,
                                                            const Tensor& moments, int64_t dims) {
  const auto& [gain, bias] = parameters;
  at::SymDimVector moment_shape(x.sym_sizes().begin(), x.sym_sizes().end());
  std::fill(moment_shape.end() - dims, moment_shape.end(), 1);
  const auto moment = [&](int64_t which) {
    return moments.select(-1, which).contiguous().view_symint(moment_shape);
  };
  // ATen's CPU kernel loses precision on a large mean, so it gets centred rows.
  const Tensor mean = moment(0);
  return at::native_layer_norm_backward_symint(
      dy, (x - mean).contiguous(), x.sym_sizes().slice(x.dim() - dims), at::zeros_like(mean),
      moment(1), gain, bias, {true, gain.defined(), bias.defined()});
}

std::tuple<Tensor, Tensor, Tensor> aten_rms_norm_backward(const Tensor& dy, const Tensor& x,
                                                          const NormParameters& parameters,
                                                          const NormOptions& options) {
  const auto& [gain, bias] = parameters;
  const Tensor scale = inverse_rms(x, options);
  const Tensor normed = x * scale;
  const Tensor weighted = gain.defined() ? dy * gain : dy;
  return {(weighted - normed * row_mean(weighted * normed, options)) * scale,
          gain.defined() ? (dy * normed).sum_to_size_symint(gain.sym_sizes()) : Tensor(),
          bias.defined() ? dy.sum_to_size_symint(bias.sym_sizes()).clone() : Tensor()};
}

NormGradients aten_norm_backward(const Tensor& grad_output, const Tensor& grad_sum,
                                 const Tensor& input, const NormParameters& parameters,
                                 const Tensor& moments, const NormOptions& options,
                                 at::ScalarType residual_dtype) {
  const auto& [weight, bias] = parameters;
  const Tensor dy = grad_output.to(at::kFloat).contiguous();
  const Tensor x = input.to(at::kFloat).contiguous();
  const NormParameters wide{gain_of(weight, options), as_type(bias, at::kFloat)};
  auto [dx, grad_weight, grad_bias] =
      options.subtract_mean ? aten_layer_norm_backward(dy, x, wide, moments, options.dims)
                            : aten_rms_norm_backward(dy, x, wide, options);
  if (grad_sum.defined()) dx = dx + grad_sum.contiguous();
  const auto like = [](const Tensor& gradient, const Tensor& tensor) {
    return tensor.defined() ? gradient.to(tensor.scalar_type()) : Tensor();
  };
  return {like(dx, input), residual_dtype != input.scalar_type() ? dx.to(residual_dtype) : Tensor(),
          like(grad_weight, weight), like(grad_bias, bias)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> norm_backward_kernel(
    const Tensor& grad_output, const OptionalTensor& optional_grad_sum, const Tensor& input,
    const OptionalTensor& optional_weight, const OptionalTensor& optional_bias,
    const Tensor& moments, int64_t dims, bool subtract_mean, double eps, double weight_offset,
    at::ScalarType residual_dtype) {
  const NormOptions options{dims, subtract_mean, eps, weight_offset};
  const Tensor weight = packed(or_undefined(optional_weight));
  const Tensor bias = or_undefined(optional_bias);
  const Tensor grad_sum = packed(or_undefined(optional_grad_sum));
  const Rows rows(input, dims, grad_output.scalar_type(), residual_dtype, {weight, bias});
  check_tensor(kNormOp, "grad_output", grad_output, input.sizes(), grad_output.scalar_type(),
               input);
  check_tensor(kNormOp, "moments", moments, rows.moments_shape, at::kFloat, input);
  if (grad_sum.defined()) {
    check_tensor(kNormOp, "grad_sum", grad_sum, input.sizes(), input.scalar_type(), input);
  }
  const auto as_tuple = [](const NormGradients& all) {
    return std::tuple(all.input, all.residual, all.weight, all.bias);
  };
  if (!rows.on_kernel && input.numel() > 0) {
    return as_tuple(aten_norm_backward(grad_output, grad_sum, input, {weight, bias}, moments,
                                       options, residual_dtype));
  }

  const auto gradient_of = [&](const Tensor& tensor) {
    if (!tensor.defined()) return Tensor();
    return rows.on_kernel ? at::empty(tensor.sizes(), tensor.options())
                          : at::zeros(tensor.sizes(), tensor.options());
  };
  const bool narrows = residual_dtype != input.scalar_type();
  const NormGradients gradients{gradient_of(input),
                                narrows ? empty_on(input, input.sizes(), residual_dtype) : Tensor(),
                                gradient_of(weight), gradient_of(bias)};
  if (rows.on_kernel) {
    const Tensor dy = packed(grad_output);
    const Tensor x = packed(input);
    const Tensor row_moments = packed(moments);
    Workspace workspace(x);
    on_gpu(x, [&](auto stream) {
      nn::norm_backward_cuda(
          {rows.for_kernel(x, weight, options), reading(dy),
           static_cast<const nn::RowMoments*>(row_moments.const_data_ptr()),
           writing(gradients.input), writing(gradients.weight), writing(gradients.bias),
           reading(grad_sum), writing(gradients.residual)},
          workspace.allocator(), stream);
    });
  }
  return as_tuple(gradients);
}

}  // namespace

bool is_norm_pair(at::ScalarType input, at::ScalarType output) {
  return is_kernel_dtype(input) && is_kernel_dtype(output) &&
         (input == output || input == at::kFloat || output == at::kFloat);
}

at::ScalarType parameter_type(const Tensor& input, const NormParameters& parameters) {
  const auto matches = [&](const Tensor& parameter) {
    return !parameter.defined() || parameter.scalar_type() == input.scalar_type();
  };
  return matches(parameters.weight) && matches(parameters.bias) ? input.scalar_type() : at::kFloat;
}

std::tuple<Tensor, Tensor, Tensor> norm_forward(const Tensor& input, const Tensor& residual,
                                                const NormParameters& parameters,
                                                const NormOptions& options,
                                                at::ScalarType out_dtype, bool keep_moments) {
  return call_helper<norm_forward_kernel>(
      "hotops::_norm_forward", input, if_defined(residual), if_defined(parameters.weight),
      if_defined(parameters.bias), options.dims, options.subtract_mean, options.eps,
      options.weight_offset, out_dtype, keep_moments);
}

NormGradients norm_backward(const Tensor& grad_output, const Tensor& grad_sum, const Tensor& input,
                            const NormParameters& parameters, const Tensor& moments,
                            const NormOptions& options, at::ScalarType residual_dtype) {
  if (needs_aten_backward(grad_output) || !kernels_cover({grad_sum})) {
    return aten_norm_backward(grad_output, grad_sum, input, parameters, moments, options,
                              residual_dtype);
  }
  const auto [grad_input, grad_residual, grad_weight, grad_bias] =
      call_helper<norm_backward_kernel>(
          "hotops::_norm_backward", grad_output, if_defined(grad_sum), input,
          if_defined(parameters.weight), if_defined(parameters.bias), moments, options.dims,
          options.subtract_mean, options.eps, options.weight_offset, residual_dtype);
  return {grad_input, grad_residual, grad_weight, grad_bias};
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string options = "int dims, bool subtract_mean, float eps, float weight_offset, ";
  define_helper<norm_forward_kernel>(
      library, "_norm_forward",
      "(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, " + options +
          "ScalarType out_dtype, bool keep_moments) -> (Tensor, Tensor, Tensor)");
  define_helper<norm_backward_kernel>(
      library, "_norm_backward",
      "(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor moments, " +
          options + "ScalarType residual_dtype) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
