#include "ops/pq/flat_matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>

#include "ops/common/buffers.h"
#include "ops/common/matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr int64_t kBytesForARowValue = 16;
constexpr int64_t kMostScores = 1 << 27;
// Tensor cores need rows that are 16-byte aligned.
constexpr int64_t kHalvesInAPack = 8;

// Of a vector whose largest value is 1. The second term is for float16's subnormal values.
double float16_rounding(int64_t width) {
  return 0x1p-11 + std::sqrt(static_cast<double>(width)) * 0x1p-25 + 0x1p-21;
}

}  // namespace

FlatMatmul::FlatMatmul(Tensor vectors, Tensor origin, int64_t scratch_bytes)
    : FlatFilter(std::move(vectors), std::move(origin)),
      error_(pq::DistanceError::of(vectors_.size(1), float16_rounding(vectors_.size(1)))),
      rounded_(rounded(vectors_)) {
  const int64_t count = vectors_.size(0);
  // If all vectors tie, every score becomes a pair.
  const int64_t row_bytes = kBytesForAPair * count + kBytesForARowValue * vectors_.size(1);
  tile_rows_ = std::max<int64_t>(1, std::min(scratch_bytes / row_bytes, kMostScores / count));
}

FlatMatmul::Rounded FlatMatmul::rounded(const Tensor& vectors) const {
  const int64_t width = vectors.size(1);
  const Tensor usable =
      vectors.abs().amax(1, true).to(at::kDouble) <= pq::largest_flat_value(width);
  const Tensor moved = (vectors - origin_).masked_fill_(usable.logical_not(), 0);
  const Tensor scales = moved.abs().amax(1, true).clamp_min_(0x1p-100);
  const Tensor values = vectors.new_zeros(
      {vectors.size(0), ceil_div(width, kHalvesInAPack) * kHalvesInAPack}, at::kHalf);
  values.narrow(1, 0, width).copy_(moved / scales);
  return {values, scales, moved.square().sum(1, true), usable};
}

Tensor FlatMatmul::scores(const Rounded& rows) const {
  Tensor dots = empty_on(vectors_, {rows.values.size(0), vectors_.size(0)}, at::kFloat);
  gemm_into(dots, rows.values, rounded_.values.t(), /*accumulate=*/false);
  dots.mul_(rounded_.scales.t());
  return at::addcmul_out(dots, rounded_.norms.t() * (1 - error_.share), dots, rows.scales * -2);
}

Tensor FlatMatmul::limits(const Rounded& rows, const Tensor& lower, Wanted wanted) const {
  const Tensor errors = rows.norms * error_.share + error_.slack;
  if (wanted.count == 0) {
    return (errors - rows.norms + wanted.radius)
        .masked_fill_(rows.usable.logical_not(), -pq::kInfinity);
  }
  const auto [least, best] = wanted.count == 1
                                 ? lower.min(1, true)
                                 : lower.topk(wanted.count, 1, /*largest=*/false, /*sorted=*/false);
  const Tensor upper = least + rounded_.norms.take(best) * (2 * error_.share);
  return upper.amax(1, true) + errors * 2;
}

void FlatMatmul::find_candidates(const Tensor& rows, Wanted wanted, TakePart take) const {
  for (int64_t start = 0; start < rows.size(0); start += tile_rows_) {
    const Rounded x = rounded(rows.slice(0, start, start + tile_rows_));
    const Tensor lower = scores(x);
    const Tensor places = (lower <= limits(x, lower, wanted)).nonzero();
    const Tensor pairs = places.select(1, 1).add(places.select(1, 0), pq::kPairsOfARow);
    take({start, x.usable.squeeze(1), pairs.contiguous()});
  }
}

}  // namespace hotops::ops
