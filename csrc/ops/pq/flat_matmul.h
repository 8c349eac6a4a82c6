// The flat index of core/pq/flat.h on torch's float16 matmul, for the GPU. Its results are those of
// pq::FlatCpu. It writes its scores to memory a tile at a time, and waits for each tile.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "core/pq/flat.h"

namespace hotops::ops {

// Of a contiguous float32 matrix.
pq::Vectors vectors_view(const at::Tensor& matrix);

class FlatMatmul {
 public:
  FlatMatmul(at::Tensor vectors, at::Tensor origin, int64_t scratch_bytes);

  // The labels and the distances.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> nearest(const at::Tensor& rows,
                                                           int64_t count) const;
  // Each pair's row, vector and distance.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor, at::Tensor> within(const at::Tensor& rows,
                                                                      float radius) const;

 private:
  struct Rounded {
    at::Tensor values;      // float16, with zeros for the rows that aren't searchable
    at::Tensor scales;      // [rows, 1], as are the others
    at::Tensor norms;       // the squared lengths
    at::Tensor searchable;  // whether the values are within pq::largest_flat_value
  };

  [[nodiscard]] Rounded rounded(const at::Tensor& vectors) const;
  // The lower bounds on the distances, less each row's own part of them.
  [[nodiscard]] at::Tensor scores(const Rounded& rows) const;
  [[nodiscard]] at::Tensor errors(const Rounded& rows) const;
  [[nodiscard]] at::Tensor measure(const at::Tensor& rows, const at::Tensor& pairs) const;

  at::Tensor vectors_;
  at::Tensor origin_;
  pq::DistanceError error_;
  Rounded rounded_;
  int64_t tile_rows_;
};

}  // namespace hotops::ops
