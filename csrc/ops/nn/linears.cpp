// Linear layers that share their input. The products are torch's, but the backward pass needs
// little else: the products themselves add up the input's gradient and write the weights' in their
// own dtype.
#include "ops/nn/linears.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "core/common/column_sums.h"
#include "ops/common/device.h"
#include "ops/common/products.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"

namespace hotops::ops {
namespace {

using at::Tensor;

Tensor column_sums_kernel(const Tensor& matrix, at::ScalarType type) {
  constexpr const char* kOp = "_column_sums";
  check_kernel_dtype(kOp, "matrix", matrix.scalar_type());
  check_kernel_dtype(kOp, "dtype", type);
  TORCH_CHECK(matrix.dim() == 2, kOp, ": expected a matrix, but got shape ", matrix.sizes());
  if (!matrix.is_cuda() || matrix.numel() == 0) {
    return matrix.sum(0, /*keepdim=*/false, at::kFloat).to(type);
  }
  const Tensor rows = packed(matrix);
  Tensor sums = empty_on(rows, {rows.size(1)}, type);
  Workspace workspace(rows);
  on_gpu(rows, [&](auto stream) {
    column_sums_cuda(reading(rows), rows.size(0), rows.size(1), writing(sums),
                     workspace.allocator(), stream);
  });
  return sums;
}

Tensor product_as(at::ScalarType type, const Tensor& left, const Tensor& right, bool in_aten) {
  const bool widens = type == at::kFloat && !in_aten && can_widen_product(left);
  return widens ? at::mm(left, right, type) : left.mm(right).to(type);
}

// In the weight's memory order, or autograd would copy it into that.
Tensor weight_gradient(const Tensor& dy, const Tensor& x, const Tensor& weight, bool in_aten) {
  const at::ScalarType type = weight.scalar_type();
  return weight.sym_stride(1) == 1 ? product_as(type, dy.t(), x, in_aten)
                                   : product_as(type, x.t(), dy, in_aten).t();
}

// The input has the products' dtype, and every parameter is trained.
struct Linears : torch::autograd::Function<Linears> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& input,
                               at::TensorList weights, at::TensorList biases) {
    const at::ScalarType type = input.scalar_type();
    const Tensor x = as_rows(input);
    at::SymDimVector shape(input.sym_sizes());
    variable_list saved{input};
    variable_list outputs;
    for (size_t i = 0; i < weights.size(); ++i) {
      const Tensor rounded = as_type(weights[i], type);
      const Tensor bias = biases.empty() ? Tensor() : as_type(biases[i], type);
      shape.back() = rounded.sym_size(0);
      outputs.push_back(at::_unsafe_view_symint(at::linear(x, rounded, if_defined(bias)), shape));
      saved.insert(saved.end(), {weights[i], rounded});
    }
    context->save_for_backward(saved);
    context->saved_data["biased"] = !biases.empty();
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const WithoutAutocast guard;
    const bool in_aten = std::ranges::any_of(gradients, needs_aten_backward);
    const bool biased = context->saved_data["biased"].toBool();
    const size_t count = gradients.size();
    const Tensor x = as_rows(saved[0]);
    variable_list results(1 + (biased ? 2 : 1) * count);
    Tensor dx;
    for (size_t i = 0; i < count; ++i) {
      const Tensor dy = as_rows(gradients[i]);
      const Tensor& weight = saved[1 + 2 * i];
      // First, while the cache may still hold the gradient.
      if (biased) results[1 + count + i] = bias_gradient(dy, weight.scalar_type());
      results[1 + i] = weight_gradient(dy, x, weight, in_aten);
      if (!context->needs_input_grad(0)) continue;
      // The saved copy is outside the graph.
      const Tensor rounded = in_aten ? as_type(weight, x.scalar_type()) : saved[2 + 2 * i];
      if (i == 0) {
        dx = dy.mm(rounded);
      } else {
        dx = in_aten ? dx.addmm(dy, rounded) : dx.addmm_(dy, rounded);
      }
    }
    if (dx.defined()) results[0] = dx.view_symint(saved[0].sym_sizes());
    return results;
  }
};

bool suits_function(const Tensor& input, at::TensorList weights, at::TensorList biases) {
  if (weights.empty() || input.dim() == 0 || !kernels_cover({input})) return false;
  const auto suits = [&](const Tensor& parameter, int64_t dims) {
    return kernels_cover({parameter}) && needs_gradient({parameter}) && parameter.dim() == dims &&
           parameter.scalar_type() == weights[0].scalar_type() &&
           product_type(parameter) == product_type(input);
  };
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!suits(weights[i], 2)) return false;
    if (biases.empty()) continue;
    if (!suits(biases[i], 1) || biases[i].sym_size(0) != weights[i].sym_size(0)) return false;
  }
  return true;
}

variable_list linears(const Tensor& input, at::TensorList weights, at::TensorList biases) {
  TORCH_CHECK_VALUE(biases.empty() || biases.size() == weights.size(),
                    "_linears: expected no biases, or one for each of the ", weights.size(),
                    " weights, but got ", biases.size());
  if (suits_function(input, weights, biases)) {
    return Linears::apply(as_type(input, product_type(input)), weights, biases);
  }
  variable_list outputs;
  for (size_t i = 0; i < weights.size(); ++i) {
    outputs.push_back(at::linear(input, weights[i], biases.empty() ? OptionalTensor() : biases[i]));
  }
  return outputs;
}

}  // namespace

Tensor bias_gradient(const Tensor& grad_rows, at::ScalarType type) {
  if (needs_aten_backward(grad_rows)) return grad_rows.sum(0).to(type);
  return call_helper<column_sums_kernel>("hotops::_column_sums", grad_rows, type);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<linears>(library, "_linears",
                         "(Tensor input, Tensor[] weights, Tensor[] biases) -> Tensor[]");
  define_helper<column_sums_kernel>(library, "_column_sums",
                                    "(Tensor matrix, ScalarType dtype) -> Tensor");
}

}  // namespace hotops::ops
