// Reads each gradient once. The order of the additions depends on the sizes alone.
#include "core/optim/gradient_norm.h"

#include "core/optim/multi_tensor.cuh"

namespace hotops::optim {
namespace {

constexpr int kSquaresThreads = 256;
constexpr int kRootThreads = 1024;
constexpr int kLoadsInFlight = 8;

// Only thread 0 gets the sum.
template <int kThreads, class Real>
__device__ Real sum_over_block(Real value) {
  __shared__ Real of_warps[kThreads / kWarpSize];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarpSize; ++warp) value += of_warps[warp];
  }
  return value;
}

template <class T>
__global__ void __launch_bounds__(kSquaresThreads)
    chunk_squares_kernel(const __grid_constant__ TensorTable<Gradient> table, const float* scale,
                         double* sums) {
  using Real = RealOf<T>;
  constexpr int N = kPackSize<T>;
  constexpr int kStride = kSquaresThreads * N;
  const int index = table.find();
  const int64_t first = (blockIdx.x - table.first_blocks[index]) * kSquaresChunk;
  const T* values = static_cast<const T*>(table.tensors[index].values) + first;
  const int count = min(table.tensors[index].count - first, kSquaresChunk);
  const Real unscale = scale == nullptr ? 1 : 1 / Real{*scale};

  Real sum = 0;
  const auto add = [&](const Pack<T, N>& pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real value = static_cast<Real>(pack[i]) * unscale;
      sum = fma(value, value, sum);
    }
  };
  int at = threadIdx.x * N;
  if (are_aligned(values)) {
#pragma unroll 1
    for (; at + (kLoadsInFlight - 1) * kStride + N <= count; at += kLoadsInFlight * kStride) {
      Pack<T, N> packs[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) packs[i] = read_pack<N>(values + at + i * kStride);
#pragma unroll
      for (const auto& pack : packs) add(pack);
    }
  }
#pragma unroll 2
  for (; at < count; at += kStride) add(read_singly<N>(values + at, count - at));
  sum = sum_over_block<kSquaresThreads>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kRootThreads)
    root_of_sum_kernel(const double* sums, int64_t count, double* root) {
  double sum = 0;
#pragma unroll kLoadsInFlight
  for (int64_t i = threadIdx.x; i < count; i += kRootThreads) sum += sums[i];
  sum = sum_over_block<kRootThreads>(sum);
  if (threadIdx.x == 0) *root = norm_from(sum);
}

}  // namespace

void chunk_squares_cuda(std::span<const Gradient> gradients, Precision precision,
                        const float* scale, double* sums, Stream stream) {
  dispatch_precision<__half, __nv_bfloat16>(precision, [&]<Precision, class T>() {
    for_each_table(gradients, kSquaresChunk, [&](const TensorTable<Gradient>& table) {
      if (table.blocks == 0) return;
      launch(chunk_squares_kernel<T>, {table.blocks, kSquaresThreads}, stream, table, scale, sums);
      sums += table.blocks;
    });
  });
}

void root_of_sum_cuda(const double* sums, int64_t count, double* root, Stream stream) {
  launch(root_of_sum_kernel, {1, kRootThreads}, stream, sums, count, root);
}

}  // namespace hotops::optim
