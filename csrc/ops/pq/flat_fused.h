// The flat index on Hopper's tensor cores, which keeps no scores. See core/pq/flat_cuda.h.
#pragma once

#include "core/pq/flat_cuda.h"
#include "ops/pq/flat_filter.h"

namespace hotops::ops {

// The tensors of a pq::RoundedRows. They depend only on the rows and the origin.
struct Float16Rows {
  at::Tensor values;
  at::Tensor roundings;
};

class FlatFused final : public FlatFilter {
 public:
  static bool runs_on(const at::Tensor& vectors);

  FlatFused(at::Tensor vectors, at::Tensor origin, int64_t scratch_bytes);

  [[nodiscard]] Float16Rows rounded(const at::Tensor& matrix) const;

  // Each row's label and distance, without waiting for the GPU. `ready` is null or `rounded(rows)`.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> assign(const at::Tensor& rows,
                                                          const Float16Rows* ready) const;

 private:
  void find_candidates(const at::Tensor& rows, Wanted wanted, TakePart take) const override;
  // Works on fewer rows at a time if their candidates are too many for the scratch memory.
  void find_in_steps(const at::Tensor& all_rows, int64_t first, int64_t step, Wanted wanted,
                     TakePart take) const;
  // For each row, a squared distance within which all that is wanted lies.
  [[nodiscard]] at::Tensor radii(const pq::RoundedRows& rows, const at::Tensor& usable,
                                 Wanted wanted) const;
  // How many rows to take at once, if each needs this much memory for each tile of vectors.
  [[nodiscard]] int64_t step_rows(int64_t bytes_for_a_tile, int64_t other_bytes = 0) const;

  int64_t scratch_bytes_;
  at::Tensor order_;
  at::Tensor values_;
  at::Tensor norms_;
  at::Tensor groups_;
  pq::ArrangedVectors arranged_{};  // the four tensors above
};

}  // namespace hotops::ops
