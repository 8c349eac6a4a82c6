// The exact half of the flat index on the GPU. It reads each row once from memory, and each
// candidate's vector from the L2 cache.
#include "core/pq/flat_cuda.h"
#include "core/pq/flat_loads.cuh"

namespace hotops::pq {
namespace {

constexpr int kMeasuringWarps = 4;
constexpr int kListingThreads = 256;
constexpr int kColumnsAtOnce = 32;

// The padding keeps a warp's 16-byte accesses free of bank conflicts.
using Squares = float4[kWarpSize][kColumnsAtOnce / 4 + 1];

// The distance of each lane's pair, for the first `pairs` lanes. A sum in column order is one
// thread's work, but its loads wouldn't coalesce. So 8 lanes square each pair's differences, and
// pass them to the pair's own lane through shared memory.
template <bool kAligned>
__device__ __forceinline__ float measure_in_warp(const Vectors& rows, const Vectors& vectors,
                                                 int row, int vector, int pairs, Squares& squares) {
  constexpr int kLanes = kColumnsAtOnce / 4, kPairsAtOnce = kWarpSize / kLanes;
  constexpr int kTurns = kWarpSize / kPairsAtOnce;
  const int part = threadIdx.x % kLanes, first_pair = threadIdx.x / kLanes;
  int row_of[kTurns], vector_of[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    row_of[turn] = __shfl_sync(~0U, row, turn * kPairsAtOnce + first_pair);
    vector_of[turn] = __shfl_sync(~0U, vector, turn * kPairsAtOnce + first_pair);
  }
  float sum = 0;
  for (int first = 0; first < rows.width; first += kColumnsAtOnce) {
    float4 x[kTurns], v[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int width = turn * kPairsAtOnce + first_pair < pairs ? rows.width : 0;
      x[turn] = load_four<kAligned>(rows[row_of[turn]], first + 4 * part, width);
      v[turn] = load_four<kAligned>(vectors[vector_of[turn]], first + 4 * part, width);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float4 a = x[turn], b = v[turn];
      squares[turn * kPairsAtOnce + first_pair][part] = {
          squared_difference(a.x, b.x), squared_difference(a.y, b.y), squared_difference(a.z, b.z),
          squared_difference(a.w, b.w)};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float4 terms = squares[threadIdx.x][i];
      sum = sum + terms.x + terms.y + terms.z + terms.w;
    }
    __syncwarp();
  }
  return sum;
}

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

// Goes through one row's candidates, in the tiles whose least lower bound is within `limit`.
class CandidateReader {
 public:
  __device__ CandidateReader(const Candidates& all, int64_t row, int64_t rows, int tiles)
      : masks_(all.masks + row * kTileGroups),
        bounds_(all.bounds + row),
        rows_(rows),
        tiles_(tiles) {
#pragma unroll 8
    for (int tile = 0; tile < tiles; ++tile) limit_ = fminf(limit_, bounds_[tile * rows].upper);
  }

  // The next candidate's place among the arranged vectors, or -1.
  __device__ int next() {
    while (members_ == 0) {
      if (group_ % kTileGroups != kTileGroups - 1) {
        ++group_;
      } else if (!next_tile()) {
        return -1;
      }
      members_ = __ldg(masks_ + group_ / kTileGroups * rows_ * kTileGroups + group_ % kTileGroups);
    }
    const int member = __ffsll(static_cast<long long>(members_)) - 1;
    members_ &= members_ - 1;
    return group_ * kGroupVectors + member;
  }

 private:
  static constexpr int kTilesAtOnce = 32;

  __device__ bool next_tile() {
    while (hits_ == 0) {
      if (first_tile_ + kTilesAtOnce >= tiles_) return false;
      first_tile_ += kTilesAtOnce;
      const int count = min(kTilesAtOnce, tiles_ - first_tile_);
#pragma unroll 8
      for (int i = 0; i < count; ++i) {
        hits_ |= uint32_t{bounds_[(first_tile_ + i) * rows_].lower <= limit_} << i;
      }
    }
    group_ = (first_tile_ + __ffs(static_cast<int>(hits_)) - 1) * kTileGroups;
    hits_ &= hits_ - 1;
    return true;
  }

