#include "ops/nn/fp8_matmuls.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <tuple>
#include <utility>

#include "ops/common/matmul.h"
#include "ops/nn/fp8_transposes.h"

namespace hotops::ops {
namespace {

using at::Tensor;

ScaledOperand as_scaled_operand(const Fp8Matrix& matrix) {
  return {matrix.values.view(at::kFloat8_e4m3fn), matrix.scales};
}

// With a scale for each row, bfloat16 is the one result that every GPU can write. It is still far
// finer than the operands.
Tensor bfloat16_product(const Fp8Matrix& a, const Fp8Matrix& b, bool fast_accumulation) {
  Tensor out = empty_on(a.values, {a.values.size(0), b.values.size(0)}, at::kBFloat16);
  scaled_gemm_into(out, as_scaled_operand(a), as_scaled_operand(b), {}, fast_accumulation);
  return out;
}

}  // namespace

void fp8_forward_into(const Tensor& out, const Fp8Matrix& x, const Fp8Matrix& weight,
                      const Tensor& bias) {
  if (out.scalar_type() == at::kBFloat16) {
    return scaled_gemm_into(out, as_scaled_operand(x), as_scaled_operand(weight), packed(bias),
                            /*fast_accumulation=*/true);
  }
  out.copy_(bfloat16_product(x, weight, /*fast_accumulation=*/true));
  if (bias.defined()) out.add_(bias);
}

Tensor fp8_input_gradient(const Fp8Matrix& dy, std::span<const Fp8Matrix> weights,
                          at::ScalarType type) {
  return as_type(bfloat16_product(dy, fp8_transposed(weights), /*fast_accumulation=*/false), type);
}

Fp8WeightGradients::Fp8WeightGradients(const Fp8Matrix& dy, const Fp8Matrix& x) {
  std::tie(dy_, x_) = fp8_transposed_pair(dy, x);
}

Tensor Fp8WeightGradients::of(int64_t first, int64_t outputs, at::ScalarType type,
                              bool is_column_major) const {
  ScaledOperand a = as_scaled_operand({dy_.values.narrow(0, first, outputs), dy_.scales});
  ScaledOperand b = as_scaled_operand(x_);
  if (is_column_major) std::swap(a, b);
  const Tensor out = empty_on(a.values, {a.values.size(0), b.values.size(0)}, type);
  scaled_gemm_into(out, a, b, {}, /*fast_accumulation=*/false);
  return is_column_major ? out.t() : out;
}

Tensor as_node_input(const Tensor& x, size_t edge) {
  Tensor joined = x.tensor_data();
  const torch::autograd::Edge& next = torch::autograd::get_current_node()->next_edge(edge);
  if (next.is_valid()) torch::autograd::impl::set_gradient_edge(joined, next);
  return joined;
}

}  // namespace hotops::ops
