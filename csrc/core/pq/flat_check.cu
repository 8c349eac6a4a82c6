// The exact half of the flat index on the GPU. It reads each row once from memory, and each
// candidate's vector from the L2 cache.
#include "core/pq/count_in_warp.cuh"
#include "core/pq/flat_choose.cuh"

namespace hotops::pq {
namespace {

constexpr int kListingThreads = 256;
// A row is crowded if one group has this many of its candidates.
constexpr int kCrowdedCandidates = 8;

__device__ __forceinline__ int64_t first_item_of_warp() {
  return (int64_t{blockIdx.x} * kMeasuringWarps + threadIdx.y) * kWarpSize;
}

LaunchShape a_lane_for_each(int64_t items) {
  return {grid_extent(ceil_div<int64_t>(items, kMeasuringWarps * kWarpSize)),
          {kWarpSize, kMeasuringWarps}};
}

template <bool kAligned>
__global__ void __launch_bounds__(kMeasuringWarps* kWarpSize, 4)
    measure_pairs_kernel(Vectors rows, Vectors vectors, const int64_t* pairs, int64_t count,
                         float* distances) {
  __shared__ Squares squares[kMeasuringWarps];
  const int64_t first = first_item_of_warp(), own = first + threadIdx.x;
  if (first >= count) return;
  const int64_t pair = own < count ? pairs[own] : 0;
  const float distance = measure_in_warp<kAligned>(
      rows, vectors, row_of_pair(pair), vector_of_pair(pair),
      static_cast<int>(std::min<int64_t>(kWarpSize, count - first)), squares[threadIdx.y]);
  if (own < count) distances[own] = distance;
}

template <bool kAligned>
__global__ void __launch_bounds__(kMeasuringWarps* kWarpSize, 4)
    choose_nearest_kernel(const __grid_constant__ NearestSearch search) {
  __shared__ ChoosingMemory memory[kMeasuringWarps];
  const Vectors& rows = search.rows;
  if (first_item_of_warp() >= rows.count) return;
  const int lane = threadIdx.x, row = static_cast<int>(first_item_of_warp()) + lane;
  const bool exists = row < rows.count;
  // Finding the candidates takes several trips to memory, in which the row's start can arrive too.
  for (int i = 0; exists && i < min(rows.width, kPrefetchedColumns); i += kColumnsAtOnce) {
    prefetch(rows[row] + i);
  }
  const float usable = exists ? __ldg(&search.roundings[row].usable) : 0;
  CandidateReader reader(search.candidates, row, rows.count,
                         exists ? static_cast<int>(search.arranged.tiles()) : 0);
  int crowd = -1;
  const auto next = [&] {
    if (usable == 0 || crowd >= 0) return -1;
    const int place = reader.next();
    if (reader.left_in_group() + 1 < kCrowdedCandidates) return place;
    crowd = search.crowds.of(place, blockIdx.x);
    return -1;
  };
  const uint64_t best = choose_in_warp<kAligned>(search, row, next, memory[threadIdx.y]);
  const unsigned crowded = __ballot_sync(~0U, crowd >= 0);
  if (crowd < 0) {
    if (exists) write_nearest(search, row, best);
    return;
  }
  const int rank = count_in_warp(crowded, search.crowds.starts, crowd, 1);
  write_nearest(search, row, nearness_key(from_bits(rank), ~crowd));
}

__global__ void __launch_bounds__(kListingThreads)
    list_candidates_kernel(const uint64_t* masks, int64_t rows, ArrangedVectors arranged,
                           unsigned long long* count, int64_t* pairs) {
  const int64_t word = int64_t{blockIdx.x} * kListingThreads + threadIdx.x;
  if (word >= arranged.tiles() * rows * kTileGroups) return;
  uint64_t members = masks[word];
  if (members == 0) return;
  auto slot = atomicAdd(count, __popcll(members));
  if (pairs == nullptr) return;
  const int64_t row = word / kTileGroups % rows, tile = word / kTileGroups / rows;
  const int64_t* order = arranged.order + tile * kTileVectors + word % kTileGroups * kGroupVectors;
  for (; members != 0; members &= members - 1) {
    pairs[slot++] = pair_key(row, order[__ffsll(static_cast<long long>(members)) - 1]);
  }
}

}  // namespace

void measure_pairs_cuda(const Vectors& rows, const Vectors& vectors, const int64_t* pairs,
                        int64_t count, float* distances, Stream stream) {
  if (count == 0) return;
  const bool aligned = has_aligned_rows(rows) && has_aligned_rows(vectors);
  launch(aligned ? measure_pairs_kernel<true> : measure_pairs_kernel<false>, a_lane_for_each(count),
         stream, rows, vectors, pairs, count, distances);
}

void choose_nearest_cuda(const NearestSearch& search, Stream stream) {
  const Crowds& crowds = search.crowds;
  check_cuda(cudaMemsetAsync(crowds.starts, 0, (crowds.count() + 1) * sizeof(int32_t), stream),
             "clearing memory");
  const bool aligned = has_aligned_rows(search.rows) && has_aligned_rows(search.vectors);
  launch(aligned ? choose_nearest_kernel<true> : choose_nearest_kernel<false>,
         a_lane_for_each(search.rows.count), stream, search);
}

void list_candidates_cuda(const uint64_t* masks, int64_t rows, const ArrangedVectors& arranged,
                          int64_t* count, int64_t* pairs, Stream stream) {
  const int64_t words = arranged.tiles() * rows * kTileGroups;
  launch(list_candidates_kernel,
         {grid_extent(ceil_div<int64_t>(words, kListingThreads)), kListingThreads}, stream, masks,
         rows, arranged, reinterpret_cast<unsigned long long*>(count), pairs);
}

}  // namespace hotops::pq
