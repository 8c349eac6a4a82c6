#include "ops/nn/expert_routing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/searchsorted.h>

#include <algorithm>

#include "ops/common/device.h"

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

ExpertRouting::ExpertRouting(const Tensor& ids, int64_t experts)
    : experts_(experts),
      ids_(ids.to(at::kLong).contiguous()),
      row_pairs_(empty_on(ids, {ids.numel()}, at::kInt)),
      pair_rows_(empty_on(ids, ids.sizes(), at::kInt)),
      ends_(empty_on(ids, {experts}, at::kInt)) {
  ids.is_cuda() ? sort_on_gpu() : sort_on_cpu();
}

void ExpertRouting::sort_on_cpu() {
  check_expert_ids(ids_, experts_);
  const auto [row_experts, order] = ids_.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  row_pairs_.copy_(order);
  pair_rows_.put_(order, at::arange(order.size(0), pair_rows_.options()));
  pair_rows_.masked_fill_(ids_ == experts_, -1);
  ends_.copy_(at::searchsorted(row_experts, at::arange(experts_, order.options()),
                               /*out_int32=*/true, /*right=*/true));
}

void ExpertRouting::sort_on_gpu() {
  const nn::ExpertSort args{
      static_cast<int>(ids_.numel()),         static_cast<int>(experts_),
      ids_.const_data_ptr<int64_t>(),         row_pairs_.mutable_data_ptr<int32_t>(),
      pair_rows_.mutable_data_ptr<int32_t>(), ends_.mutable_data_ptr<int32_t>()};
  Workspace workspace(ids_);
  on_gpu(ids_, [&](auto stream) { nn::sort_by_expert_cuda(args, workspace.allocator(), stream); });
}

nn::ExpertRows ExpertRouting::rows_like(const Tensor& matrix) const {
  return {ids_.size(0), static_cast<int>(ids_.size(1)), matrix.size(1), dtype_of(matrix),
          pair_rows_.const_data_ptr<int32_t>()};
}

Tensor ExpertRouting::of_tokens(const Tensor& matrix) const {
  if (!matrix.is_cuda() || matrix.numel() == 0) {
    return matrix.index_select(0, row_pairs_.div(std::max<int64_t>(ids_.size(1), 1), "trunc"));
  }
  const Tensor tokens = packed(matrix);
  Tensor rows = matrix.new_empty({ids_.numel(), matrix.size(1)});
  on_gpu(matrix, [&](auto stream) {
    nn::spread_to_experts_cuda(rows_like(matrix), tokens.const_data_ptr(), rows.mutable_data_ptr(),
                               stream);
  });
  return rows;
}

Tensor ExpertRouting::of_experts(const Tensor& matrix) const {
  return matrix.index_select(0, of_pairs(ids_).squeeze(1).clamp_max(experts_ - 1));
}

Tensor ExpertRouting::of_pairs(const Tensor& values) const {
  return values.flatten().index_select(0, row_pairs_).unsqueeze(1);
}

Tensor ExpertRouting::to_pairs(const Tensor& values) const {
  return values.take(pair_rows_.to(at::kLong)).masked_fill_(pair_rows_ < 0, 0);
}

Tensor ExpertRouting::chosen(const Tensor& values) const {
  return at::constant_pad_nd(values, {0, 1}).gather(1, ids_);
}

Tensor ExpertRouting::sum_rows(const Tensor& rows, const Tensor& weights,
                               const Tensor& biases) const {
  const int64_t tokens = ids_.size(0);
  if (rows.numel() == 0) return rows.new_zeros({tokens, rows.size(1)});
  if (rows.is_cuda()) {
    const Tensor terms = packed(rows);
    const Tensor scales = packed(as_type(weights, at::kFloat));
    const Tensor offsets = packed(biases);
    Tensor sums = rows.new_empty({tokens, rows.size(1)});
    const nn::ExpertSum args{
        rows_like(rows),       terms.const_data_ptr(),         floats_of(scales),
        reading(offsets).data, ids_.const_data_ptr<int64_t>(), sums.mutable_data_ptr()};
    on_gpu(rows, [&](auto stream) { nn::sum_expert_rows_cuda(args, stream); });
    return sums;
  }
  // embedding_bag gathers, scales and sums in one pass, in float32 and in a fixed order.
  const Tensor is_used = pair_rows_ >= 0;
  const Tensor counts = is_used.sum(1);
  const OptionalTensor scales = if_defined(
      weights.defined() ? weights.masked_select(is_used).to(rows.scalar_type()) : weights);
  const auto sum_at = [&](const Tensor& matrix, const Tensor& indices) {
    return std::get<0>(at::embedding_bag(matrix.contiguous(),
                                         indices.masked_select(is_used).to(at::kLong),
                                         counts.cumsum(0) - counts, /*scale_grad_by_freq=*/false,
                                         /*mode=sum*/ 0, /*sparse=*/false, scales));
  };
  const Tensor sums = sum_at(rows, pair_rows_);
  return biases.defined() ? sums.add_(sum_at(biases, ids_)) : sums;
}

}  // namespace hotops::ops
