#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "ops/nn/norm.h"

namespace hotops::bindings {
namespace {

at::Tensor layer_norm(const at::Tensor& input, const std::vector<int64_t>& normalized_shape,
                      const ops::OptionalTensor& weight, const ops::OptionalTensor& bias,
                      double eps, std::optional<at::ScalarType> out_dtype) {
  return ops::layer_norm(input, c10::fromIntArrayRefSlow(normalized_shape), weight, bias, eps,
                         out_dtype);
}

}  // namespace

void bind_nn(pybind11::module_& module) {
  // torch.ops parses its arguments generically, which takes longer than a small layer norm runs.
  module.def("layer_norm", torch::wrap_pybind_function_no_gil(layer_norm));
}

}  // namespace hotops::bindings
