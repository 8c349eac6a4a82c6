// Orders points by balanced splits along their coordinate of largest variance. The order decides
// only how fast a search is, never its result.
#include <algorithm>
#include <numeric>
#include <span>

#include "core/common/parallel_for.h"
#include "core/pq/search.h"

namespace hotops::pq {
namespace {

constexpr int kVarianceSample = 128;
constexpr int kCodewordsPerSector = 8;

struct Point {
  float key;
  int32_t index;
};

using Range = std::span<Point>;

int widest_column(const Codewords& codewords, const Codes& codes, Range points) {
  const int width = codewords.width;
  const size_t step = ceil_div<size_t>(points.size(), kVarianceSample);
  std::vector<float> sums(codewords.columns());
  std::vector<float> squares(codewords.columns());
  for (size_t p = step; p < points.size(); p += step) {
    for (int subspace = 0; subspace < codewords.m; ++subspace) {
      // Measuring from one of the points keeps a large offset from hiding the variance.
      const float* origin = codewords.at(subspace, codes[points[0].index][subspace]);
      const float* piece = codewords.at(subspace, codes[points[p].index][subspace]);
      for (int i = 0; i < width; ++i) {
        const float offset = piece[i] - origin[i];
        sums[subspace * width + i] += offset;
        squares[subspace * width + i] += offset * offset;
      }
    }
  }
  const auto sampled = static_cast<float>(ceil_div(points.size(), step));
  for (size_t i = 0; i < sums.size(); ++i) squares[i] -= sums[i] * sums[i] / sampled;
  return static_cast<int>(std::max_element(squares.begin(), squares.end()) - squares.begin());
}

// Returns the size of the first part, which holds whole subtrees.
size_t split(const Codewords& codewords, const Codes& codes, size_t leaf_size, Range points) {
  size_t subtree = leaf_size;
  while (subtree * kFanOut < points.size()) subtree *= kFanOut;
  const size_t middle = ceil_div(points.size(), 2 * subtree) * subtree;

  const int column = widest_column(codewords, codes, points);
  const int subspace = column / codewords.width;
  const int i = column % codewords.width;
  for (Point& point : points) point.key = codewords.at(subspace, codes[point.index][subspace])[i];
  std::ranges::nth_element(points, points.begin() + middle, {}, &Point::key);
  return middle;
}

std::vector<int32_t> spatial_order(const Codewords& codewords, const Codes& codes, size_t leaf_size,
                                   int threads) {
  constexpr int64_t kValuesPerTask = 1 << 18;
  std::vector<Point> points(codes.count);
  for (int32_t index = 0; index < codes.count; ++index) points[index].index = index;

  for (std::vector<Range> level{points}; !level.empty();) {
    std::erase_if(level, [&](Range range) { return range.size() <= leaf_size; });
    const auto ranges = static_cast<int64_t>(level.size());
    std::vector<Range> halves(2 * ranges);
    const int64_t grain = kValuesPerTask * ranges / (codes.count * codewords.columns());
    parallel_for(ranges, grain, threads, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        const size_t middle = split(codewords, codes, leaf_size, level[r]);
        halves[2 * r] = level[r].first(middle);
        halves[2 * r + 1] = level[r].subspan(middle);
      }
    });
    level = std::move(halves);
  }

  std::vector<int32_t> order(codes.count);
  std::ranges::transform(points, order.begin(), &Point::index);
  return order;
}

}  // namespace

LeafLayout lay_out_leaves(const Codewords& codewords, const Codes& centers, int threads) {
  const int m = codewords.m;
  const int k = codewords.k;
  LeafLayout layout;

  std::vector<uint8_t> every_code(k);
  std::iota(every_code.begin(), every_code.end(), 0);
  std::vector<uint8_t> rank_of(static_cast<size_t>(m) * k);
  for (int subspace = 0; subspace < m; ++subspace) {
    const Codewords own{{1, k, codewords.width}, codewords.at(subspace, 0)};
    const auto order = spatial_order(own, {every_code.data(), k, 1}, kCodewordsPerSector, 1);
    for (int rank = 0; rank < k; ++rank) rank_of[subspace * k + order[rank]] = rank;
    layout.codeword_order.insert(layout.codeword_order.end(), order.begin(), order.end());
  }

  layout.labels = spatial_order(codewords, centers, kFanOut, threads);
  const int64_t slots = ceil_div<int64_t>(centers.count, kSlotMultiple) * kSlotMultiple;
  layout.labels.resize(slots, int32_t{layout.labels.back()});

  const int words = Leaves::words(m);
  layout.ranks.resize(slots * words);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const uint8_t* center = centers[layout.labels[slot]];
    uint32_t* ranks = layout.ranks.data() + slot / kFanOut * words * kFanOut + slot % kFanOut;
    for (int subspace = 0; subspace < m; ++subspace) {
      const uint32_t rank = rank_of[subspace * k + center[subspace]];
      ranks[subspace / 4 * kFanOut] |= rank << (subspace % 4 * 8);
    }
  }
  return layout;
}

}  // namespace hotops::pq
