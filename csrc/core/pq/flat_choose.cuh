// How a warp measures the candidates of its 32 rows exactly, and finds each row's nearest.
#pragma once

#include <climits>
#include <utility>

#include "core/pq/flat_cuda.h"
#include "core/pq/flat_loads.cuh"

namespace hotops::pq {

inline constexpr int kMeasuringWarps = 4;
inline constexpr int kColumnsAtOnce = 32;
inline constexpr int kPrefetchedColumns = 2 * kColumnsAtOnce;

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
  const int lane = threadIdx.x % kWarpSize, part = lane % kLanes, first_pair = lane / kLanes;
  int row_of[kTurns], vector_of[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    row_of[turn] = __shfl_sync(~0U, row, turn * kPairsAtOnce + first_pair);
    vector_of[turn] = __shfl_sync(~0U, vector, turn * kPairsAtOnce + first_pair);
  }
  float sum = 0;
  for (int first = 0; first < rows.width; first += kColumnsAtOnce) {
    // Each step waits for its loads, and a row comes from memory.
    if (const int ahead = first + kPrefetchedColumns; ahead < rows.width && lane < pairs) {
      prefetch(rows[row] + ahead);
    }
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
      const float4 terms = squares[lane][i];
      sum = sum + terms.x + terms.y + terms.z + terms.w;
    }
    __syncwarp();
  }
  return sum;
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

  // How many candidates follow in the group of the last one.
  __device__ int left_in_group() const { return __popcll(members_); }

  struct Group {
    static constexpr int kNone = INT_MAX;

    int index;
    uint64_t members;
  };

  // All the candidates of the next group that has any.
  __device__ Group next_group() {
    if (!find_members()) return {Group::kNone, 0};
    return {group_, std::exchange(members_, 0)};
  }

  // The next candidate's place among the arranged vectors, or -1.
  __device__ int next() {
    if (!find_members()) return -1;
    const int member = __ffsll(static_cast<long long>(members_)) - 1;
    members_ &= members_ - 1;
    return group_ * kGroupVectors + member;
  }

 private:
  static constexpr int kTilesAtOnce = 32;

  __device__ bool find_members() {
    while (members_ == 0) {
      if (group_ % kTileGroups != kTileGroups - 1) {
        ++group_;
      } else if (!next_tile()) {
        return false;
      }
      members_ = __ldg(masks_ + group_ / kTileGroups * rows_ * kTileGroups + group_ % kTileGroups);
    }
    return true;
  }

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

struct ChoosingMemory {
  Squares squares;
  int2 queue[2 * kWarpSize];  // a row's lane, and a vector's place
  unsigned long long best[kWarpSize];
};

// Each lane gives a row, and next(), which gives its candidates and then -1. They join one queue,
// so that a row with many gets all lanes. Returns the nearness_key() of the row's nearest.
template <bool kAligned, class Next>
__device__ __forceinline__ uint64_t choose_in_warp(const NearestSearch& search, int row,
                                                   const Next& next, ChoosingMemory& memory) {
  const int lane = threadIdx.x % kWarpSize;
  memory.best[lane] = nearness_key(kInfinity, 0);
  for (int head = 0, tail = 0;;) {
    for (unsigned found = ~0U; found != 0 && tail - head < kWarpSize; tail += __popc(found)) {
      const int place = next();
      found = __ballot_sync(~0U, place >= 0);
      const int slot = tail + __popc(found & ((1U << lane) - 1));
      if (place >= 0) memory.queue[slot % (2 * kWarpSize)] = {lane, place};
    }
    __syncwarp();
    const int pairs = min(kWarpSize, tail - head);
    if (pairs == 0) return memory.best[lane];
    const int2 pair = lane < pairs ? memory.queue[(head + lane) % (2 * kWarpSize)] : int2{};
    const auto vector = static_cast<int>(search.arranged.order[pair.y]);
    const float distance = measure_in_warp<kAligned>(
        search.rows, search.vectors, __shfl_sync(~0U, row, pair.x), vector, pairs, memory.squares);
    if (lane < pairs) atomicMin(memory.best + pair.x, nearness_key(distance, vector));
    const int waiting = tail - head - pairs;
    head = (head + pairs) % (2 * kWarpSize);
    tail = head + waiting;
  }
}

__device__ __forceinline__ void write_nearest(const NearestSearch& search, int row, uint64_t key) {
  search.labels[row] = static_cast<int32_t>(key);
  search.distances[row] = from_bits(key >> 32);
}

}  // namespace hotops::pq
