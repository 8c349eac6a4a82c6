// ops/nn/sublayer.h for Python, whose tuples hotops/nn/_sublayer.py describes.
#include "ops/nn/sublayer.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "ops/common/buffers.h"

namespace hotops::bindings {
namespace {

using ops::OptionalTensor;
using ops::or_undefined;

using AdapterTuple = std::tuple<at::Tensor, at::Tensor, OptionalTensor, double, double>;
using LayerTuple = std::tuple<OptionalTensor, OptionalTensor, std::optional<AdapterTuple>, bool>;
using NormTuple = std::tuple<OptionalTensor, OptionalTensor, bool, double, double>;
using HeadsTuple = std::tuple<int64_t, OptionalTensor, OptionalTensor, double, double,
                              OptionalTensor, OptionalTensor, bool>;

ops::LinearLayer layer_from(const LayerTuple& tuple) {
  const auto& [weight, bias, adapter, fp8] = tuple;
  if (!adapter) return {or_undefined(weight), or_undefined(bias), {}, {}, {}, 0, 0, fp8};
  const auto& [a, b, lora_bias, scale, dropout] = *adapter;
  return {
      or_undefined(weight), or_undefined(bias), a, b, or_undefined(lora_bias), scale, dropout, fp8};
}

std::vector<at::Tensor> sublayer(const at::Tensor& input, const std::vector<LayerTuple>& layers,
                                 const std::optional<NormTuple>& norm, const OptionalTensor& branch,
                                 const std::optional<HeadsTuple>& heads,
                                 const std::optional<std::tuple<std::string, LayerTuple>>& gating,
                                 const OptionalTensor& norm_input,
                                 const OptionalTensor& base_output) {
  using Use = ops::InputNorm::Use;
  ops::Sublayer steps;
  for (const LayerTuple& layer : layers) steps.layers.push_back(layer_from(layer));
  if (norm) {
    const auto& [weight, bias, subtract_mean, eps, offset] = *norm;
    steps.norm = {norm_input ? Use::kRepeated : Use::kApplied,
                  or_undefined(weight),
                  or_undefined(bias),
                  subtract_mean,
                  eps,
                  offset};
  }
  if (heads) {
    const auto& [dim, q_weight, k_weight, eps, offset, cos, sin, interleaved] = *heads;
    steps.head_dim = dim;
    steps.heads = {or_undefined(q_weight), or_undefined(k_weight), eps,        offset,
                   or_undefined(cos),      or_undefined(sin),      interleaved};
  }
  if (gating) {
    steps.activation = std::get<0>(*gating);
    steps.down = {layer_from(std::get<1>(*gating))};
  }
  return ops::run_sublayer(
      steps, {input, or_undefined(branch), or_undefined(norm_input), or_undefined(base_output)});
}

}  // namespace

void bind_sublayer(pybind11::module_& module) {
  module.def("sublayer", torch::wrap_pybind_function_no_gil(sublayer));
}

}  // namespace hotops::bindings
