#include "ops/pq/flat_fused.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "ops/common/buffers.h"
#include "ops/common/hopper_gemm.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// Larger steps would be no faster.
constexpr int64_t kMostStepBytes = 2LL << 30;
constexpr int64_t kBoundsInATile = pq::kTileVectors / pq::kVectorsInABound;

template <class T>
constexpr int64_t kFloatsIn = sizeof(T) / sizeof(float);

template <class T>
T* data_as(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

Tensor field_of_roundings(const Float16Rows& rows, size_t offset) {
  return rows.roundings.select(1, static_cast<int64_t>(offset / sizeof(float)));
}

// The rounded copy of `rows`, which starts at the row `first` of `all`.
pq::RoundedRows rounded_view(const Float16Rows& all, const pq::Vectors& rows, int64_t first = 0) {
  return {data_as<uint16_t>(all.values) + first * pq::rounded_width(rows.width),
          data_as<pq::Rounding>(all.roundings) + first, rows.count, rows.width};
}

}  // namespace

bool FlatFused::runs_on(const Tensor& vectors) {
  return vectors.is_cuda() && has_hopper_gemm(empty_on(vectors, {0}, at::kHalf));
}

FlatFused::FlatFused(Tensor vectors, Tensor origin, int64_t scratch_bytes)
    : FlatFilter(std::move(vectors), std::move(origin)), scratch_bytes_(scratch_bytes) {
  const pq::Vectors all = vectors_view(vectors_);
  const int64_t tiles = ceil_div<int64_t>(all.count, pq::kTileVectors);
  const Float16Rows plain = rounded(vectors_);
  order_ = field_of_roundings(plain, offsetof(pq::Rounding, length)).argsort().contiguous();
  values_ = empty_on(vectors_, {tiles * pq::kTileVectors, plain.values.size(1)}, at::kHalf);
  norms_ = empty_on(vectors_, {tiles * pq::kTileVectors}, at::kFloat);
  groups_ = empty_on(vectors_, {tiles * pq::kTileGroups, kFloatsIn<pq::Rounding>}, at::kFloat);
  arranged_ = {data_as<int64_t>(order_), data_as<uint16_t>(values_), data_as<float>(norms_),
               data_as<pq::Rounding>(groups_), all.count};
  on_hopper(vectors_, [&](auto stream) {
    pq::arrange_vectors_cuda(rounded_view(plain, all), arranged_, stream);
  });
}

Float16Rows FlatFused::rounded(const Tensor& matrix) const {
  const pq::Vectors rows = vectors_view(matrix);
  Float16Rows out{empty_on(matrix, {rows.count, pq::rounded_width(rows.width)}, at::kHalf),
                  empty_on(matrix, {rows.count, kFloatsIn<pq::Rounding>}, at::kFloat)};
  on_hopper(matrix, [&](auto stream) {
    pq::round_rows_cuda(rows, origin_.const_data_ptr<float>(), rounded_view(out, rows), stream);
  });
  return out;
}

int64_t FlatFused::step_rows(int64_t bytes_for_a_tile, int64_t other_bytes) const {
  const int64_t row_bytes =
      arranged_.tiles() * bytes_for_a_tile + values_.size(1) * 2 + 32 + other_bytes;
  return std::max<int64_t>(1, std::min(scratch_bytes_ / 2, kMostStepBytes) / row_bytes);
}

