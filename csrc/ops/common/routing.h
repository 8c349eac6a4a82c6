// Every differentiable op is built alike. The public op is a composite: it checks its arguments,
// settles dtypes, and either calls ATen's equivalent or an autograd Function. That Function calls
// the helper ops `_<name>_forward` and `_<name>_backward`, which are what a compiler sees.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <initializer_list>

#include "core/common/function_ref.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Whether our kernels and Functions can take these tensors, some of which may be undefined. They
// cannot take other dtypes, layouts or devices, torch.func's transforms or forward-mode AD.
bool kernels_cover(std::initializer_list<at::Tensor> tensors);

// In a backward pass: whether it must be composed from ATen, to be differentiated or batched.
bool needs_aten_backward(const at::Tensor& gradient);

// In such a pass: runs `forward` again on the saved inputs, and returns autograd's gradient for
// each that needs one.
variable_list gradients_through_aten(FunctionRef<at::Tensor(const variable_list&)> forward,
                                     const variable_list& inputs, const at::Tensor& upstream);

bool needs_gradient(std::initializer_list<at::Tensor> tensors);

bool autocast_enabled(const at::Tensor& tensor);

// Autocast on a GPU runs torch's norms and softmax in float32; on the CPU it leaves them alone.
inline bool autocast_widens(const at::Tensor& tensor) {
  return tensor.is_cuda() && is_kernel_dtype(tensor.scalar_type()) && autocast_enabled(tensor);
}

// Undoes as_rows().
at::Tensor with_leading_dims_of(const at::Tensor& tensor, const at::Tensor& rows);

// The same, for a Function's output, which can't be changed in place if autograd takes it for a
// view. It shares the version counter of `rows`, so a checkpoint that keeps those notices a change.
at::Tensor as_function_output(const at::Tensor& tensor, const at::Tensor& rows);

// Calls, through the dispatcher but below autograd, the op that `kKernel` implements.
template <auto& kKernel, class... Arguments>
auto call_helper(const char* name, Arguments&&... arguments) {
  using Signature = std::remove_reference_t<decltype(kKernel)>;
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(std::forward<Arguments>(arguments)...);
}

template <auto& kKernel>
void define_public(torch::Library& library, const char* name, const std::string& signature) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name,
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(kKernel)));
  library.impl(name, torch::dispatch(c10::DispatchKey::FuncTorchBatched, TORCH_FN(kKernel)));
}

void declare_helper(torch::Library& library, const char* name, const std::string& signature);

// `kKernel` serves both devices. The fake kernel is in Python.
template <auto& kKernel>
void define_helper(torch::Library& library, const char* name, const std::string& signature) {
  declare_helper(library, name, signature);
  library.impl(name, torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(kKernel)));
  library.impl(name, torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(kKernel)));
}

}  // namespace hotops::ops
