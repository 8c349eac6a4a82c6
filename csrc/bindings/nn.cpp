// torch.ops parses its arguments generically, which takes longer than a small kernel runs. These
// functions take the same arguments, all by position, and parse them in a tenth of the time.
#include <ATen/core/dispatch/Dispatcher.h>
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

// The C++ type that pybind11 makes for an op's argument, and the way from it to the argument.
template <class Argument>
struct Parsed {
  using Type = Argument;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): pybind11 owns it during the call.
  static Argument get(Type value) { return value; }
};

template <>
struct Parsed<c10::SymIntArrayRef> {
  using Type = const std::vector<int64_t>&;
  static c10::SymIntArrayRef get(Type sizes) { return c10::fromIntArrayRefSlow(sizes); }
};

// The call still goes through the dispatcher. `Arguments` must be those of the op's kernel.
template <class Result, class... Arguments>
void bind_op(pybind11::module_& module, const char* name) {
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow(("hotops::" + std::string(name)).c_str(), "")
                      .typed<Result(Arguments...)>();
  module.def(name, torch::wrap_pybind_function_no_gil(
                       [op](typename Parsed<Arguments>::Type... arguments) -> Result {
                         return op.call(Parsed<Arguments>::get(arguments)...);
                       }));
}

}  // namespace

void bind_nn(pybind11::module_& module) {
  module.def("layer_norm", torch::wrap_pybind_function_no_gil(layer_norm));

  using In = const at::Tensor&;
  using Optional = const ops::OptionalTensor&;
  using Shape = c10::SymIntArrayRef;
  using Eps = std::optional<double>;
  using Type = std::optional<at::ScalarType>;
  using Two = std::tuple<at::Tensor, at::Tensor>;
  bind_op<at::Tensor, In, Shape, Optional, Eps, double, Type>(module, "rms_norm");
  bind_op<Two, In, In, Shape, Optional, Eps, double, Type>(module, "add_rms_norm");
  bind_op<Two, In, In, Shape, Optional, Optional, double, Type>(module, "add_layer_norm");
  bind_op<Two, In, Shape, Optional, Optional, bool, double, double, Type>(module, "_forking_norm");
  bind_op<Two, In, In, In, In, bool>(module, "apply_rotary");
  bind_op<at::Tensor, In, Optional, In, Optional, std::string_view>(module, "_gated_linear");
}

}  // namespace hotops::bindings
