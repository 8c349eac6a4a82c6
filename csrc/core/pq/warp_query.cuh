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

// Hides how a value was made. Otherwise the compiler saves registers by making it again at each
// use.
template <class T>
__device__ __forceinline__ const T* kept_in_registers(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// With a constant kM the query stays in registers; with 0 it is read again at every visit.
template <int kM>
class WarpQuery {
 public:
  __device__ WarpQuery(const Leaves& leaves, const uint8_t* code)
      : leaves_(leaves), code_(code), ranks_(kept_in_registers(leaves.ranks + threadIdx.x)) {
#pragma unroll
    for (int subspace = 0; subspace < kM; ++subspace) {
      rows_[subspace] = kept_in_registers(read_row(subspace));
    }
  }

  __device__ int m() const { return kM > 0 ? kM : leaves_.m; }

  __device__ const float* row(int subspace) const {
    if constexpr (kM > 0) return rows_[subspace];
    return read_row(subspace);
  }

  // The bits of the smallest distance so far.
  __device__ uint32_t best() const { return best_; }

  __device__ void visit_leaf(uint32_t leaf) {
    const uint32_t distance = bits_of(distance_in(leaf));
    if (!__any_sync(~0u, distance <= best_)) return;
    best_ = warp_min(distance);
    if (distance != best_) return;
    // Labels are read only to break a tie, and at the end.
    const uint32_t slot = leaf * kFanOut + threadIdx.x;
    if (distance != own_distance_ || leaves_.labels[slot] < leaves_.labels[own_slot_]) {
      own_slot_ = slot;
    }
    own_distance_ = distance;
  }

  __device__ void write(const Search& search, int64_t index) const {
    const uint32_t label = warp_min(own_distance_ == best_ ? leaves_.labels[own_slot_] : ~0u);
    if (threadIdx.x != 0) return;
    search.labels[index] = static_cast<int32_t>(label);
    search.distances[index] = from_bits(best_);
  }

 private:
  static constexpr int kUnrolledWords = kM > 0 ? Leaves::words(kM) : 2;

  __device__ const float* read_row(int subspace) const {
    return leaves_.row(subspace, __ldg(code_ + subspace));
  }

  __device__ float distance_in(uint32_t leaf) const {
    const uint32_t words = Leaves::words(m());
    const uint32_t* ranks = ranks_ + size_t{leaf} * (words * kFanOut);
    float sum = -0.f;  // which the compiler may drop from the first addition
#pragma unroll kUnrolledWords
    for (int word = 0; word < words; ++word) {
      const uint32_t four = __ldg(ranks + word * kFanOut);
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const int subspace = 4 * word + byte;
        if (subspace >= m()) break;
        sum += __ldg(row(subspace) + __byte_perm(four, 0, 0x4440 + byte));
      }
    }
    return sum;
  }

  const Leaves& leaves_;
  const uint8_t* code_;
  const uint32_t* ranks_;  // this lane's
  const float* rows_[kM > 0 ? kM : 1];
  uint32_t best_ = bits_of(kInfinity);
  uint32_t own_distance_ = ~0u;  // the last best distance that this lane found
  uint32_t own_slot_ = 0;
};

// Warps are independent. A small block leaves few of them idle behind its slowest query.
inline constexpr int kQueryWarps = 2;

inline LaunchShape query_launch_shape(int64_t warps) {
  return {grid_extent(ceil_div<int64_t>(warps, kQueryWarps)), dim3(kWarpSize, kQueryWarps)};
}

__device__ __forceinline__ int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * kQueryWarps + threadIdx.y;
}

}  // namespace hotops::pq
