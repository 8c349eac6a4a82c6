// Fills the pipeline's stages by TMA.
//
// Hopper's TMA can't gather rows. Loading them with cp.async slows the mainloop by a fifth, which
// costs more than a gathered copy.
#pragma once

#include "core/gemm/pipeline.cuh"
#include "core/gemm/ptx/copy.cuh"

namespace hotops::gemm {

template <class Shape, Layout kLayout>
class Loader {
 public:
  explicit Loader(const Problem& problem) : problem_(problem) {
    constexpr bool kTransposesA = kLayout == Layout::kTN;
    a_ = tensor_map(problem.a, kTransposesA ? problem.m : problem.k,
                    kTransposesA ? kStepDepth : kTileRows);
    const auto b_map = [&](const void* data) {
      return tensor_map({data, problem.b.stride}, kLayout == Layout::kNT ? problem.k : problem.n,
                        (kLayout == Layout::kNT ? Shape::kColumns : kStepDepth) / 2);
    };
    b_[0] = b_map(problem.b.data);
    b_[1] = problem.second_b != nullptr ? b_map(problem.second_b) : b_[0];
  }

  // By one warp.
  __device__ void load(const Tile& tile, Pipeline<Shape>& pipeline) const {
#pragma unroll 1
    for (int k = 0; k < tile.steps * kStepDepth; k += kStepDepth, pipeline.advance()) {
      pipeline.await_empty();
      if (ptx::is_elected()) load_stage(tile, k, pipeline);
    }
  }

 private:
  __device__ void load_stage(const Tile& tile, int k, const Pipeline<Shape>& pipeline) const {
    const uint32_t full = pipeline.full();
    ptx::arrive_expecting(full, pipeline.kABytes + pipeline.kBBytes);
    if constexpr (kLayout == Layout::kTN) {
      for (int panel = 0; panel < kTileRows / ptx::kPanelWidth; ++panel) {
        ptx::load_box(pipeline.a() + panel * ptx::kSquarePanelBytes, a_,
                      tile.window.at(k, tile.m + panel * ptx::kPanelWidth), full);
      }
    } else {
      ptx::load_box(pipeline.a(), a_, tile.window.at(tile.m, k), full);
    }
    if (tile.shares_b) {
      load_half_of_b<ptx::multicast_box>(tile, k, blockIdx.x % kClusterBlocks, pipeline);
    } else {
      for (int half = 0; half < 2; ++half) load_half_of_b<ptx::load_box>(tile, k, half, pipeline);
    }
  }

  template <auto kLoad>
  __device__ void load_half_of_b(const Tile& tile, int k, int half,
                                 const Pipeline<Shape>& pipeline) const {
    const RowWindow window = kLayout == Layout::kTN
                                 ? tile.window
                                 : RowWindow{tile.group * problem_.b_group_rows,
                                             kLayout == Layout::kNT ? problem_.n : problem_.k};
    if constexpr (kLayout == Layout::kNT) {
      const int n = tile.n + (problem_.second_b != nullptr ? 0 : half * Shape::kColumns / 2);
      kLoad(pipeline.b() + half * pipeline.kBBytes / 2, b_[half], window.at(n, k), pipeline.full());
    } else {
      for (int panel = 0; panel < Shape::kColumns / ptx::kPanelWidth; ++panel) {
        kLoad(pipeline.b() + (2 * panel + half) * (ptx::kSquarePanelBytes / 2), b_[0],
              window.at(k + half * kStepDepth / 2, tile.n + panel * ptx::kPanelWidth),
              pipeline.full());
      }
    }
  }

  CUtensorMap a_;
  CUtensorMap b_[2];
  Problem problem_;
};

}  // namespace hotops::gemm
