// A step of a counting sort, with one atomic for all the lanes that have the same key.
#pragma once

#include "core/common/launch.cuh"

namespace hotops::pq {

// Each of `lanes` adds 1 to counts[key * stride], and gets a different one of its old values.
__device__ __forceinline__ int count_in_warp(unsigned lanes, int* counts, int key, int stride) {
  const int lane = threadIdx.x % kWarpSize;
  const unsigned alike = __match_any_sync(lanes, key);
  const int leader = __ffs(static_cast<int>(alike)) - 1;
  const int first = lane == leader ? atomicAdd(counts + int64_t{key} * stride, __popc(alike)) : 0;
  return __shfl_sync(lanes, first, leader) + __popc(alike & ((1U << lane) - 1));
}

}  // namespace hotops::pq
