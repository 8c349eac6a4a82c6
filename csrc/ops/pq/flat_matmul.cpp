#include "ops/pq/flat_matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include "core/pq/vector_cells.h"
#include "ops/common/buffers.h"
#include "ops/common/matmul.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// If all vectors tie, every score becomes a pair that is measured and sorted.
constexpr int64_t kBytesForAScore = 96;
constexpr int64_t kBytesForARowValue = 16;
constexpr int64_t kMostScores = 1 << 27;
// Tensor cores need rows that are 16-byte aligned.
constexpr int64_t kHalvesInAPack = 8;

// Of a vector whose largest value is 1. The second term is for float16's subnormal values.
double float16_rounding(int64_t width) {
  return 0x1p-11 + std::sqrt(static_cast<double>(width)) * 0x1p-25 + 0x1p-21;
}

}  // namespace

pq::Vectors vectors_view(const Tensor& matrix) {
  return {matrix.const_data_ptr<float>(), matrix.size(0), static_cast<int>(matrix.size(1))};
}

FlatMatmul::FlatMatmul(Tensor vectors, Tensor origin, int64_t scratch_bytes)
    : vectors_(std::move(vectors)),
      origin_(std::move(origin)),
      error_(pq::DistanceError::of(vectors_.size(1), float16_rounding(vectors_.size(1)))),
      rounded_(rounded(vectors_)) {
  const int64_t count = vectors_.size(0);
  const int64_t row_bytes = kBytesForAScore * count + kBytesForARowValue * vectors_.size(1);
  tile_rows_ = std::max<int64_t>(1, std::min(scratch_bytes / row_bytes, kMostScores / count));
}

FlatMatmul::Rounded FlatMatmul::rounded(const Tensor& vectors) const {
  const int64_t width = vectors.size(1);
  const Tensor searchable =
      vectors.abs().amax(1, true).to(at::kDouble) <= pq::largest_flat_value(width);
  const Tensor moved = (vectors - origin_).masked_fill_(searchable.logical_not(), 0);
  const Tensor scales = moved.abs().amax(1, true).clamp_min_(0x1p-100);
  const Tensor values = vectors.new_zeros(
      {vectors.size(0), ceil_div(width, kHalvesInAPack) * kHalvesInAPack}, at::kHalf);
  values.narrow(1, 0, width).copy_(moved / scales);
  return {values, scales, moved.square().sum(1, true), searchable};
}

Tensor FlatMatmul::scores(const Rounded& rows) const {
  Tensor dots = empty_on(vectors_, {rows.values.size(0), vectors_.size(0)}, at::kFloat);
  gemm_into(dots, rows.values, rounded_.values.t(), /*accumulate=*/false);
  dots.mul_(rounded_.scales.t());
  return at::addcmul_out(dots, rounded_.norms.t() * (1 - error_.share), dots, rows.scales * -2);
}

Tensor FlatMatmul::errors(const Rounded& rows) const {
  return rows.norms * error_.share + error_.slack;
}

Tensor FlatMatmul::measure(const Tensor& rows, const Tensor& any_pairs) const {
  const Tensor pairs = any_pairs.contiguous();
  Tensor distances = empty_on(rows, {pairs.size(0)}, at::kFloat);
  const pq::MeasurePairs step{vectors_view(rows), vectors_view(vectors_),
                              pairs.const_data_ptr<int64_t>(), distances.mutable_data_ptr<float>()};
  for_each_row(rows, step, pairs.size(0), rows.size(1));
  return distances;
}

std::tuple<Tensor, Tensor> FlatMatmul::nearest(const Tensor& all_rows, int64_t count) const {
  const Tensor all_labels = empty_on(all_rows, {all_rows.size(0), count}, at::kInt);
  const Tensor all_distances = empty_on(all_rows, all_labels.sizes(), at::kFloat);
  const auto indices = all_rows.options().dtype(at::kLong);
  for (int64_t start = 0; start < all_rows.size(0); start += tile_rows_) {
    const Tensor rows = all_rows.slice(0, start, start + tile_rows_);
    const Rounded x = rounded(rows);
    const Tensor lower = scores(x);
    const auto [least, best] =
        count == 1 ? lower.min(1, true) : lower.topk(count, 1, /*largest=*/false, /*sorted=*/false);
    const Tensor upper = least + rounded_.norms.take(best) * (2 * error_.share);
    const Tensor pairs = (lower <= upper.amax(1, true) + errors(x) * 2).nonzero();
    const Tensor distances = measure(rows, pairs);

    // The pairs are in order, so a stable sort leaves ties with the lowest index first.
    const Tensor row_of = pairs.select(1, 0).contiguous();
    const Tensor keys =
        row_of * (int64_t{1} << 32) + distances.view(at::kInt).bitwise_and(INT32_MAX);
    const Tensor firsts = at::searchsorted(row_of, at::arange(rows.size(0), indices));
    const Tensor chosen =
        keys.argsort(/*stable=*/true, 0).take(firsts.unsqueeze(1) + at::arange(count, indices));
    const Tensor unusable = x.searchable.logical_not();
    all_labels.narrow(0, start, rows.size(0))
        .copy_(pairs.select(1, 1).take(chosen).masked_fill_(unusable, 0));
    all_distances.narrow(0, start, rows.size(0))
        .copy_(distances.take(chosen).masked_fill_(unusable, pq::kInfinity));
  }
  return {all_labels, all_distances};
}

std::tuple<Tensor, Tensor, Tensor> FlatMatmul::within(const Tensor& all_rows, float radius) const {
  std::vector<Tensor> all_pairs{empty_on(all_rows, {0, 2}, at::kLong)};
  std::vector<Tensor> all_distances{empty_on(all_rows, {0}, at::kFloat)};
  for (int64_t start = 0; start < all_rows.size(0); start += tile_rows_) {
    const Tensor rows = all_rows.slice(0, start, start + tile_rows_);
    const Rounded x = rounded(rows);
    const Tensor limits = errors(x).sub_(x.norms).add_(radius);
    limits.masked_fill_(x.searchable.logical_not(), -pq::kInfinity);
    const Tensor pairs = (scores(x) <= limits).nonzero();
    const Tensor distances = measure(rows, pairs);
    const Tensor kept = (distances <= radius).nonzero().select(1, 0);
    pairs.select(1, 0).add_(start);
    all_pairs.push_back(pairs.index_select(0, kept));
    all_distances.push_back(distances.index_select(0, kept));
  }
  const Tensor pairs = at::cat(all_pairs);
  return {pairs.select(1, 0).contiguous(), pairs.select(1, 1).contiguous(), at::cat(all_distances)};
}

}  // namespace hotops::ops
