// For kernels that give each row to one warp or part of one. They load packs if the width is a
// multiple of the pack size, and single values otherwise.
#pragma once

#include <algorithm>
#include <bit>

#include "core/common/row_reduce.cuh"

namespace hotops {

inline constexpr int kSubwarpBlock = 128;

// Calls body.operator()<N>() with kPack if it divides the width, and otherwise with 1.
template <int kPack, class Body>
void dispatch_pack(int64_t width, const Body& body) {
  width % kPack == 0 ? body.template operator()<kPack>() : body.template operator()<1>();
}

inline LaunchShape subwarp_launch(int64_t rows, int64_t packs_per_row) {
  const unsigned lanes = std::bit_ceil<unsigned>(std::clamp<int64_t>(packs_per_row, 1, kWarpSize));
  const unsigned groups = kSubwarpBlock / lanes;
  return {grid_extent(ceil_div<int64_t>(rows, groups)), dim3(lanes, groups)};
}

__device__ __forceinline__ int64_t subwarp_row() {
  return int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
}

// Calls body(column) on this thread's packs of a row.
template <int N, class Body>
__device__ __forceinline__ void for_each_column(int width, const Body& body) {
#pragma unroll 4
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) body(column);
}

template <int N>
__device__ __forceinline__ float dot(const Floats<N>& a, const Floats<N>& b) {
  return sum_of(generate<N>([&](int i) { return a[i] * b[i]; }));
}

}  // namespace hotops
