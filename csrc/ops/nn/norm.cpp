// The public norms: torch's arguments and dtypes, and autograd.
#include "ops/nn/norm.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include <limits>

#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/common/saved_output.h"
#include "ops/nn/norm_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using NormedAndSum = std::tuple<Tensor, Tensor>;

// With a residual, the second output is the sum. Without one, a norm with `returns_input` returns
// its input there. Either way the backward kernel adds that output's gradient.
struct Norm : torch::autograd::Function<Norm> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& input,
                               const OptionalTensor& residual, const OptionalTensor& weight,
                               const OptionalTensor& bias, const NormOptions& options,
                               at::ScalarType out_dtype, bool returns_input) {
    const NormParameters parameters{or_undefined(weight), or_undefined(bias)};
    auto [output, sum, moments] =
        norm_forward(input, or_undefined(residual), parameters, options, out_dtype, true);
    context->save_for_backward(
        {residual ? sum : input, parameters.weight, parameters.bias, moments});
    SavedOutputGuard::watch(context, sum);
    context->saved_data["dims"] = options.dims;
    context->saved_data["subtract_mean"] = options.subtract_mean;
    context->saved_data["eps"] = options.eps;
    context->saved_data["offset"] = options.weight_offset;
    if (residual) context->saved_data["residual"] = residual->scalar_type();
    if (!residual && !returns_input) return {output};
    context->set_materialize_grads(false);
    return {output, residual ? sum : input};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& data = context->saved_data;
    const bool adds = data.count("residual") != 0;
    const Tensor grad_sum = gradients.size() == 2 ? gradients[1] : Tensor();
    // Autograd casts a gradient to its input's dtype.
    if (!gradients[0].defined()) return {grad_sum, adds ? grad_sum : Tensor(), {}, {}, {}, {}, {}};

    const variable_list saved = context->get_saved_variables();
    const auto& [input, weight, bias, moments] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const NormOptions options{data["dims"].toInt(), data["subtract_mean"].toBool(),
                              data["eps"].toDouble(), data["offset"].toDouble()};
    NormGradients result =
        norm_backward(gradients[0], grad_sum, input, {weight, bias}, moments, options,
                      adds ? data["residual"].toScalarType() : input.scalar_type());
    if (adds && !result.residual.defined()) result.residual = result.input;
    return {result.input, result.residual, result.weight, result.bias, {}, {}, {}};
  }
};

// Autocast leaves the RMS norm of torch 2.11 alone, but not that of every version.
bool autocast_widens_rms_norm() {
  static const bool widens = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("aten::rms_norm", "")
                                 .hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  return widens;
}

// A public op's arguments, but for what it normalises.
struct Call {
  const char* op;
  c10::SymIntArrayRef shape;
  NormParameters parameters;
  bool subtract_mean;
  std::optional<double> eps;
  double weight_offset;
  std::optional<at::ScalarType> out_dtype;
  bool returns_input = false;

  // `residual` may be undefined; otherwise the kernels must be able to add it.
  [[nodiscard]] NormedAndSum run(const Tensor& input, const Tensor& residual = {}) const {
    const auto& [weight, bias] = parameters;
    const at::ScalarType type = input.scalar_type();
    const bool widens = autocast_widens(input) && (subtract_mean || autocast_widens_rms_norm());
    const at::ScalarType result_type = out_dtype.value_or(widens ? at::kFloat : type);
    TORCH_CHECK_TYPE(!out_dtype || at::isFloatingType(result_type), op,
                     ": expected a floating-point out_dtype, but got ", result_type);
    if (!kernels_cover({input, weight, bias})) return {in_aten(input).to(result_type), {}};

    const auto dims = static_cast<int64_t>(shape.size());
    TORCH_CHECK(
        dims >= 1 && dims <= input.dim() && input.sym_sizes().slice(input.dim() - dims) == shape,
        op, ": expected the input's shape to end in a non-empty normalized_shape, ", shape,
        ", but got ", input.sym_sizes());
    const NormParameters readable{checked("weight", weight, input), checked("bias", bias, input)};
    const NormOptions options{dims, subtract_mean,
                              eps.value_or(std::numeric_limits<float>::epsilon()), weight_offset};
    const at::ScalarType kernel_type = is_norm_pair(type, result_type) ? result_type : at::kFloat;
    if (!needs_gradient({input, residual, weight, bias})) {
      const auto results = norm_forward(input, residual, readable, options, kernel_type, false);
      return {as_type(std::get<0>(results), result_type), std::get<1>(results)};
    }
    const SavedOutputGuard without_leak;
    const variable_list results =
        Norm::apply(input, if_defined(residual), if_defined(readable.weight),
                    if_defined(readable.bias), options, kernel_type, returns_input);
    return {as_type(results[0], result_type), results.size() == 2 ? results[1] : Tensor()};
  }

  [[nodiscard]] NormedAndSum run_on_sum(const Tensor& x, const Tensor& residual) const {
    if (kernels_cover({x, residual, parameters.weight, parameters.bias}) &&
        x.device() == residual.device() && x.sym_sizes() == residual.sym_sizes() &&
        is_norm_pair(x.scalar_type(), residual.scalar_type())) {
      return x.scalar_type() == at::kFloat ? run(x, residual) : run(residual, x);
    }
    const Tensor sum = x + residual;
    return {std::get<0>(run(sum)), sum};
  }

