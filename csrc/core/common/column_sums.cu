// One read of the matrix. Each block leaves a partial row for its strip of columns, and a second
// kernel adds those.
#include "core/common/column_sums.h"

#include "core/common/subwarp_rows.cuh"

namespace hotops {
namespace {

// A block's warps take alternate rows.
constexpr int kWarps = 16;
constexpr int kRowsInFlight = 8;

// Adds the warps' totals in their order. Only warp 0 gets the sum.
template <int N>
__device__ Floats<N> across_warps(Floats<N> total) {
  __shared__ float totals[kWarps][N][kWarpSize];
#pragma unroll
  for (int i = 0; i < N; ++i) totals[threadIdx.y][i][threadIdx.x] = total[i];
  __syncthreads();
  for (int warp = 1; threadIdx.y == 0 && warp < blockDim.y; ++warp) {
    total = generate<N>([&](int i) { return total[i] + totals[warp][i][threadIdx.x]; });
  }
  return total;
}

template <class T, int N>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    partials_kernel(const T* matrix, int64_t rows, int64_t width, float* partials) {
  const int64_t column = (int64_t{blockIdx.x} * kWarpSize + threadIdx.x) * N;
  const int64_t step = gridDim.y * kWarps;
  Floats<N> total{};
  for (int64_t row = blockIdx.y * kWarps + threadIdx.y; row < rows && column < width;
       row += kRowsInFlight * step) {
    PackBits<T, N> packs[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (row + i * step >= rows) break;
      packs[i] =
          same_bits<PackBits<T, N>>(read_pack<N>(matrix + (row + i * step) * width + column));
    }
#pragma unroll
    for (const auto& pack : packs) {
      const Floats<N> values = widen(same_bits<Pack<T, N>>(pack));
      total = generate<N>([&](int i) { return total[i] + values[i]; });
    }
  }
  total = across_warps(total);
  if (threadIdx.y != 0 || column >= width) return;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[blockIdx.y * width + column + i] = total[i];
}

// blockIdx.y picks the vector.
__global__ void sum_partials_kernel(const float* partials, int rows, int64_t width, Buffer first,
                                    Buffer second) {
  const Buffer sums = blockIdx.y == 0 ? first : second;
  if (sums.data == nullptr) return;
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  Floats<1> total{};
  for (int base = threadIdx.y; base < rows && column < width; base += kRowsInFlight * blockDim.y) {
    total[0] += sum_of(generate<kRowsInFlight>([&](int i) {
      const int row = base + i * blockDim.y;
      return row < rows ? partials[(gridDim.y * row + blockIdx.y) * width + column] : 0.f;
    }));
  }
  total = across_warps(total);
  if (threadIdx.y != 0 || column >= width) return;
  with_typed_pointer<float>(sums, [&](auto* vector) { store(vector + column, total); });
}

template <class T, int N>
void launch_sums(const T* matrix, int64_t rows, int64_t width, Buffer sums,
                 const AllocateFloats& allocate, Stream stream) {
  const auto kernel = partials_kernel<T, N>;
  LaunchShape shape{grid_extent(ceil_div<int64_t>(width, kWarpSize * N)), dim3(kWarpSize, kWarps)};
  const int64_t one_wave = resident_blocks(reinterpret_cast<const void*>(kernel), shape);
  shape.grid.y = std::clamp<int64_t>(one_wave / shape.grid.x, 1,
                                     ceil_div<int64_t>(rows, kWarps * kRowsInFlight));
  float* partials = allocate(shape.grid.y * width);
  launch(kernel, shape, stream, matrix, rows, width, partials);
  sum_partials_cuda(partials, shape.grid.y, 1, width, sums, {}, stream);
}

}  // namespace

void column_sums_cuda(ConstBuffer matrix, int64_t rows, int64_t width, Buffer sums,
                      const AllocateFloats& allocate, Stream stream) {
  dispatch(matrix.type, [&]<class T>() {
    dispatch_pack<kPackSize<T>>(width, [&]<int N>() {
      launch_sums<T, N>(static_cast<const T*>(matrix.data), rows, width, sums, allocate, stream);
    });
  });
}

void sum_partials_cuda(const float* partials, int rows, int vectors, int64_t width, Buffer first,
                       Buffer second, Stream stream) {
  const dim3 grid(grid_extent(ceil_div<int64_t>(width, kWarpSize)), vectors);
  const int warps = std::clamp(ceil_div(rows, kRowsInFlight), 1, kWarps);
  launch(sum_partials_kernel, {grid, dim3(kWarpSize, warps)}, stream, partials, rows, width, first,
         second);
}

}  // namespace hotops
