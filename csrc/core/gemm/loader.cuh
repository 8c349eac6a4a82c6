// Fills the pipeline's stages. One thread issues the TMA loads. Hopper's TMA can't gather, so all
// the threads of a warpgroup copy gathered rows with cp.async.
#pragma once

#include "core/gemm/pipeline.cuh"
#include "core/gemm/ptx/copy.cuh"

namespace hotops::gemm {

template <class Shape, Layout kLayout>
class Loader {
 public:
  explicit Loader(const Problem& problem) : problem_(problem) {
    constexpr bool kTransposesA = kLayout == Layout::kTN;
    if (problem.a_rows == nullptr) {
      a_ = tensor_map(problem.a, kTransposesA ? problem.m : problem.k,
                      kTransposesA ? kStepDepth : kTileRows);
    }
    const auto b_map = [&](const void* data) {
      return tensor_map({data, problem.b.stride}, kLayout == Layout::kNT ? problem.k : problem.n,
                        (kLayout == Layout::kNT ? Shape::kColumns : kStepDepth) / 2);
    };
    b_[0] = b_map(problem.b.data);
    b_[1] = problem.second_b != nullptr ? b_map(problem.second_b) : b_[0];
  }

  int hint = tuning[2];  // TUNING
  int fences = 1 - tuning[4];  // TUNING
  __device__ bool gathers() const { return kLayout != Layout::kTN && problem_.a_rows != nullptr; }

  // By the warpgroup's first warp, or by all of them if it gathers.
  __device__ void load(const Tile& tile, Pipeline<Shape>& pipeline, bool is_first_warp) const {
    const int thread = threadIdx.x % kWarpgroupSize;
    int sources[kGatheredRows];
    if (gathers()) {
#pragma unroll
      for (int i = 0; i < kGatheredRows; ++i) {
        const int row = thread / kRowPacks + i * kRowsAtOnce;
        sources[i] = row < tile.rows ? __ldg(problem_.a_rows + tile.result_row + row) : -1;
      }
    }
#pragma unroll 1
    for (int k = 0; k < tile.steps * kStepDepth; k += kStepDepth, pipeline.advance()) {
      pipeline.await_empty();
      if (is_first_warp && ptx::is_elected()) load_boxes(tile, k, pipeline);
      if (gathers()) gather(sources, k, pipeline, thread);
    }
  }

 private:
  static constexpr int kRowPacks = ptx::kPanelRowBytes / 16;
  static constexpr int kRowsAtOnce = kWarpgroupSize / kRowPacks;
  static constexpr int kGatheredRows = kTileRows / kRowsAtOnce;  // by each thread

  __device__ void gather(const int (&sources)[kGatheredRows], int k,
                         const Pipeline<Shape>& pipeline, int thread) const {
    const int row = thread / kRowPacks;
    const int pack = thread % kRowPacks;
    const int column = k + pack * kAlignment;
    const auto* from = static_cast<const std::byte*>(problem_.a.data) + 2 * int64_t{column};
    const auto row_bytes = static_cast<uint32_t>(2 * problem_.a.stride);
    const uint32_t to = pipeline.a() + row * ptx::kPanelRowBytes + 16 * (pack ^ row % 8);
#pragma unroll
    for (int i = 0; i < kGatheredRows; ++i) {
      if (hint) ptx::load_pack_or_zeros256(to + i * kRowsAtOnce * ptx::kPanelRowBytes, from + uint64_t{row_bytes} * static_cast<uint32_t>(max(sources[i], 0)), sources[i] >= 0 && column < problem_.k); else  // TUNING
      ptx::load_pack_or_zeros(to + i * kRowsAtOnce * ptx::kPanelRowBytes,
                              from + uint64_t{row_bytes} * static_cast<uint32_t>(max(sources[i], 0)),
                              sources[i] >= 0 && column < problem_.k);
    }
    ptx::arrive_after_copies(pipeline.full());
  }

  __device__ void load_boxes(const Tile& tile, int k, const Pipeline<Shape>& pipeline) const {
    const uint32_t full = pipeline.full();
    ptx::arrive_expecting(full, pipeline.kBBytes + (gathers() ? 0 : pipeline.kABytes));
    if constexpr (kLayout == Layout::kTN) {
      for (int panel = 0; panel < kTileRows / ptx::kPanelWidth; ++panel) {
        ptx::load_box(pipeline.a() + panel * ptx::kSquarePanelBytes, a_,
                      tile.window.at(k, tile.m + panel * ptx::kPanelWidth), full);
      }
    } else if (!gathers()) {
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

  CUtensorMap a_{};
  CUtensorMap b_[2];
  Problem problem_;
};

}  // namespace hotops::gemm
