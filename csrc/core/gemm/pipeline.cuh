// A block's shared memory: a ring of stages that each hold one step of A and B, their barriers, and
// scratch for the epilogue.
#pragma once

#include "core/common/async_copy.cuh"
#include "core/gemm/ptx/barrier.cuh"
#include "core/gemm/ptx/wgmma.cuh"
#include "core/gemm/tile.cuh"

namespace hotops::gemm {

// A warp's scratch holds 8 rows of a tile in 16 bits. The padding spreads them over the banks.
template <class Shape>
inline constexpr int kScratchPitch = 2 * Shape::kColumns + 16;

// Each thread has its own position in the ring.
template <class Shape>
class Pipeline {
 public:
  static constexpr int kABytes = kTileRows * ptx::kPanelRowBytes;
  static constexpr int kBBytes = Shape::kColumns * ptx::kPanelRowBytes;
  static constexpr int kScratchStart = Shape::kStages * (kABytes + kBBytes);
  static constexpr int kBarrierStart = kScratchStart + 8 * 8 * kScratchPitch<Shape>;
  static constexpr int kSharedBytes = kBarrierStart + 8 * (2 * Shape::kStages + 2);

  __device__ Pipeline() {
    extern __shared__ __align__(1024) std::byte swizzle_aligned[];
    base_ = shared_address(swizzle_aligned);
  }

  // By one thread, before the cluster synchronises.
  __device__ void init_barriers() const {
    for (int stage = 0; stage < Shape::kStages; ++stage) {
      ptx::init_barrier(barrier(stage), 1);
      // A block loads into both blocks' stages, so it waits for the warps of both.
      ptx::init_barrier(barrier(Shape::kStages + stage), kClusterBlocks * 8 / Shape::kSlabs);
    }
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) ptx::init_barrier(turn(warpgroup), 4);
    ptx::fence_async_proxy();
  }

  __device__ uint32_t a() const { return base_ + stage_ * (kABytes + kBBytes); }
  __device__ uint32_t b() const { return a() + kABytes; }
  __device__ uint32_t full() const { return barrier(stage_); }
  __device__ uint32_t empty() const { return barrier(Shape::kStages + stage_); }
  // Passes when it is this warpgroup's turn at the tensor cores.
  __device__ uint32_t turn(int warpgroup) const { return barrier(2 * Shape::kStages + warpgroup); }
  __device__ uint32_t scratch(int warp) const {
    return base_ + kScratchStart + warp * 8 * kScratchPitch<Shape>;
  }

  __device__ void await_full() const { ptx::await_phase(full(), parity_); }
  __device__ void await_empty() const { ptx::await_phase(empty(), parity_ ^ 1); }

  __device__ void advance() {
    if (++stage_ < Shape::kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  __device__ void skip(unsigned steps) {
    parity_ ^= (stage_ + steps) / Shape::kStages & 1;
    stage_ = (stage_ + steps) % Shape::kStages;
  }

 private:
  __device__ uint32_t barrier(int index) const { return base_ + kBarrierStart + 8 * index; }

  uint32_t base_;
  uint32_t stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace hotops::gemm
