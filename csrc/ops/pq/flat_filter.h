// What the flat index's two searches on tensors share. Each finds candidates in its own way. This
// measures them exactly and picks the results, which are those of pq::FlatCpu.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "core/common/function_ref.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {

class FlatFilter {
 public:
  FlatFilter(const FlatFilter&) = delete;
  virtual ~FlatFilter() = default;

  // The labels and the distances, both [rows, count].
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> nearest(const at::Tensor& rows,
                                                           int64_t count) const;
  // Each pair's row, vector and distance.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor, at::Tensor> within(const at::Tensor& rows,
                                                                      float radius) const;

 protected:
  // To find, measure and sort one.
  static constexpr int64_t kBytesForAPair = 96;

  // Each row's `count` nearest vectors, or those within `radius` if `count` is 0.
  struct Wanted {
    int64_t count;
    float radius;
  };

  // The candidates of the rows from `start` on.
  struct Part {
    int64_t start;
    at::Tensor usable;  // for each row, whether its values are within pq::largest_flat_value
    at::Tensor pairs;   // sorted pq::pair_key values, whose rows count from `start`
  };
  using TakePart = FunctionRef<void(const Part&)>;

  FlatFilter(at::Tensor vectors, at::Tensor origin)
      : vectors_(std::move(vectors)), origin_(std::move(origin)) {}

  // Gives the parts in order. A row that isn't usable has no candidate within a radius, but it has
  // its `count` of them like any other.
  virtual void find_candidates(const at::Tensor& rows, Wanted wanted, TakePart take) const = 0;

  at::Tensor vectors_;
  at::Tensor origin_;

 private:
  [[nodiscard]] at::Tensor measure(const at::Tensor& rows, const Part& part) const;
};

}  // namespace hotops::ops
