// The switch of the FP8 weight cache, and the quantisers inside a fused FP8 layer, so that tests
// can compare their bytes with torch's.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "ops/nn/fp8_transposes.h"
#include "ops/nn/fp8_weight_cache.h"

namespace hotops::bindings {
namespace {

using at::Tensor;
using ops::Fp8Matrix;
using ops::OptionalTensor;
using ops::or_undefined;

// These two end with the unquantised result, if it is asked for.

auto fp8_rms_norm(const Tensor& input, const OptionalTensor& residual, const Tensor& weight,
                  double eps, double offset, bool keeps_output) {
  Tensor output;
  const auto results =
      ops::quantized_norm(input, or_undefined(residual), {weight, {}}, {1, false, eps, offset},
                          input.scalar_type(), true, keeps_output ? &output : nullptr);
  return std::tuple_cat(results, std::tuple(output));
}

auto fp8_gated(const Tensor& gate, const OptionalTensor& up, std::string_view activation,
               bool keeps_product) {
  Tensor product;
  const auto results = ops::quantized_gated(gate, or_undefined(up), activation, !keeps_product,
                                            keeps_product ? &product : nullptr);
  return std::tuple(results.first, results.second, product);
}

auto fp8_gated_backward(const Tensor& grad_output, const Tensor& gate, const OptionalTensor& up,
                        std::string_view activation, bool recompute) {
  return ops::gated_backward_with_fp8(grad_output, gate, or_undefined(up), activation, recompute);
}

}  // namespace

void bind_fp8(pybind11::module_& parent) {
  // The cache's lock may be held by a thread that is waiting for the GIL.
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  parent.def("set_fp8_weight_cache", ops::set_fp8_weight_cache, without_gil);
  parent.def("clear_fp8_weight_cache", ops::clear_fp8_weight_cache, without_gil);
  pybind11::module_ module = parent.def_submodule("fp8");
  pybind11::class_<Fp8Matrix>(module, "Matrix")
      .def_readonly("values", &Fp8Matrix::values)
      .def_readonly("scales", &Fp8Matrix::scales);
  module.def("joined",
             [](const std::vector<Tensor>& parts) { return ops::quantize_joined(parts); });
  module.def("weight", [](const Tensor& weight) { return ops::fp8_weight(weight.tensor_data()); });
  module.def("rms_norm", torch::wrap_pybind_function(fp8_rms_norm));
  module.def("gated", torch::wrap_pybind_function(fp8_gated));
  module.def("gated_backward", torch::wrap_pybind_function(ops::quantized_gated_backward));
  module.def("gated_backward_with_fp8", torch::wrap_pybind_function(fp8_gated_backward));
  module.def("transposed",
             [](const std::vector<Fp8Matrix>& parts) { return ops::fp8_transposed(parts); });
  module.def("transposed_pair", torch::wrap_pybind_function(ops::fp8_transposed_pair));
}

}  // namespace hotops::bindings
