// A thread's accumulators are scattered pairs of columns. This rounds them and passes them through
// the warp's scratch, a stripe of 8 whole rows at a time, so that an epilogue can work on packs in
// a short loop.
#pragma once

#include "core/gemm/pipeline.cuh"
#include "core/gemm/ptx/copy.cuh"

namespace hotops::gemm {

inline constexpr int kStripeRows = 8;
// This many lanes cover 128 bytes of a row, so a warp covers half a stripe at a time.
inline constexpr int kRowLanes = 8;

template <class T, class Void>
__device__ __forceinline__ auto* row_of(StridedRows<Void> matrix, int64_t row) {
  using Value = std::conditional_t<std::is_const_v<Void>, const T, T>;
  return static_cast<Value*>(matrix.data) + row * matrix.stride;
}

template <class T, class Shape>
class Stripes {
 public:
  static constexpr int kCount = 2 * Shape::kSlabs;

  __device__ Stripes(const Accumulators<Shape>& accumulators, uint32_t scratch)
      : scratch_(scratch) {
#pragma unroll
    for (int i = 0; i < kCount * kPacks; ++i) {
      const float* sums =
          &accumulators.sums[i / kPacks / 2][4 * (i % kPacks) + 2 * (i / kPacks % 2)];
      pairs_[i / kPacks][i % kPacks] = same_bits<uint32_t>(narrow<T>(Floats<2>{sums[0], sums[1]}));
    }
  }

  // Without those of a slab that lies outside the result.
  __device__ static int count(const Tile& tile) { return tile.rows > kSlabRows ? kCount : 2; }

  // In the tile.
  __device__ static int first_row(int stripe) {
    return Accumulators<Shape>::row(stripe / 2, stripe % 2);
  }

  // The whole warp puts this stripe in the scratch.
  __device__ void stage(int stripe) const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();
    // Registers can't be indexed at run time.
#pragma unroll
    for (int known = 0; known < kCount; ++known) {
      if (known != stripe) continue;
#pragma unroll
      for (int pack = 0; pack < kPacks; pack += 4) {
        ptx::store_matrices(address(lane % 8, (pack + lane / 8) * kAlignment),
                            &pairs_[known][pack]);
      }
    }
    __syncwarp();
  }

  // `row` is counted in the staged stripe, and `column` in the tile.
  __device__ Pack<T, kAlignment> pack(int row, int column) const {
    return read_slot<kAlignment, T>(address(row, column));
  }

  // Copies the tile to its place in a result of that many columns.
  __device__ void store(const Tile& tile, StridedRows<void> result, int columns) const {
    constexpr int kStep = kRowLanes * kAlignment;
    const int first = threadIdx.x % kRowLanes * kAlignment;
#pragma unroll
    for (int stripe = 0; stripe < kCount; ++stripe) {
      if (stripe >= count(tile)) return;
      stage(stripe);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = half * kStripeRows / 2 + threadIdx.x % kWarpSize / kRowLanes;
        const int inside = first_row(stripe) + row < tile.rows ? columns - tile.n : 0;
        T* const to = row_of<T>(result, tile.result_row + first_row(stripe) + row) + tile.n + first;
#pragma unroll
        for (int column = 0; column < Shape::kColumns; column += kStep) {
          ptx::store_if(first + column < inside, to + column, pack(row, first + column));
        }
      }
    }
  }

 private:
  static constexpr int kPacks = Shape::kColumns / kAlignment;

  __device__ uint32_t address(int row, int column) const {
    return scratch_ + row * kScratchPitch<Shape> + 2 * column;
  }

  uint32_t scratch_;
  uint32_t pairs_[kCount][kPacks];
};

}  // namespace hotops::gemm