  const uint64_t* masks_;
  const TileBounds* bounds_;
  int64_t rows_;
  int tiles_;
  float limit_ = kInfinity;
  int first_tile_ = -kTilesAtOnce;
  uint32_t hits_ = 0;  // the tiles from `first_tile_` on that are still to be read
  int group_ = kTileGroups - 1;
  uint64_t members_ = 0;  // those of `group_` that are still to be read
};

// A warp takes 32 rows. Their candidates join one queue, so that a row with many gets all lanes.
template <bool kAligned>
__global__ void __launch_bounds__(kMeasuringWarps* kWarpSize, 4)
    choose_nearest_kernel(Vectors rows, const Rounding* roundings, Vectors vectors,
                          ArrangedVectors arranged, Candidates candidates, int32_t* labels,
                          float* distances) {
  __shared__ Squares squares[kMeasuringWarps];
  __shared__ int2 queues[kMeasuringWarps][2 * kWarpSize];  // a row's lane, and a vector's place
  __shared__ unsigned long long all_best[kMeasuringWarps][kWarpSize];
  const int lane = threadIdx.x;
  const int64_t first = first_item_of_warp(), row = first + lane;
  if (first >= rows.count) return;
  // Finding the candidates takes several trips to memory, in which the row's start can arrive too.
  for (int i = 0; row < rows.count && i < min(rows.width, 2 * kColumnsAtOnce);
       i += kColumnsAtOnce) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(rows[row] + i));
  }
  int2* queue = queues[threadIdx.y];
  unsigned long long* best = all_best[threadIdx.y];
  best[lane] = nearness_key(kInfinity, 0);
  const float usable = row < rows.count ? __ldg(&roundings[row].usable) : 0;
  CandidateReader reader(candidates, row, rows.count,
                         row < rows.count ? static_cast<int>(arranged.tiles()) : 0);
  const Vectors own_rows{rows[first], kWarpSize, rows.width};

  for (int head = 0, tail = 0;;) {
    for (unsigned found = ~0U; found != 0 && tail - head < kWarpSize; tail += __popc(found)) {
      const int place = usable != 0 ? reader.next() : -1;
      found = __ballot_sync(~0U, place >= 0);
      const int slot = tail + __popc(found & ((1U << lane) - 1));
      if (place >= 0) queue[slot % (2 * kWarpSize)] = {lane, place};
    }
    __syncwarp();
    const int pairs = min(kWarpSize, tail - head);
    if (pairs == 0) break;
    const int2 pair = lane < pairs ? queue[(head + lane) % (2 * kWarpSize)] : int2{};
    const auto vector = static_cast<int>(arranged.order[pair.y]);
    const float distance =
        measure_in_warp<kAligned>(own_rows, vectors, pair.x, vector, pairs, squares[threadIdx.y]);
    if (lane < pairs) atomicMin(best + pair.x, nearness_key(distance, vector));
    const int waiting = tail - head - pairs;
    head = (head + pairs) % (2 * kWarpSize);
    tail = head + waiting;
  }
  if (row >= rows.count) return;
  labels[row] = static_cast<int32_t>(best[lane]);
  distances[row] = from_bits(best[lane] >> 32);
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

void choose_nearest_cuda(const Vectors& rows, const Rounding* roundings, const Vectors& vectors,
                         const ArrangedVectors& arranged, const Candidates& candidates,
                         int32_t* labels, float* distances, Stream stream) {
  const bool aligned = has_aligned_rows(rows) && has_aligned_rows(vectors);
  launch(aligned ? choose_nearest_kernel<true> : choose_nearest_kernel<false>,
         a_lane_for_each(rows.count), stream, rows, roundings, vectors, arranged, candidates,
         labels, distances);
}

void list_candidates_cuda(const uint64_t* masks, int64_t rows, const ArrangedVectors& arranged,
                          int64_t* count, int64_t* pairs, Stream stream) {
  const int64_t words = arranged.tiles() * rows * kTileGroups;
  launch(list_candidates_kernel,
         {grid_extent(ceil_div<int64_t>(words, kListingThreads)), kListingThreads}, stream, masks,
         rows, arranged, reinterpret_cast<unsigned long long*>(count), pairs);
}

}  // namespace hotops::pq
