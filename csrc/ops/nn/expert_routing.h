// The routing of core/nn/expert_routing.h on tensors. The CPU composes it from ATen. The rows of
// skipped pairs may hold anything. Nothing here waits for the GPU.
#pragma once

#include "core/nn/expert_routing.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

// An error on the CPU, and a device assertion on a GPU, unless each id is from 0 to `experts`.
void check_expert_ids(const at::Tensor& ids, int64_t experts);

class ExpertRouting {
 public:
  // `ids` is [tokens, choices]. Their range is checked as above.
  ExpertRouting(const at::Tensor& ids, int64_t experts);

  // These are int32: where each expert's rows end, and each row's pair.
  [[nodiscard]] const at::Tensor& ends() const { return ends_; }
  [[nodiscard]] const at::Tensor& row_pairs() const { return row_pairs_; }

  // For each row: its token's row of `matrix`, its expert's, and its pair's value as a column.
  [[nodiscard]] at::Tensor of_tokens(const at::Tensor& matrix) const;
  [[nodiscard]] at::Tensor of_experts(const at::Tensor& matrix) const;
  [[nodiscard]] at::Tensor of_pairs(const at::Tensor& values) const;

  // Undoes of_pairs(). Skipped pairs get 0.
  [[nodiscard]] at::Tensor to_pairs(const at::Tensor& values) const;

  // For each pair, its token's value for its expert, from [tokens, experts]. Skipped pairs get 0.
  [[nodiscard]] at::Tensor chosen(const at::Tensor& values) const;

  // Each token's sum of weight * (row + its expert's bias). The last two may be undefined.
  [[nodiscard]] at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& weights = {},
                                    const at::Tensor& biases = {}) const;

 private:
  void sort_on_cpu();
  void sort_on_gpu();
  [[nodiscard]] nn::ExpertRows rows_like(const at::Tensor& matrix) const;

  int64_t experts_;
  at::Tensor ids_;
  at::Tensor row_pairs_;
  at::Tensor pair_rows_;
  at::Tensor ends_;
};

}  // namespace hotops::ops
