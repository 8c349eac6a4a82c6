// Reads float32 rows of any width and alignment, four values at a time.
#pragma once

#include "core/common/launch.cuh"
#include "core/pq/flat.h"

namespace hotops::pq {

inline bool has_aligned_rows(const Vectors& rows) {
  return rows.width % 4 == 0 && reinterpret_cast<uintptr_t>(rows.data) % sizeof(float4) == 0;
}

// Zeros stand for the columns from `width` on.
template <bool kAligned>
__device__ __forceinline__ float4 load_four(const float* row, int column, int width) {
  if constexpr (kAligned) {
    return column < width ? __ldg(reinterpret_cast<const float4*>(row + column)) : float4{};
  } else {
    const auto at = [&](int i) { return column + i < width ? __ldg(row + column + i) : 0.F; };
    return {at(0), at(1), at(2), at(3)};
  }
}

__device__ __forceinline__ void prefetch(const float* value) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(value));
}

}  // namespace hotops::pq