std::tuple<Tensor, Tensor> FlatFused::assign(const Tensor& all_rows,
                                             const Float16Rows* ready) const {
  const int64_t count = all_rows.size(0), tiles = arranged_.tiles();
  // At worst, each row is a padded crowd of its own.
  const int64_t step =
      std::min(count, step_rows(pq::kTileGroups * sizeof(uint64_t) + sizeof(pq::TileBounds),
                                pq::Crowds::kRowsAtOnce * sizeof(int32_t)));
  const Tensor labels = empty_on(all_rows, {count}, at::kInt);
  const Tensor distances = empty_on(all_rows, {count}, at::kFloat);
  const Tensor masks = empty_on(all_rows, {tiles, step, pq::kTileGroups}, at::kLong);
  const Tensor bounds = empty_on(all_rows, {tiles, step, kFloatsIn<pq::TileBounds>}, at::kFloat);
  const pq::Candidates candidates{data_as<uint64_t>(masks), data_as<pq::TileBounds>(bounds)};
  pq::Crowds crowds{nullptr, nullptr, arranged_.count};
  const Tensor lists = empty_on(all_rows, {crowds.count() + 1 + crowds.most_rows(step)}, at::kInt);
  crowds.starts = data_as<int32_t>(lists);
  crowds.rows = crowds.starts + crowds.count() + 1;
  for (int64_t start = 0; start < count; start += step) {
    const Tensor part = all_rows.slice(0, start, start + step);
    const pq::Vectors rows = vectors_view(part);
    const Float16Rows source = ready != nullptr ? *ready : rounded(part);
    const pq::RoundedRows x = rounded_view(source, rows, ready != nullptr ? start : 0);
    const pq::NearestSearch search{rows,
                                   x.roundings,
                                   vectors_view(vectors_),
                                   arranged_,
                                   candidates,
                                   crowds,
                                   data_as<int32_t>(labels) + start,
                                   data_as<float>(distances) + start};
    on_hopper(all_rows, [&](auto stream) {
      pq::mark_nearest_cuda(x, arranged_, candidates, stream);
      pq::choose_nearest_cuda(search, stream);
      pq::choose_in_crowds_cuda(search, stream);
    });
  }
  return {labels, distances};
}

Tensor FlatFused::radii(const pq::RoundedRows& rows, const Tensor& usable, Wanted wanted) const {
  const auto floats = vectors_.options();
  if (wanted.count == 0) {
    return at::full({rows.count}, -pq::kInfinity, floats).masked_fill_(usable, wanted.radius);
  }
  const int64_t columns = arranged_.tiles() * kBoundsInATile;
  if (wanted.count > columns) return at::full({rows.count}, pq::kInfinity, floats);
  const Tensor bounds = at::empty({rows.count, columns}, floats);
  on_hopper(vectors_, [&](auto stream) {
    pq::bound_distances_cuda(rows, arranged_, data_as<float>(bounds), stream);
  });
  return std::get<0>(bounds.topk(wanted.count, 1, /*largest=*/false, /*sorted=*/false)).amax(1);
}

void FlatFused::find_candidates(const Tensor& rows, Wanted wanted, TakePart take) const {
  // The bounds, and twice as much for choosing among them.
  const int64_t bound_bytes = wanted.count == 0 ? 0 : 3 * kBoundsInATile * sizeof(float);
  find_in_steps(rows, 0, step_rows(pq::kTileGroups * sizeof(uint64_t) + bound_bytes), wanted, take);
}

void FlatFused::find_in_steps(const Tensor& all_rows, int64_t first, int64_t step, Wanted wanted,
                              TakePart take) const {
  const int64_t most_pairs = std::max<int64_t>(1, scratch_bytes_ / 2 / kBytesForAPair);
  for (int64_t start = 0; start < all_rows.size(0); start += step) {
    const Tensor rows = all_rows.slice(0, start, start + step);
    Float16Rows source = rounded(rows);
    const pq::RoundedRows x = rounded_view(source, vectors_view(rows));
    const Tensor usable = field_of_roundings(source, offsetof(pq::Rounding, usable)).ne(0);
    const Tensor limits = radii(x, usable, wanted);
    Tensor masks = empty_on(rows, {arranged_.tiles(), x.count, pq::kTileGroups}, at::kLong);
    const Tensor counts = at::zeros({2}, masks.options());
    on_hopper(rows, [&](auto stream) {
      pq::mark_within_cuda(x, arranged_, floats_of(limits), data_as<uint64_t>(masks), stream);
      pq::list_candidates_cuda(data_as<uint64_t>(masks), x.count, arranged_,
                               data_as<int64_t>(counts), nullptr, stream);
    });
    source = {};
    const auto count = counts[0].item<int64_t>();
    if (count > most_pairs && x.count > 1) {
      masks.reset();
      const int64_t shorter = ceil_div(x.count, ceil_div(count, most_pairs));
      find_in_steps(rows, first + start, shorter, wanted, take);
      continue;
    }
    const Tensor pairs = empty_on(rows, {count}, at::kLong);
    on_hopper(rows, [&](auto stream) {
      pq::list_candidates_cuda(data_as<uint64_t>(masks), x.count, arranged_,
                               data_as<int64_t>(counts) + 1, data_as<int64_t>(pairs), stream);
    });
    take({first + start, usable, std::get<0>(pairs.sort())});
  }
}

}  // namespace hotops::ops
