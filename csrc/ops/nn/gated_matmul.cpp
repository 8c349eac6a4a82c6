#include "ops/nn/gated_matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

nn::GateAndUp<const void> reading_both(const GateAndUp& both) {
  return {reading_rows(both.gate), reading_rows(both.up)};
}

nn::GateAndUp<void> writing_both(const GateAndUp& both) {
  return {writing_rows(both.gate), writing_rows(both.up)};
}

}  // namespace

GateAndUp GateAndUp::in(const Tensor& both, nn::Gating gating) {
  if (!both.defined() || gating != nn::Gating::kSeparate) return {both, {}};
  const int64_t half = both.size(-1) / 2;
  return {both.narrow(-1, 0, half), both.narrow(-1, half, half)};
}

Tensor gated_matmul(const Tensor& x, const GateAndUp& weights, const GateAndUp& biases,
                    const GateAndUp& hidden, const nn::GatedForm& form, const Tensor& ends) {
  gemm::Problem problem = gemm_problem(x, weights.gate, ends);
  problem.second_b = reading(weights.up).data;
  const int64_t width = form.gating == nn::Gating::kInterleaved ? problem.n / 2 : problem.n;
  Tensor product = x.new_empty({problem.m, width});
  const nn::GatedMatmul args{form, reading_both(biases), writing_both(hidden),
                             writing_rows(product)};
  on_hopper(x, [&](auto stream) { nn::gated_matmul_cuda(problem, args, stream); });
  return product;
}

GatedMatmulGradients gated_matmul_backward(const Tensor& dy, const Tensor& weight,
                                           const GateAndUp& hidden, const GateAndUp& grad_hidden,
                                           const nn::GatedForm& form, bool wants_product,
                                           const Tensor& ends, const ProductScales& scales) {
  const gemm::Problem problem = gemm_problem(dy, weight, ends);
  const Tensor product = wants_product ? dy.new_empty({problem.m, problem.n}) : Tensor();
  nn::GatedMatmulBackward args{form, reading_both(hidden), writing_both(grad_hidden),
                               writing_rows(product)};
  if (scales.values.defined()) {
    args.scale_indices = scales.indices.const_data_ptr<int32_t>();
    args.scales = floats_of(scales.values);
  }
  Tensor of_tiles;
  if (scales.is_trained) {
    // Rows after the last group write nothing.
    of_tiles = scales.values.new_zeros(
        {scales.values.numel(), ceil_div(problem.n, nn::kGatedTileColumns)});
    args.grad_scales = of_tiles.mutable_data_ptr<float>();
  }
  on_hopper(dy, [&](auto stream) { nn::gated_matmul_backward_cuda(problem, args, stream); });
  return {product, scales.is_trained ? of_tiles.sum(1).view_as(scales.values) : Tensor()};
}

}  // namespace hotops::ops
