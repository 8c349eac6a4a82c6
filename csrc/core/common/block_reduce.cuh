#pragma once

#include "core/common/launch.cuh"

namespace hotops {

// Every thread of a block of one dim calls it, and gets the result. `partial` is shared memory with
// a value for each warp, and may be used again only after another barrier.
template <class Value, class Combine>
__device__ Value reduce_in_block(Value value, Value* partial, const Combine& combine) {
#pragma unroll
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, lanes));
  }
  if (threadIdx.x % kWarpSize == 0) partial[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, partial[warp]);
  return value;
}

}  // namespace hotops
