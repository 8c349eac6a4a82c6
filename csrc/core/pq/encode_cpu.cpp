// Each SIMD lane holds one row, so the arg-min needs no reduction across lanes.
#include <algorithm>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/encode.h"
#include "core/pq/lanes.h"

namespace hotops::pq {
namespace {

constexpr int kAccumulators = 8;
constexpr int64_t kProductsPerTask = 1 << 22;

// pieces: [width, kLanes]
void find_nearest(const Encoding& encoding, int subspace, const float* pieces,
                  LaneMinima& nearest) {
  const int width = encoding.shape.width;
  for (int first = 0; first < encoding.shape.k; first += kAccumulators) {
    const int in_group = first % kCodewordGroup;
    const float* codewords =
        encoding.codewords_of(subspace) + int64_t{first - in_group} * width + in_group;
    FloatLanes sums[kAccumulators] = {};
    for (int i = 0; i < width; ++i, codewords += kCodewordGroup) {
#pragma GCC unroll 8
      for (int c = 0; c < kAccumulators; ++c) {
        const FloatLanes difference = lanes_at(pieces + i * kLanes) - codewords[c];
        sums[c] += difference * difference;
      }
    }
#pragma GCC unroll 8
    for (int c = 0; c < kAccumulators; ++c) nearest.offer(sums[c], first + c);
  }
}

void encode_range(const Encoding& encoding, int64_t begin, int64_t end) {
  const auto [m, k, width] = encoding.shape;
  std::vector<float> pieces(static_cast<size_t>(width) * kLanes);
  for (int subspace = 0; subspace < m; ++subspace) {
    for (int64_t first = begin; first < end; first += kLanes) {
      const int lanes = static_cast<int>(std::min<int64_t>(kLanes, end - first));
      for (int lane = 0; lane < lanes; ++lane) {
        for (int i = 0; i < width; ++i) {
          pieces[i * kLanes + lane] = encoding.rows.at(first + lane, subspace * width + i);
        }
      }
      LaneMinima nearest;
      find_nearest(encoding, subspace, pieces.data(), nearest);
      for (int lane = 0; lane < lanes; ++lane) {
        encoding.codes[(first + lane) * m + subspace] = nearest.indices[lane];
        encoding.errors[(first + lane) * m + subspace] = nearest.distances[lane];
      }
    }
  }
}

}  // namespace

void encode_cpu(const Encoding& encoding, int threads) {
  const int64_t products = int64_t{kLanes} * encoding.shape.columns() * encoding.shape.k;
  parallel_for(
      encoding.rows.count, kLanes * ceil_div(kProductsPerTask, products), threads,
      [&](int64_t begin, int64_t end) { vectorized([&] { encode_range(encoding, begin, end); }); });
}

}  // namespace hotops::pq
