// Moves rows between tokens and experts. Each (token, choice) pair has one row, and the rows are
// sorted by expert. A pair whose id is the number of experts is skipped: its row comes after the
// last expert's, and may hold anything. Nothing here waits for the GPU or adds with atomics.
#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

// An error on the CPU, and a device assertion on a GPU, unless each id is from 0 to `experts`.
void check_expert_ids(const at::Tensor& ids, int64_t experts);

// The pair that each row holds, as an index into the flattened ids. The sort is stable.
at::Tensor sort_by_expert(const at::Tensor& ids);

class ExpertRouting {
 public:
  // `ids` is [tokens, choices], and `order` is from sort_by_expert().
  ExpertRouting(const at::Tensor& ids, const at::Tensor& order, int64_t experts);

  // Where each expert's rows end, for the grouped matmuls.
  [[nodiscard]] const at::Tensor& ends() const { return ends_; }

  // For each row: its token's row of `matrix`, its expert's, and its pair's value as a column.
  [[nodiscard]] at::Tensor of_tokens(const at::Tensor& matrix) const;
  [[nodiscard]] at::Tensor of_experts(const at::Tensor& matrix) const;
  [[nodiscard]] at::Tensor of_pairs(const at::Tensor& values) const;

  // Undoes of_pairs(). Skipped pairs get 0.
  [[nodiscard]] at::Tensor to_pairs(const at::Tensor& values) const;

  // Each token's sum of its own rows, times `weights` if defined. It may overwrite skipped rows.
  [[nodiscard]] at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& weights) const;

  // The same, of the rows of `matrix` that belong to the token's experts.
  [[nodiscard]] at::Tensor sum_of_experts(const at::Tensor& matrix,
                                          const at::Tensor& weights) const;

 private:
  [[nodiscard]] at::Tensor sum_at(const at::Tensor& matrix, const at::Tensor& indices,
                                  const at::Tensor& weights) const;

  int64_t experts_;
  at::Tensor ids_;
  at::Tensor order_;
  at::Tensor is_skipped_;  // for each pair
  at::Tensor row_experts_;
  at::Tensor row_tokens_;
  at::Tensor ends_;
  at::Tensor pair_rows_;
};

}  // namespace hotops::ops
