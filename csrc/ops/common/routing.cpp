#include "ops/common/routing.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <algorithm>

namespace hotops::ops {
namespace {

bool in_function_transform() {
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
}

bool is_covered(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::NestedTensor});
  if (!tensor.defined()) return true;
  return is_kernel_dtype(tensor.scalar_type()) && !tensor.key_set().has_any(kWrappers) &&
         tensor.layout() == at::kStrided && (tensor.is_cuda() || tensor.is_cpu()) &&
         !tensor._fw_grad(0).defined();
}

}  // namespace

bool kernels_cover(std::initializer_list<at::Tensor> tensors) {
  return !in_function_transform() && std::all_of(tensors.begin(), tensors.end(), is_covered);
}

bool needs_aten_backward(const at::Tensor& gradient) {
  return at::GradMode::is_enabled() || !kernels_cover({gradient});
}

variable_list gradients_through_aten(FunctionRef<at::Tensor(const variable_list&)> forward,
                                     const variable_list& inputs, const at::Tensor& upstream) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_gradients(true);
  variable_list aliases = inputs;
  variable_list learned;
  // If one input was computed from another, aliases keep that path out of the gradients.
  for (at::Tensor& input : aliases) {
    if (needs_gradient({input})) learned.push_back(input = input.alias());
  }
  const variable_list found = torch::autograd::grad({forward(aliases)}, learned, {upstream},
                                                    /*retain_graph=*/create_graph, create_graph);
  variable_list gradients;
  auto next = found.begin();
  for (const at::Tensor& input : aliases) {
    gradients.push_back(needs_gradient({input}) ? *next++ : at::Tensor());
  }
  return gradients;
}

bool needs_gradient(std::initializer_list<at::Tensor> tensors) {
  return at::GradMode::is_enabled() &&
         std::any_of(tensors.begin(), tensors.end(), [](const at::Tensor& tensor) {
           return tensor.defined() && tensor.requires_grad();
         });
}

bool autocast_enabled(const at::Tensor& tensor) {
  if (!tensor.is_cuda() && !tensor.is_cpu()) return false;
  return !c10::impl::tls_is_dispatch_key_excluded(tensor.is_cuda() ? c10::DispatchKey::AutocastCUDA
                                                                   : c10::DispatchKey::AutocastCPU);
}

at::Tensor with_leading_dims_of(const at::Tensor& tensor, const at::Tensor& rows) {
  at::SymDimVector shape(tensor.sym_sizes());
  shape.back() = rows.sym_size(1);
  return rows.view_symint(shape);
}

at::Tensor as_function_output(const at::Tensor& tensor, const at::Tensor& rows) {
  return with_leading_dims_of(tensor, rows).detach();
}

void declare_helper(torch::Library& library, const char* name, const std::string& signature) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace hotops::ops
