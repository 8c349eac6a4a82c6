// The grouped GEMM for any GPU. A block computes one tile, while the next steps of its operands
// arrive in shared memory. The grid has enough blocks for any sizes of the groups, and each finds
// its own group, so the host never needs those sizes.
#include "core/gemm/gemm.h"
#include "core/gemm/portable/float_sums.cuh"
#include "core/gemm/portable/tensor_core_sums.cuh"

namespace hotops::gemm {
namespace portable {
namespace {

// Two blocks of three stages fit in a multiprocessor from compute capability 8.0 on.
constexpr int kStages = 3;
constexpr int kStagePacks = 2 * kOperandPacks;
// Tiles go down each column of a band of rows, so that those running together share data in L2.
constexpr unsigned kBandTiles = 8;

HOTOPS_HOST_DEVICE unsigned tiles_of(int extent) { return ceil_div<unsigned>(extent, kTile); }

// Where groups cut m, each gets its row tiles from this one on. Some of them may have no rows.
HOTOPS_HOST_DEVICE unsigned first_row_tile(int group, int first_row) {
  return first_row / kTile + group;
}

HOTOPS_HOST_DEVICE unsigned row_tiles(const Problem& problem) {
  return problem.layout == Layout::kTN ? tiles_of(problem.m)
                                       : first_row_tile(problem.groups, problem.m);
}

__device__ int group_start(const Problem& problem, int group) {
  return group > 0 ? __ldg(problem.ends + group - 1) : 0;
}

__device__ int group_of_row_tile(const Problem& problem, unsigned tile) {
  int low = 0;
  for (int high = problem.groups - 1; low < high;) {
    const int middle = high - (high - low) / 2;
    if (first_row_tile(middle, group_start(problem, middle)) <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

template <class T>
struct Work {
  Window<T> a;
  Window<T> b;
  ResultTile<T> result;
};

template <class T, Layout kLayout>
__device__ Work<T> work_of_block(const Problem& problem, StridedRows<void> result) {
  const unsigned down = row_tiles(problem), across = tiles_of(problem.n);
  const unsigned index = blockIdx.x % (down * across);
  const unsigned top = index / across / kBandTiles * kBandTiles;
  const unsigned height = min(kBandTiles, down - top), in_band = index - top * across;
  const unsigned row_tile = top + in_band % height;
  const auto column = static_cast<int>(in_band / height * kTile);
  const int columns = problem.n - column;

  const int group = kLayout == Layout::kTN ? static_cast<int>(blockIdx.x / (down * across))
                                           : group_of_row_tile(problem, row_tile);
  const int start = group_start(problem, group), size = __ldg(problem.ends + group) - start;
  const auto window = [](StridedRows<const void> matrix, int64_t row, int first, int outer,
                         int depth) {
    return Window<T>{static_cast<const T*>(matrix.data) + row * matrix.stride + first,
                     matrix.stride, outer, depth};
  };
  const auto result_tile = [&](int64_t row, int rows) {
    return ResultTile<T>{static_cast<T*>(result.data) + row * result.stride + column, result.stride,
                         rows, columns};
  };
  if constexpr (kLayout == Layout::kTN) {
    const auto row = static_cast<int>(row_tile * kTile);
    return {window(problem.a, start, row, problem.m - row, size),
            window(problem.b, start, column, columns, size),
            result_tile(int64_t{group} * problem.m + row, problem.m - row)};
  } else {
    const auto skipped = static_cast<int>((row_tile - first_row_tile(group, start)) * kTile);
    const int64_t row = int64_t{start} + skipped, b_row = int64_t{group} * problem.b_group_rows;
    return {window(problem.a, row, 0, size - skipped, problem.k),
            kLayout == Layout::kNT ? window(problem.b, b_row + column, 0, columns, problem.k)
                                   : window(problem.b, b_row, column, columns, problem.k),
            result_tile(row, size - skipped)};
  }
}

template <template <class, bool, bool> class AnySums, class T, Layout kLayout>
using SumsOf = AnySums<T, kLayout != Layout::kTN, kLayout == Layout::kNT>;

template <class Sums, class T, Layout kLayout>
__global__ void __launch_bounds__(Sums::kThreads, Sums::kBlocksPerMultiprocessor)
    portable_gemm_kernel(Problem problem, StridedRows<void> result) {
  __shared__ uint4 stages[kStages][kStagePacks];
  const Work<T> work = work_of_block<T, kLayout>(problem, result);
  if (work.result.rows <= 0) return;
  OperandLoader<T, kLayout != Layout::kTN, Sums::kThreads> a(work.a);
  OperandLoader<T, kLayout == Layout::kNT, Sums::kThreads> b(work.b);
  // Steps past the last one are zeros, which nothing reads.
  const auto load = [&](int stage) {
    a.load_step(stages[stage]);
    b.load_step(stages[stage] + kOperandPacks);
    commit_copies();
  };
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) load(stage);

  Sums sums;
  int stage = 0, spent = kStages - 1;
  for (int left = work.a.depth; left > 0; left -= kStepValues<T>) {
    await_copies<kStages - 2>();
    __syncthreads();
    load(spent);
    sums.add_step({stages[stage]}, {stages[stage] + kOperandPacks});
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  await_copies<0>();
  sums.store(work.result);
}

template <template <class, bool, bool> class AnySums, class T>
void launch_tiles(const Problem& problem, StridedRows<void> result, Stream stream) {
  const auto run = [&]<Layout kLayout>() {
    using Sums = SumsOf<AnySums, T, kLayout>;
    const int64_t blocks = int64_t{row_tiles(problem)} * tiles_of(problem.n) *
                           (kLayout == Layout::kTN ? problem.groups : 1);
    launch(portable_gemm_kernel<Sums, T, kLayout>, {grid_extent(blocks), Sums::kThreads}, stream,
           problem, result);
  };
  dispatch_layout(problem.layout, run);
}

}  // namespace
}  // namespace portable

void portable_grouped_matmul_cuda(const Problem& problem, StridedRows<void> result, bool uses_tf32,
                                  Stream stream) {
  using namespace portable;
  if (problem.type == DType::kFloat32 && !uses_tf32) {
    return launch_tiles<FloatSums, float>(problem, result, stream);
  }
  dispatch(problem.type,
           [&]<class T>() { launch_tiles<TensorCoreSums, T>(problem, result, stream); });
}

}  // namespace hotops::gemm
