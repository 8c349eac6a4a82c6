// Brute-force search with one query in each SIMD lane. The queries' table rows are interleaved, so
// one vector load does a look-up for all of them.
#include <algorithm>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/dense.h"
#include "core/pq/lanes.h"

namespace hotops::pq {
namespace {

constexpr int kVectors = 2;
constexpr int kBatch = kVectors * kLanes;
// Independent sums hide the latency of their additions.
constexpr int kCenters = 4;
constexpr int64_t kLookUpsPerTask = 1 << 18;

struct alignas(kBatch * sizeof(float)) Entries {
  float of_query[kBatch];
};

void find_nearest(const Entries* entries, int k, const Codes& centers,
                  LaneMinima (&nearest)[kVectors]) {
  for (int64_t first = 0; first < centers.count; first += kCenters) {
    // Pad by repeating the last centre. A repeat only ties, so it is never chosen.
    const uint8_t* codes[kCenters];
    for (int c = 0; c < kCenters; ++c) codes[c] = centers[std::min(first + c, centers.count - 1)];
    FloatLanes sums[kCenters][kVectors] = {};
    for (int subspace = 0; subspace < centers.m; ++subspace) {
#pragma GCC unroll 4
      for (int c = 0; c < kCenters; ++c) {
        const float* entry = entries[subspace * k + codes[c][subspace]].of_query;
        for (int v = 0; v < kVectors; ++v) sums[c][v] += lanes_at(entry + v * kLanes);
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kCenters; ++c) {
      for (int v = 0; v < kVectors; ++v) nearest[v].offer(sums[c][v], static_cast<int>(first + c));
    }
  }
}

void search_range(const float* tables, int k, const Codes& centers, const Search& search,
                  int64_t begin, int64_t end) {
  std::vector<Entries> entries(static_cast<size_t>(centers.m) * k);
  for (int64_t first = begin; first < end; first += kBatch) {
    const int queries = static_cast<int>(std::min<int64_t>(kBatch, end - first));
    for (int subspace = 0; subspace < centers.m; ++subspace) {
      for (int q = 0; q < queries; ++q) {
        const float* row =
            tables + (int64_t{subspace} * k + search.queries[first + q][subspace]) * k;
        for (int code = 0; code < k; ++code) entries[subspace * k + code].of_query[q] = row[code];
      }
    }
    LaneMinima nearest[kVectors];
    find_nearest(entries.data(), k, centers, nearest);
    for (int q = 0; q < queries; ++q) {
      search.labels[first + q] = nearest[q / kLanes].indices[q % kLanes];
      search.distances[first + q] = nearest[q / kLanes].distances[q % kLanes];
    }
  }
}

}  // namespace

void search_dense_cpu(const float* tables, int k, const Codes& centers, const Search& search,
                      int threads) {
  const int64_t batches = ceil_div(kLookUpsPerTask, (centers.count + kBatch * k) * centers.m);
  parallel_for(search.queries.count, batches * kBatch, threads, [&](int64_t begin, int64_t end) {
    vectorized([&] { search_range(tables, k, centers, search, begin, end); });
  });
}

}  // namespace hotops::pq
