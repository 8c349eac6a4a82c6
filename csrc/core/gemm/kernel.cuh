// The GEMM's mainloop. One warp of each block loads, and two warpgroups multiply and run the
// epilogue. The two blocks of a cluster stay in step, and each loads half of a B that they share.
//
// An epilogue is called as epilogue(tile, accumulators, scratch) by every thread that holds a part
// of the tile. `scratch` is the shared address of the warp's own. A scheduler has the members of
// BandScheduler.
#pragma once

#include "core/gemm/loader.cuh"
#include "core/gemm/scheduler.cuh"

namespace hotops::gemm {

template <class Shape>
inline constexpr bool kTakesTurns = std::is_same_v<Shape, PingPong>;

template <class T, Layout kLayout, int kSlabs, class Shape>
__device__ __forceinline__ void multiply_stage(Accumulators<Shape>& tile,
                                               const Pipeline<Shape>& pipeline, int first_slab) {
  constexpr bool kAIsKMajor = kLayout != Layout::kTN;
  constexpr bool kBIsKMajor = kLayout == Layout::kNT;
  constexpr int kDepth = 16;  // of a wgmma
  constexpr auto offset = [](bool is_k_major, int k) {
    return k * (is_k_major ? 2 : ptx::kPanelRowBytes) / 16;
  };
  const uint32_t a = ptx::operand_descriptor(pipeline.a() + first_slab * ptx::kSquarePanelBytes);
  const uint32_t b = ptx::operand_descriptor(pipeline.b());
  ptx::begin_wgmmas();
#pragma unroll
  for (int k = 0; k < kStepDepth; k += kDepth) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::wgmma<T, kAIsKMajor, kBIsKMajor>(
          tile.sums[slab], a + offset(kAIsKMajor, k) + slab * ptx::kSquarePanelBytes / 16,
          b + offset(kBIsKMajor, k));
    }
  }
  ptx::commit_wgmmas();
}

template <class T, Layout kLayout, int kSlabs, class Shape>
__device__ __forceinline__ void multiply_tile(Accumulators<Shape>& accumulators, int steps,
                                              Pipeline<Shape>& pipeline, int warpgroup) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t in_use = 0;  // the barrier of the stage that the last wgmmas read
  const auto release = [&] {
    if (lane < kClusterBlocks) ptx::arrive_in_block(in_use, lane);
  };
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.await_full();
    multiply_stage<T, kLayout, kSlabs>(accumulators, pipeline, kTakesTurns<Shape> ? 0 : warpgroup);
    ptx::await_wgmmas<1>();
    if (step > 0) release();
    in_use = pipeline.empty();
  }
  if (kTakesTurns<Shape> && lane == 0) ptx::arrive(pipeline.turn(1 - warpgroup));
  ptx::await_wgmmas<0>();
#pragma unroll
  for (auto& slab : accumulators.sums) ptx::pin(slab);
  release();
}

// An epilogue with a member preload(tile) gets its result in place of the scratch. That runs before
// the tile's wgmmas, which hide the latency of its loads.
template <class Epilogue>
__device__ __forceinline__ auto preloaded_or_scratch(const Epilogue& epilogue, const Tile& tile,
                                                     uint32_t scratch) {
  if constexpr (requires { epilogue.preload(tile); }) {
    return epilogue.preload(tile);
  } else {
    return scratch;
  }
}

template <class T, class Shape, Layout kLayout, class Scheduler, class Epilogue>
__device__ __forceinline__ void multiply_tiles(Pipeline<Shape>& pipeline, int warp,
                                               const Scheduler& scheduler,
                                               const Epilogue& epilogue) {
  const int warpgroup = warp / 4;
  typename Scheduler::Cursor cursor;
  Tile tile;
  for (unsigned index = 0; scheduler.next(cursor, tile); ++index) {
    if (kTakesTurns<Shape> && index % 2 != warpgroup) {
      pipeline.skip(tile.steps);
      continue;
    }
    const auto argument = preloaded_or_scratch(epilogue, tile, pipeline.scratch(warp));
    // wgmma could ignore their old values, but ptxas would still keep those through the epilogue.
    Accumulators<Shape> accumulators{};
#pragma unroll
    for (auto& slab : accumulators.sums) ptx::pin(slab);
    if (kTakesTurns<Shape>) ptx::await_phase(pipeline.turn(warpgroup), (index - 1) / 2 % 2);
    if (kTakesTurns<Shape> && tile.rows <= kSlabRows) {
      multiply_tile<T, kLayout, 1>(accumulators, tile.steps, pipeline, warpgroup);
    } else {
      multiply_tile<T, kLayout, Shape::kSlabs>(accumulators, tile.steps, pipeline, warpgroup);
    }
    epilogue(tile, accumulators, argument);
  }
}

inline constexpr int kGemmThreads = 3 * kWarpgroupSize;

template <class T, class Shape, Layout kLayout, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kGemmThreads, 1)
    gemm_kernel(const __grid_constant__ Loader<Shape, kLayout> loader,
                const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue) {
  Pipeline<Shape> pipeline;
  if (threadIdx.x == 0) pipeline.init_barriers();
  ptx::sync_cluster();
  const int warp = uniform(threadIdx.x / kWarpSize);
  // Neither branch may leave while the other block can still arrive at this one's barriers.
  if (warp < 8) {
    ptx::grow_registers<240>();
    multiply_tiles<T, Shape, kLayout>(pipeline, warp, scheduler, epilogue);
    ptx::sync_cluster();
  } else {
    ptx::shrink_registers<24>();
    if (warp == 8) {
      typename Scheduler::Cursor cursor;
      for (Tile tile; scheduler.next(cursor, tile);) loader.load(tile, pipeline);
    }
    ptx::sync_cluster();
  }
}

template <class T, class Shape, Layout kLayout, class Scheduler, class Epilogue>
void launch_gemm(const Problem& problem, const Scheduler& scheduler, const Epilogue& epilogue,
                 Stream stream) {
  const auto kernel = gemm_kernel<T, Shape, kLayout, Scheduler, Epilogue>;
  LaunchShape shape{kClusterBlocks, kGemmThreads, Pipeline<Shape>::kSharedBytes, kClusterBlocks};
  // This also gives a new thread the context that the driver needs to make a tensor map.
  const int resident = resident_blocks(reinterpret_cast<const void*>(kernel), shape);
  shape.grid = grid_extent(std::min<int64_t>(resident, scheduler.most_clusters() * kClusterBlocks));
  launch(kernel, shape, stream, Loader<Shape, kLayout>(problem), scheduler, epilogue);
}

// Calls body.operator()<T>() for float16 or bfloat16.
template <class Body>
void dispatch_16_bits(DType type, const Body& body) {
  type == DType::kFloat16 ? body.template operator()<__half>()
                          : body.template operator()<__nv_bfloat16>();
}

}  // namespace hotops::gemm
