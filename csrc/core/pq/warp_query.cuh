// One query, held by a warp whose lanes are the centres of a leaf or the children of a node.
#pragma once

#include "core/common/launch.cuh"
#include "core/pq/search.h"

namespace hotops::pq {

static_assert(kFanOut == kWarpSize);

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  for (int step = 1; step < kWarpSize; step *= 2) {
    value = min(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
#endif
}

// If kM > 0, registers hold the low 32 address bits of the query's table rows, so the tables must
// lie in one segment. If kM is 0, m is a run-time value and the query is reread at every visit.
template <int kM>
class WarpQuery {
 public:
  // A leaf's index and, if kM > 0, its prefetched ranks.
  struct Leaf {
    uint32_t index;
    uint32_t ranks[kM > 0 ? Leaves::words(kM) : 1];
  };

  __device__ WarpQuery(const Leaves& leaves, const uint8_t* code)
      : leaves_(leaves), code_(code), ranks_(leaves.ranks + threadIdx.x) {
    // The empty asm statements stop the compiler from recomputing these values at each use.
    asm("" : "+l"(ranks_));
#pragma unroll
    for (int subspace = 0; subspace < kM; ++subspace) {
      rows_[subspace] = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(read_row(subspace)));
      asm("" : "+r"(rows_[subspace]));
    }
  }

  __device__ int m() const { return kM > 0 ? kM : leaves_.m; }

  template <class T>
  __device__ T in_row(int subspace, uint32_t place) const {
    if constexpr (kM > 0) return in_segment<T>(rows_[subspace] + place * uint32_t{sizeof(T)});
    return __ldg(reinterpret_cast<const T*>(read_row(subspace)) + place);
  }

  // The bits of the smallest distance so far.
  __device__ uint32_t best() const { return best_; }

  __device__ Leaf fetch(uint32_t index) const {
    Leaf leaf{index};
#pragma unroll
    for (int word = 0; word < Leaves::words(kM); ++word) leaf.ranks[word] = read_ranks(index, word);
    return leaf;
  }

  __device__ void visit(const Leaf& leaf) {
    const uint32_t distance = bits_of(distance_in(leaf));
    if (!__any_sync(~0u, distance <= best_)) return;
    // Labels are read only to break a tie, and at the end.
    const uint32_t least = warp_min(distance);
    const uint32_t slot = leaf.index * kFanOut + threadIdx.x;
    const uint32_t own = distance == least ? slot : kNoSlot;
    if (least < best_) {
      best_ = least;
      own_slot_ = own;
    } else if (__any_sync(~0u, label_of(own) < label_of(own_slot_))) {
      own_slot_ = label_of(own) < label_of(own_slot_) ? own : own_slot_;
    }
  }

  __device__ void write(const Search& search, int64_t index) const {
    const uint32_t label = warp_min(label_of(own_slot_));
    // All lanes write the same values. A branch on threadIdx would make the compiler add a
    // divergence check to each warp reduction.
    search.labels[index] = static_cast<int32_t>(label);
    search.distances[index] = from_bits(best_);
  }

 private:
  static constexpr int kUnrolledWords = kM > 0 ? Leaves::words(kM) : 2;
  static constexpr uint32_t kNoSlot = ~0u;

  __device__ uint32_t label_of(uint32_t slot) const {
    return slot == kNoSlot ? ~0u : __ldg(leaves_.labels + slot);
  }

  __device__ const float* read_row(int subspace) const {
    return leaves_.row(subspace, __ldg(code_ + subspace));
  }

  __device__ uint32_t read_ranks(uint32_t leaf, int word) const {
    return __ldg(ranks_ + size_t{leaf} * (Leaves::words(m()) * kFanOut) + word * kFanOut);
  }

  // 64-bit address arithmetic would take a fifth of the search's time.
  template <class T>
  __device__ T in_segment(uint32_t low) const {
    const auto high = static_cast<uint32_t>(segment_of(leaves_.tables));
    const T* address;
    asm("mov.b64 %0, {%1, %2};" : "=l"(address) : "r"(low), "r"(high));
    return __ldg(address);
  }

  __device__ float distance_in(const Leaf& leaf) const {
    float sum = -0.f;  // unlike +0, this lets the compiler drop the first addition
#pragma unroll kUnrolledWords
    for (int word = 0; word < Leaves::words(m()); ++word) {
      const uint32_t four = kM > 0 ? leaf.ranks[word] : read_ranks(leaf.index, word);
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const int subspace = 4 * word + byte;
        if (subspace >= m()) break;
        if constexpr (kM > 0) {
          // One instruction picks the rank, scales it and adds the row.
          sum +=
              in_segment<float>(__dp4a(four, uint32_t{sizeof(float)} << 8 * byte, rows_[subspace]));
        } else {
          sum += in_row<float>(subspace, __byte_perm(four, 0, 0x4440 + byte));
        }
      }
    }
    return sum;
  }

  const Leaves& leaves_;
  const uint8_t* code_;
  const uint32_t* ranks_;  // this lane's
  uint32_t rows_[kM > 0 ? kM : 1];
  uint32_t best_ = bits_of(kInfinity);
  uint32_t own_slot_ = kNoSlot;  // this lane's centre at the best distance, if it has one
};

// Warps are independent. A small block leaves few of them idle behind its slowest query.
inline constexpr int kQueryWarps = 2;

inline LaunchShape query_launch_shape(int64_t warps, int block_warps = kQueryWarps) {
  return {grid_extent(ceil_div<int64_t>(warps, block_warps)), dim3(kWarpSize, block_warps)};
}

__device__ __forceinline__ int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * kQueryWarps + threadIdx.y;
}

}  // namespace hotops::pq
