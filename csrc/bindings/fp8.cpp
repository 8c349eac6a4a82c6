// The quantisers inside a fused FP8 layer, so that tests can compare their bytes with torch's.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "ops/nn/fp8_rows.h"

namespace hotops::bindings {
namespace {

using at::Tensor;
using ops::Fp8Matrix;
using ops::OptionalTensor;
using ops::or_undefined;

std::tuple<Fp8Matrix, Tensor, Tensor> fp8_rms_norm(const Tensor& input,
                                                   const OptionalTensor& residual,
                                                   const Tensor& weight, double eps,
                                                   double offset) {
  return ops::quantized_norm(input, or_undefined(residual), {weight, {}}, {1, false, eps, offset},
                             input.scalar_type(), true);
}

std::pair<Fp8Matrix, Fp8Matrix> fp8_gated(const Tensor& gate, const OptionalTensor& up,
                                          std::string_view activation) {
  return ops::quantized_gated(gate, or_undefined(up), activation, true);
}

}  // namespace

void bind_fp8(pybind11::module_& parent) {
  pybind11::module_ module = parent.def_submodule("fp8");
  pybind11::class_<Fp8Matrix>(module, "Matrix")
      .def_readonly("values", &Fp8Matrix::values)
      .def_readonly("scales", &Fp8Matrix::scales);
  module.def("joined",
             [](const std::vector<Tensor>& parts) { return ops::quantize_joined(parts); });
  module.def("stacked",
             [](const std::vector<Tensor>& parts) { return ops::quantize_stacked(parts); });
  module.def("rms_norm", torch::wrap_pybind_function(fp8_rms_norm));
  module.def("gated", torch::wrap_pybind_function(fp8_gated));
  module.def("gated_backward", torch::wrap_pybind_function(ops::quantized_gated_backward));
  module.def("transposed", torch::wrap_pybind_function(ops::fp8_transposed));
  module.def("transposed_pair", torch::wrap_pybind_function(ops::fp8_transposed_pair));
}

}  // namespace hotops::bindings