  [[nodiscard]] Tensor in_aten(const Tensor& input) const {
    // ATen on a GPU refuses float32 parameters beside 16-bit input.
    const at::ScalarType type = input.scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(!at::isIntegralType(type, /*includeBool=*/true), op,
                                ": expected a floating-point input, but got ", type);
    const at::ScalarType wide = is_kernel_dtype(type) ? at::kFloat : type;
    const Tensor weight = as_type(parameters.weight, wide);
    if (subtract_mean) {
      return at::layer_norm_symint(input.to(wide), shape, weight, as_type(parameters.bias, wide),
                                   eps.value_or(0));
    }
    const bool shifts = weight.defined() && weight_offset != 0;
    return at::rms_norm_symint(input.to(wide), shape,
                               if_defined(shifts ? weight + weight_offset : weight), eps);
  }

  [[nodiscard]] Tensor checked(const char* name, const Tensor& parameter,
                               const Tensor& input) const {
    if (!parameter.defined()) return parameter;
    TORCH_CHECK(parameter.sym_sizes() == shape, op, ": expected ", name, " of normalized_shape ",
                shape, ", but got ", parameter.sym_sizes());
    check_same_device(op, name, parameter, input);
    return as_type(parameter, parameter_type(input, parameters));
  }
};

NormedAndSum add_layer_norm(const Tensor& x, const Tensor& residual, c10::SymIntArrayRef shape,
                            const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                            std::optional<at::ScalarType> out_dtype) {
  const NormParameters parameters{or_undefined(weight), or_undefined(bias)};
  return Call{"add_layer_norm", shape, parameters, true, eps, 0, out_dtype}.run_on_sum(x, residual);
}

NormedAndSum add_rms_norm(const Tensor& x, const Tensor& residual, c10::SymIntArrayRef shape,
                          const OptionalTensor& weight, std::optional<double> eps,
                          double weight_offset, std::optional<at::ScalarType> out_dtype) {
  const NormParameters parameters{or_undefined(weight), {}};
  return Call{"add_rms_norm", shape, parameters, false, eps, weight_offset, out_dtype}.run_on_sum(
      x, residual);
}

// Either norm, and a view of the input for the residual connection around it.
// Returns the norm and the input, for a residual connection that forks off before the norm.
NormedAndSum forking_norm(const Tensor& input, c10::SymIntArrayRef shape,
                          const OptionalTensor& weight, const OptionalTensor& bias,
                          bool subtract_mean, double eps, double weight_offset,
                          std::optional<at::ScalarType> out_dtype) {
  constexpr const char* kOp = "_forking_norm";
  TORCH_CHECK_VALUE(subtract_mean ? weight_offset == 0 : !bias, kOp,
                    ": a layer norm has no weight_offset, and an RMS norm no bias");
  const NormParameters parameters{or_undefined(weight), or_undefined(bias)};
  const auto [normed, same] =
      Call{kOp, shape, parameters, subtract_mean, eps, weight_offset, out_dtype, true}.run(input);
  return {normed, same.defined() ? same : input.alias()};
}

}  // namespace

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                  const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  std::optional<at::ScalarType> out_dtype) {
  const NormParameters parameters{or_undefined(weight), or_undefined(bias)};
  return std::get<0>(
      Call{"layer_norm", normalized_shape, parameters, true, eps, 0, out_dtype}.run(input));
}

Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                const OptionalTensor& weight, std::optional<double> eps, double weight_offset,
                std::optional<at::ScalarType> out_dtype) {
  const NormParameters parameters{or_undefined(weight), {}};
  return std::get<0>(
      Call{"rms_norm", normalized_shape, parameters, false, eps, weight_offset, out_dtype}.run(
          input));
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const auto signatures = [](const std::string& own) {
    const std::string rest = ", SymInt[] normalized_shape, Tensor? weight=None, " + own +
                             ", ScalarType? out_dtype=None)";
    return std::pair("(Tensor input" + rest + " -> Tensor",
                     "(Tensor x, Tensor residual" + rest + " -> (Tensor, Tensor)");
  };
  const auto [layer, add_layer] = signatures("Tensor? bias=None, float eps=1e-05");
  define_public<layer_norm>(library, "layer_norm", layer);
  define_public<add_layer_norm>(library, "add_layer_norm", add_layer);
  const auto [rms, add_rms] = signatures("float? eps=None, float weight_offset=0.0");
  define_public<rms_norm>(library, "rms_norm", rms);
  define_public<add_rms_norm>(library, "add_rms_norm", add_rms);
  define_public<forking_norm>(
      library, "_forking_norm",
      "(Tensor(a) input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, bool "
      "subtract_mean, "
      "float eps, float weight_offset, ScalarType? out_dtype) -> (Tensor, Tensor(a))");
  // Functionalization refuses an op of ours that returns a view, so it gets the op's steps.
  library.impl("_forking_norm",
               torch::dispatch(c10::DispatchKey::Functionalize, TORCH_FN(forking_norm)));
}

}  // namespace hotops::ops
