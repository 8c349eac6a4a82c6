#include "core/nn/head_exponentials.h"

#include <cfloat>

#include "core/common/math.cuh"
#include "core/gemm/kernel.cuh"
#include "core/gemm/stripes.cuh"

namespace hotops::nn {
namespace {

using T = __nv_bfloat16;
using gemm::PingPong;

constexpr int kTileColumns = PingPong::kColumns;
constexpr float kShiftUnit = 64;
constexpr int kRowThreads = 128;

struct alignas(8) TileSum {
  float shift;
  float sum;
};

struct TileResults {
  TileSum* sums;  // [rows, tiles]
  float* target_logits;
  int tiles;
};

__device__ StridedRows<void> stored_rows(const CrossEntropy& loss) {
  return {const_cast<void*>(loss.logits.data), loss.row_stride};
}

struct ExponentialEpilogue {
  CrossEntropy loss;
  TileResults results;
  int columns;

  // Four lanes share the row. visit(value, column) counts columns from this lane's first.
  template <class Visit>
  __device__ static void for_each(float (&sums)[kTileColumns / 2], int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kTileColumns / 4; ++i)
      visit(sums[4 * (i / 2) + 2 * half + i % 2], 8 * (i / 2) + i % 2);
  }

  __device__ void finish_row(const gemm::Tile& tile, float (&sums)[kTileColumns / 2], int half,
                             int row, int target) const {
    const int first = tile.n + threadIdx.x % 4 * 2;
    if (tile.n + kTileColumns > loss.classes) {
      const int count = loss.classes - first;
      for_each(sums, half,
               [&](float& z, int column) { z = column < count ? z : kNegativeInfinity; });
    }
    const unsigned hit = target - first;
    if (hit < kTileColumns && hit % 8 < 2) {
      float logit = 0;
      for_each(sums, half, [&](float z, int column) { logit = column == hit ? z : logit; });
      results.target_logits[tile.m + row] = logit;
    }
    float largest = -FLT_MAX;
    for_each(sums, half, [&](float z, int) { largest = fmaxf(largest, z); });
    for (int lanes = 1; lanes < 4; lanes *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, lanes));
    const float shift = kShiftUnit * rintf(largest / kShiftUnit);
    float sum = 0;
    for_each(sums, half, [&](float& z, int) { sum += z = exp_for<T>(z - shift); });
    for (int lanes = 1; lanes < 4; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
    if (row >= tile.rows || threadIdx.x % 4 != 0) return;
    results.sums[int64_t{tile.m + row} * results.tiles + tile.n / kTileColumns] = {shift, sum};
  }

