// FP8 matmuls sum only along their operands' rows. These kernels make the transposed copies that
// the backward pass needs, reading and writing one byte a value.
#include <cuda_fp8.h>

#include <climits>

#include "core/common/block_reduce.cuh"
#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/nn/fp8.h"

namespace hotops::nn {
namespace {

constexpr int kCommonScaleThreads = kWarpSize * kWarpSize;

// One block.
__global__ void __launch_bounds__(kCommonScaleThreads)
    fp8_common_scale_kernel(Fp8CommonScale args) {
  __shared__ int partial[kWarpSize];
  int largest = INT_MIN;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < args.rows; row += kCommonScaleThreads) {
    largest = max(largest, args.exponent(row));
  }
  largest = reduce_in_block(largest, partial, [](int a, int b) { return max(a, b); });
  args.write(largest, threadIdx.x, kCommonScaleThreads);
}

// A thread transposes 16 rows of 8 bytes in its registers. A warp covers 64 x 64 bytes, so that it
// reads and writes whole sectors, and a block has 2 x 2 warps.
constexpr int kFp8Tile = 128;
constexpr int kFp8TileThreads = 128;

// Two FP8 values, each times its factor. float16 holds every product that e4m3 doesn't flush.
__device__ uint32_t rescaled_pair(uint16_t bytes, __half2 factors) {
  const __half2 values = __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
  return __nv_cvt_halfraw2_to_fp8x2(__hmul2(values, factors), __NV_SATFINITE, __NV_E4M3);
}

__global__ void __launch_bounds__(kFp8TileThreads)
    fp8_transpose_kernel(Fp8Transpose args, unsigned tiles_across) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t row = int64_t{blockIdx.x / tiles_across} * kFp8Tile + warp / 2 * 64 + lane % 4 * 16;
  const int64_t column =
      int64_t{blockIdx.x % tiles_across} * kFp8Tile + warp % 2 * 64 + lane / 4 * 8;
  if (row >= args.padded_rows || column >= args.width) return;

  uint2 input[16] = {};
  const uint8_t* source = args.input + row * args.width + column;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (row + i < args.rows)
      input[i] = __ldg(reinterpret_cast<const uint2*>(source + i * args.width));
  }
  const auto factors =
      same_bits<Pack<__half2, 8>>(narrow<__half>(load_any<16>(args.factors + row)));

#pragma unroll
  for (int c = 0; c < 8; ++c) {
    // Picks byte c % 4 of two words.
    const uint32_t selector = 0x40 + 0x11 * (c % 4);
    const auto word = [&](int i) { return c < 4 ? input[i].x : input[i].y; };
    const auto two_rows = [&](int i) {
      return rescaled_pair(__byte_perm(word(i), word(i + 1), selector), factors[i / 2]);
    };
    const auto four_rows = [&](int i) { return __byte_perm(two_rows(i), two_rows(i + 2), 0x5410); };
    *reinterpret_cast<uint4*>(args.output + (column + c) * args.output_stride + row) =
        uint4{four_rows(0), four_rows(4), four_rows(8), four_rows(12)};
  }
}

}  // namespace

void fp8_common_scale_cuda(const Fp8CommonScale& args, Stream stream) {
  launch(fp8_common_scale_kernel, {1, kCommonScaleThreads}, stream, args);
}

void fp8_transpose_cuda(const Fp8Transpose& args, Stream stream) {
  const int64_t across = ceil_div<int64_t>(args.width, kFp8Tile);
  const unsigned blocks = grid_extent(across * ceil_div<int64_t>(args.padded_rows, kFp8Tile));
  launch(fp8_transpose_kernel, {blocks, kFp8TileThreads}, stream, args,
         static_cast<unsigned>(across));
}

}  // namespace hotops::nn
