// Linear layers that share their input. The matmuls are torch's, but the backward pass needs
// little else: the matmuls themselves add up the input's gradient and write the weights' in their
// own dtype.
#include "ops/nn/linears.h"

#include <algorithm>

#include "ops/common/column_sums.h"
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/norm.h"

namespace hotops::ops {
namespace {

using at::Tensor;

Tensor column_sums_kernel(const Tensor& matrix, at::ScalarType type) {
  constexpr const char* kOp = "_column_sums";
  check_kernel_dtype(kOp, "matrix", matrix.scalar_type());
  check_kernel_dtype(kOp, "dtype", type);
  TORCH_CHECK(matrix.dim() == 2, kOp, ": expected a matrix, but got shape ", matrix.sizes());
  return column_sums(matrix, type);
}

// In the weight's memory order, or autograd would copy it into that.
Tensor weight_gradient(const Tensor& dy, const Tensor& x, const Tensor& weight, at::ScalarType type,
                       bool in_aten) {
  const auto multiply = [&](const Tensor& a, const Tensor& b) {
    return in_aten ? gemm(a, b).to(type) : gemm_as(type, a, b);
  };
  return weight.sym_stride(1) == 1 ? multiply(dy.t(), x) : multiply(x.t(), dy).t();
}

// The RMS norm that made the layers' input, if `input` is defined. The norm keeps these tensors
// anyway, so running it again in the backward pass saves the memory of its output.
struct SourceNorm {
  Tensor input;
  Tensor weight;
  double eps;
  double weight_offset;

  [[nodiscard]] Tensor rows(at::ScalarType type) const {
    return as_rows(rms_norm(input, weight.sym_sizes(), weight, eps, weight_offset, type));
  }
};

// Tensors that the Function reads but has no gradient for. They are passed in a struct, because
// compiled autograd expects a gradient for every tensor argument.
struct LinearsOperands {
  variable_list matrices;  // the weights as [outputs, inputs], in the dtype of the rows
  SourceNorm norm;
};

struct Linears : torch::autograd::Function<Linears> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& input,
                               at::TensorList weights, at::TensorList biases, bool transposed,
                               const LinearsOperands& operands) {
    const auto& [matrices, norm] = operands;
    variable_list saved = matrices;
    saved.insert(saved.end(), {norm.input.defined() ? norm.input : input, norm.weight});
    context->save_for_backward(saved);
    context->saved_data["eps"] = norm.eps;
    context->saved_data["offset"] = norm.weight_offset;
    context->saved_data["biased"] = !biases.empty();
    context->saved_data["transposed"] = transposed;
    context->saved_data["type"] = weights[0].scalar_type();
    // A layer whose result goes unused gets no gradient, as in torch, and so no weight decay.
    context->set_materialize_grads(false);
    // Reshaping in here costs no autograd node.
    const Tensor rows = as_rows(input);
    variable_list outputs;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Tensor bias = biases.empty() ? Tensor() : as_type(biases[i], rows.scalar_type());
      outputs.push_back(as_function_output(input, linear_forward(rows, matrices[i], bias)));
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const WithoutAutocast guard;
    const bool in_aten = std::ranges::any_of(gradients, [](const Tensor& gradient) {
      return gradient.defined() && needs_aten_backward(gradient);
    });
    const bool biased = context->saved_data["biased"].toBool();
    const bool transposed = context->saved_data["transposed"].toBool();
    const at::ScalarType type = context->saved_data["type"].toScalarType();
    const size_t count = gradients.size();
    const SourceNorm norm{saved[count], saved[count + 1], context->saved_data["eps"].toDouble(),
                          context->saved_data["offset"].toDouble()};
    Tensor rows = norm.weight.defined() ? Tensor() : as_rows(saved[count]);
    variable_list results(3 + (biased ? 2 : 1) * count);
    Tensor& dx = results[0];
    for (size_t i = 0; i < count; ++i) {
      if (!gradients[i].defined()) continue;
      const Tensor dy = as_rows(gradients[i]);
      const size_t weight = 1 + i;
      const size_t bias = weight + count;
      // First, while the cache may still hold the gradient.
      if (biased && context->needs_input_grad(bias)) results[bias] = bias_gradient(dy, type);
      if (context->needs_input_grad(weight)) {
        if (!rows.defined()) rows = norm.rows(saved[i].scalar_type());
        const Tensor gradient = weight_gradient(dy, rows, saved[i], type, in_aten);
        results[weight] = transposed ? gradient.t() : gradient;
      }
      if (!context->needs_input_grad(0)) continue;
      if (!dx.defined()) {
        dx = gemm(dy, saved[i]);
      } else if (in_aten) {
        dx = gemm_plus(dx, dy, saved[i]);
      } else {
        gemm_into(dx, dy, saved[i], /*accumulate=*/true);
      }
    }
    if (dx.defined()) dx = with_leading_dims_of(saved[count], dx);
    return results;
  }
};

bool suits_function(const Tensor& input, at::TensorList weights, at::TensorList biases,
                    bool transposed) {
  if (weights.empty() || input.dim() == 0 || !kernels_cover({input})) return false;
  const auto suits = [&](const Tensor& parameter, int64_t dims) {
    return kernels_cover({parameter}) && needs_gradient({parameter}) && parameter.dim() == dims &&
           parameter.scalar_type() == weights[0].scalar_type() &&
           matmul_dtype(parameter) == matmul_dtype(input);
  };
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!suits(weights[i], 2)) return false;
    if (biases.empty()) continue;
    if (!suits(biases[i], 1) || biases[i].sym_size(0) != weights[i].sym_size(transposed ? 1 : 0))
      return false;
  }
  return true;
}

variable_list linears(const Tensor& input, at::TensorList weights, at::TensorList biases,
                      bool transposed, const OptionalTensor& norm_input,
                      const OptionalTensor& norm_weight, double eps, double weight_offset) {
  const SourceNorm norm{or_undefined(norm_input), or_undefined(norm_weight), eps, weight_offset};
  TORCH_CHECK_VALUE(
      norm.input.defined() ? norm.weight.defined() && norm.input.sym_sizes() == input.sym_sizes()
                           : !norm.weight.defined(),
      "_linears: expected a norm_input of the input's shape and a norm_weight, or neither");
  TORCH_CHECK_VALUE(biases.empty() || biases.size() == weights.size(),
                    "_linears: expected no biases, or one for each of the ", weights.size(),
                    " weights, but got ", biases.size());
  variable_list matrices;
  for (const Tensor& weight : weights) {
    matrices.push_back(transposed ? as_matmul_operand(weight).t() : as_saved_operand(weight));
  }
  if (suits_function(input, weights, biases, transposed)) {
    return Linears::apply(as_matmul_operand(input), weights, biases, transposed,
                          LinearsOperands{matrices, norm});
  }
  variable_list outputs;
  for (size_t i = 0; i < matrices.size(); ++i) {
    outputs.push_back(linear_forward(input, matrices[i], biases.empty() ? Tensor() : biases[i]));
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
                         "(Tensor input, Tensor[] weights, Tensor[] biases, bool transposed=False, "
                         "Tensor? norm_input=None, Tensor? norm_weight=None, float eps=0.0, float "
                         "weight_offset=0.0) -> Tensor[]");
  define_helper<column_sums_kernel>(library, "_column_sums",
                                    "(Tensor matrix, ScalarType dtype) -> Tensor");
}

}  // namespace hotops::ops