  __device__ void operator()(const gemm::Tile& tile, gemm::Accumulators<PingPong>& accumulators,
                             uint32_t scratch) const {
    using Stripes = gemm::Stripes<T, PingPong>;
    const auto row = [](int stripe) {
      return Stripes::first_row(stripe) + static_cast<int>(threadIdx.x % kWarpSize / 4);
    };
    int targets[Stripes::kCount];
#pragma unroll
    for (int stripe = 0; stripe < Stripes::kCount; ++stripe) {
      targets[stripe] = row(stripe) < tile.rows ? __ldg(loss.targets + tile.m + row(stripe)) : -1;
    }
#pragma unroll
    for (int stripe = 0; stripe < Stripes::kCount; ++stripe) {
      finish_row(tile, accumulators.sums[stripe / 2], stripe % 2, row(stripe), targets[stripe]);
    }
    Stripes(accumulators, scratch).store(tile, stored_rows(loss), columns);
  }
};

// Brings the row's tiles to the same shift.
__device__ void rescale_tiles(T* row, int columns, const TileSum* sums, int tiles, float shift) {
  constexpr int N = gemm::kAlignment;
  const int first = threadIdx.x % kWarpSize * N;
#pragma unroll 4
  for (int tile = 0; tile < tiles; ++tile) {
    const int column = tile * kTileColumns + first;
    if (sums[tile].shift == shift || first >= kTileColumns || column >= columns) continue;
    // In two steps, since the whole factor may underflow where the result doesn't.
    const float root = expf((sums[tile].shift - shift) / 2);
    const Floats<N> values = load<N>(row + column);
    store(row + column, generate<N>([&](int i) { return values[i] * root * root; }));
  }
  __syncwarp();
}

// A warp for each row.
__global__ void __launch_bounds__(kRowThreads)
    finish_rows_kernel(HeadExponentials args, TileResults results, int columns) {
  const CrossEntropy& loss = args.loss;
  const int64_t row = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (row >= loss.rows) return;
  const float scale = args.denominator == nullptr ? 1.f : 1.f / *args.denominator;
  const int64_t target = loss.targets[row];
  const TileSum* sums = results.sums + row * results.tiles;
  float shift = -FLT_MAX;
  for (int tile = lane; tile < results.tiles; tile += kWarpSize)
    shift = fmaxf(shift, sums[tile].shift);
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
    shift = fmaxf(shift, __shfl_xor_sync(~0U, shift, lanes));
  float sum = 0;
  bool agree = true;
  for (int tile = lane; tile < results.tiles; tile += kWarpSize) {
    agree &= sums[tile].shift == shift;
    sum += sums[tile].sum * expf(sums[tile].shift - shift);
  }
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
  T* const values = gemm::row_of<T>(stored_rows(loss), row);
  if (target == loss.ignore_index || target < 0 || target >= loss.classes) {
    // The factor 0 wouldn't clear a NaN.
    for (int column = lane; !isfinite(sum) && column < columns; column += kWarpSize)
      values[column] = 0;
    // If all rows are ignored, a mean is 0 / 0, which gives torch's NaN.
    if (lane == 0) args.losses[row] = scale * 0.f;
    if (lane == 0) args.row_factors[row] = 0;
    return;
  }
  if (!__all_sync(~0U, agree)) rescale_tiles(values, columns, sums, results.tiles, shift);
  if (lane != 0) return;

  const float weight = loss.class_weights == nullptr ? 1.f : loss.class_weights[target];
  const float logit = results.target_logits[row];
  const float own = exp_for<T>(logit - shift);
  // Measured from a target that leads, a small loss doesn't drown in the shift's rounding.
  const RowStatistics<float> statistics = 2 * own > sum
                                              ? RowStatistics<float>{logit, sum / own, 0, 1}
                                              : RowStatistics<float>{shift, sum, shift - logit, 1};
  auto [row_loss_value, softmax_weight] = row_loss(statistics, 1.f, loss.z_loss);
  // A z-loss can cancel the softmax's term, and the target's must then survive the division.
  if (fabsf(softmax_weight) < 0x1p-20f) softmax_weight = 0x1p-20f;
  args.losses[row] = scale * (weight == 0 ? 0.f * sum : weight * row_loss_value);
  // The target's value is the row's largest, so the factor takes its rounding error back.
  const float exact = own - sum / softmax_weight;
  const float rounded = values[target] = static_cast<T>(exact);
  args.row_factors[row] =
      scale * weight * softmax_weight / sum * (rounded == 0 ? 1.f : exact / rounded);
}

}  // namespace

void head_exponentials_cuda(const gemm::Problem& problem, const HeadExponentials& args,
                            const AllocateFloats& allocate, Stream stream) {
  const int64_t rows = problem.m;
  const int tiles = ceil_div(problem.n, kTileColumns);
  const TileResults results{reinterpret_cast<TileSum*>(allocate(2 * rows * tiles)), allocate(rows),
                            tiles};
  gemm::launch_gemm<T, PingPong, gemm::Layout::kNT>(
      problem, gemm::BandScheduler(problem, kTileColumns),
      ExponentialEpilogue{args.loss, results, problem.n}, stream);
  launch(finish_rows_kernel,
         {grid_extent(ceil_div<int64_t>(rows * kWarpSize, kRowThreads)), kRowThreads}, stream, args,
         results, problem.n);
}

}  // namespace hotops::nn
