// A thread's accumulators are scattered pairs of columns. This rounds them and passes them through
// the warp's scratch, 8 whole rows at a time, so that an epilogue can work on packs in a short loop.
#pragma once

#include "core/gemm/pipeline.cuh"
#include "core/gemm/ptx/copy.cuh"

namespace hotops::gemm {

inline constexpr int kStripeRows = 8;

template <class T, class Shape>
struct Stripe {
  uint32_t scratch;
  int first_row;  // in the tile

  // `row` is counted in the stripe, and `column` in the tile.
  __device__ uint32_t address(int row, int column) const {
    return scratch + row * kScratchPitch<Shape> + 2 * column;
  }

  __device__ Floats<kAlignment> pack(int row, int column) const {
    return widen(read_slot<kAlignment, T>(address(row, column)));
  }

  // By the whole warp. Each lane starts to copy a part of a row, unless its `count` is 0 or less.
  __device__ void store(T* to, int row, int column, int count) const {
    ptx::fence_async_proxy();
    __syncwarp();
    if (count > 0) ptx::store_bytes(to, address(row, column), 2 * count);
  }
};

template <class T>
__device__ __forceinline__ T* row_of(Rows<void> matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

template <class T>
__device__ __forceinline__ const T* row_of(Rows<const void> matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.stride;
}

// The whole warp calls visit(stripe) for each of its stripes that starts inside the result.
template <class T, class Shape, class Visit>
__device__ __forceinline__ void for_each_stripe(const Tile& tile,
                                                const Accumulators<Shape>& accumulators,
                                                uint32_t scratch, const Visit& visit) {
  constexpr int kStripes = 2 * Shape::kSlabs;
  constexpr int kPacks = Shape::kColumns / kAlignment;
  uint32_t pairs[kStripes][kPacks];
#pragma unroll
  for (int i = 0; i < kStripes * kPacks; ++i) {
    const float* sums = &accumulators.sums[i / kPacks / 2][4 * (i % kPacks) + 2 * (i / kPacks % 2)];
    pairs[i / kPacks][i % kPacks] = same_bits<uint32_t>(narrow<T>(Floats<2>{sums[0], sums[1]}));
  }
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int index = 0; index < kStripes; ++index) {
    const Stripe<T, Shape> stripe{scratch, accumulators.row(index / 2, index % 2)};
    if (stripe.first_row >= tile.rows) return;
    ptx::await_store_reads();
    __syncwarp();
    // Registers can't be indexed at run time.
#pragma unroll
    for (int known = 0; known < kStripes; ++known) {
      if (known != index) continue;
#pragma unroll
      for (int pack = 0; pack < kPacks; pack += 4) {
        ptx::store_matrices(stripe.address(lane % 8, (pack + lane / 8) * kAlignment),
                            &pairs[known][pack]);
      }
    }
    __syncwarp();
    visit(stripe);
  }
}

}  // namespace hotops::gemm
