// The flat index of core/pq/flat.h on torch's float16 matmul, for GPUs other than Hopper. It writes
// its scores to memory a tile at a time, and waits for each tile.
#pragma once

#include "ops/pq/flat_filter.h"

namespace hotops::ops {

class FlatMatmul final : public FlatFilter {
 public:
  FlatMatmul(at::Tensor vectors, at::Tensor origin, int64_t scratch_bytes);

 private:
  struct Rounded {
    at::Tensor values;  // float16, with zeros for the rows that aren't usable
    at::Tensor scales;  // [rows, 1], as are the others
    at::Tensor norms;   // the squared lengths
    at::Tensor usable;
  };

  void find_candidates(const at::Tensor& rows, Wanted wanted, TakePart take) const override;
  [[nodiscard]] Rounded rounded(const at::Tensor& vectors) const;
  // The lower bounds on the distances, less each row's own part of them.
  [[nodiscard]] at::Tensor scores(const Rounded& rows) const;
  // Each row's largest score that may be wanted.
  [[nodiscard]] at::Tensor limits(const Rounded& rows, const at::Tensor& lower,
                                  Wanted wanted) const;

  pq::DistanceError error_;
  Rounded rounded_;
  int64_t tile_rows_;
};

}  // namespace hotops::ops
