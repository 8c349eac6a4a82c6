#include "ops/nn/expert_routing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

namespace hotops::ops {

using at::Tensor;

void check_expert_ids(const Tensor& ids, int64_t experts) {
  const Tensor is_valid = ids.clamp(0, experts) == ids;
  if (!ids.is_cpu()) {
    at::_assert_async(is_valid.all(), "moe: one of expert_ids is out of range");
    return;
  }
  TORCH_CHECK_INDEX(is_valid.all().item<bool>(), "moe: expected expert_ids from 0 to ", experts - 1,
                    ", or ", experts, " for no expert, but ",
                    ids.masked_select(is_valid.logical_not())[0].item<int64_t>(),
                    " is out of range");
}

Tensor sort_by_expert(const Tensor& ids) {
  // A GPU's radix sort takes a pass for each byte of the keys.
  return std::get<1>(ids.flatten().to(at::kInt).sort(/*stable=*/true, 0, /*descending=*/false));
}

ExpertRouting::ExpertRouting(const Tensor& ids, const Tensor& order, int64_t experts)
    : experts_(experts),
      ids_(ids.to(at::kLong).contiguous()),
      order_(order),
      is_skipped_(ids_ == experts),
      row_experts_(ids_.flatten().index_select(0, order)),
      row_tokens_(order.div(std::max<int64_t>(ids.size(1), 1), "trunc")),
      ends_(at::searchsorted(row_experts_, at::arange(experts, order.options()),
                             /*out_int32=*/true, /*right=*/true)),
      pair_rows_(at::zeros_like(order)
                     .scatter_(0, order, at::arange(order.size(0), order.options()))
                     .view(ids.sizes())) {}

Tensor ExpertRouting::of_tokens(const Tensor& matrix) const {
  return matrix.index_select(0, row_tokens_);
}

Tensor ExpertRouting::of_experts(const Tensor& matrix) const {
  return matrix.index_select(0, row_experts_.clamp_max(experts_ - 1));
}

Tensor ExpertRouting::of_pairs(const Tensor& values) const {
  return values.flatten().index_select(0, order_).unsqueeze(1);
}

Tensor ExpertRouting::to_pairs(const Tensor& values) const {
  return values.take(pair_rows_).masked_fill_(is_skipped_, 0);
}

Tensor ExpertRouting::sum_rows(const Tensor& rows, const Tensor& weights) const {
  // If any row is skipped, the last one is. Zeroing that for all to read saves a pass.
  const int64_t last = rows.size(0) - 1;
  if (last >= 0) rows[last].masked_fill_(row_experts_[last] == experts_, 0);
  return sum_at(rows, pair_rows_.masked_fill(is_skipped_, last), weights);
}

Tensor ExpertRouting::sum_of_experts(const Tensor& matrix, const Tensor& weights) const {
  return sum_at(at::constant_pad_nd(matrix, {0, 0, 0, 1}), ids_, weights);
}

// embedding_bag gathers, scales and sums in one pass, in float32 and in a fixed order.
Tensor ExpertRouting::sum_at(const Tensor& matrix, const Tensor& indices,
                             const Tensor& weights) const {
  if (indices.numel() == 0 || matrix.numel() == 0) {
    return matrix.new_zeros({indices.size(0), matrix.size(1)});
  }
  OptionalTensor scales;
  if (weights.defined()) {
    scales = weights.to(matrix.scalar_type()).masked_fill(is_skipped_, 0).flatten();
  }
  const Tensor starts = at::arange(0, indices.numel(), indices.size(1), indices.options());
  return std::get<0>(at::embedding_bag(matrix.contiguous(), indices.flatten(), starts,
                                       /*scale_grad_by_freq=*/false, /*mode=sum*/ 0,
                                       /*sparse=*/false, scales));
}

}  // namespace hotops::ops
