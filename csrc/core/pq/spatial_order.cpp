// Balanced splits, each along the principal axis of one subspace. The tree bounds each subspace
// separately, so an axis that mixed several subspaces would give loose bounds.
#include "core/pq/spatial_order.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/lanes.h"
#include "core/pq/search.h"

namespace hotops::pq {
namespace {

constexpr int kSample = 64;
constexpr int kPowerIterations = 2;

struct Point {
  uint64_t key;
  int32_t index;
};

using Range = std::span<Point>;
using Sample = std::array<float, kSample>;

float dot(const Sample& a, const Sample& b) {
  FloatLanes sums{};
  for (int p = 0; p < kSample; p += kLanes) sums += lanes_at(&a[p]) * lanes_at(&b[p]);
  float sum = 0.f;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// An integer key in the value's order. Overflow can give NaN, which would break a sort of floats.
uint64_t sortable(float value) {
  const uint32_t bits = bits_of(value);
  return bits >> 31 != 0 ? ~bits : bits | 1u << 31;
}

class Splitter {
 public:
  Splitter(const Codewords& codewords, const Codes& codes)
      : codewords_(codewords),
        codes_(codes),
        columns_(codewords.width),
        axes_(codewords.columns()),
        spreads_(codewords.m) {
    ones_.fill(1.f);
  }

  // Moves the `middle` lowest points along the widest axis to the front.
  void split(Range points, size_t middle) {
    for (int subspace = 0; subspace < codewords_.m; ++subspace) {
      take_sample(points, subspace);
      spreads_[subspace] = find_axis(&axes_[static_cast<size_t>(subspace) * codewords_.width]);
    }
    // Many points share a codeword, so the next widest subspace breaks the ties.
    const int first = take_widest();
    const int second = take_widest();
    for (Point& point : points) point.key = position(point, first) << 32 | position(point, second);
    std::ranges::nth_element(points, points.begin() + middle, {}, &Point::key);
  }

 private:
  const float* piece_of(const Point& point, int subspace) const {
    return codewords_.at(subspace, codes_[point.index][subspace]);
  }

  void take_sample(Range points, int subspace) {
    for (int p = 0; p < kSample; ++p) {
      const float* piece = piece_of(points[p * points.size() / kSample], subspace);
      for (int i = 0; i < codewords_.width; ++i) columns_[i][p] = piece[i];
    }
    for (Sample& column : columns_) {
      const float mean = dot(column, ones_) / kSample;
      for (float& value : column) value -= mean;
    }
  }

  // Returns the sample's absolute deviation along the axis. Variance would favour axes with
  // outliers, which a split at the median does not separate.
  float find_axis(float* axis) const {
    const int width = codewords_.width;
    for (int i = 0; i < width; ++i) axis[i] = dot(columns_[i], columns_[i]);
    Sample positions = columns_[std::max_element(axis, axis + width) - axis];
    for (int iteration = 0; iteration < kPowerIterations; ++iteration) {
      double squared_length = std::numeric_limits<float>::min();
      for (int i = 0; i < width; ++i) {
        axis[i] = dot(columns_[i], positions);
        squared_length += double{axis[i]} * axis[i];
      }
      const auto inverse_length = static_cast<float>(1 / std::sqrt(squared_length));
      positions.fill(0.f);
      for (int i = 0; i < width; ++i) {
        const float weight = axis[i] *= inverse_length;
        for (int p = 0; p < kSample; ++p) positions[p] += columns_[i][p] * weight;
      }
    }
    for (float& value : positions) value = std::abs(value);
    return dot(positions, ones_);
  }

  int take_widest() {
    const auto widest = std::max_element(spreads_.begin(), spreads_.end());
    *widest = -1.f;
    return static_cast<int>(widest - spreads_.begin());
  }

  uint64_t position(const Point& point, int subspace) const {
    const float* axis = &axes_[static_cast<size_t>(subspace) * codewords_.width];
    return sortable(
        std::inner_product(axis, axis + codewords_.width, piece_of(point, subspace), 0.f));
  }

  Codewords codewords_;
  Codes codes_;
  std::vector<Sample> columns_;
  std::vector<float> axes_;
  std::vector<float> spreads_;
  Sample ones_{};
};

// The split point: near the middle, and such that the first part holds only full subtrees.
size_t middle_of(size_t size, size_t leaf_size) {
  size_t subtree = leaf_size;
  while (subtree * kFanOut < size) subtree *= kFanOut;
  return ceil_div(size, 2 * subtree) * subtree;
}

}  // namespace

std::vector<int32_t> spatial_order(const Codewords& codewords, const Codes& codes, int leaf_size,
                                   int threads) {
  constexpr int64_t kValuesPerTask = 1 << 18;
  std::vector<Point> points(codes.count);
  for (int32_t index = 0; index < codes.count; ++index) points[index].index = index;

  for (std::vector<Range> level{points}; !level.empty();) {
    std::erase_if(level, [&](Range range) { return std::ssize(range) <= leaf_size; });
    const int64_t ranges = std::ssize(level);
    std::vector<Range> halves(2 * ranges);
    const int64_t grain = kValuesPerTask * ranges / (codes.count * codewords.columns());
    parallel_for(ranges, grain, threads, [&](int64_t begin, int64_t end) {
      Splitter splitter(codewords, codes);
      for (int64_t r = begin; r < end; ++r) {
        const size_t middle = middle_of(level[r].size(), leaf_size);
        vectorized([&] { splitter.split(level[r], middle); });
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

}  // namespace hotops::pq
