// Makes the float16 operands of the flat index, and measures what the rounding loses.
#include <cuda_fp16.h>

#include <cassert>

#include "core/pq/flat_cuda.h"
#include "core/pq/flat_loads.cuh"

namespace hotops::pq {
namespace {

constexpr int kRoundingWarps = 8;
constexpr int kArrangingThreads = 512;

// A warp reads its row twice: for the scale, and then from the cache for the values.
template <bool kAligned>
__global__ void __launch_bounds__(kRoundingWarps* kWarpSize)
    round_rows_kernel(Vectors rows, const float* origin, float largest_usable, RoundedRows out) {
  const int64_t row = int64_t{blockIdx.x} * kRoundingWarps + threadIdx.y;
  if (row >= rows.count) return;
  const int width = rows.width, padded = rounded_width(width);
  bool usable = true;
  const auto moved = [&](int column) {
    const float4 x = load_four<kAligned>(rows[row], column, width);
    const float4 o = load_four<kAligned>(origin, column, width);
    for (const float value : {x.x, x.y, x.z, x.w}) usable &= fabsf(value) <= largest_usable;
    return float4{x.x - o.x, x.y - o.y, x.z - o.z, x.w - o.w};
  };

  float largest = 0x1p-100F;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < width; column += 4 * kWarpSize) {
    const float4 x = moved(column);
    for (const float value : {x.x, x.y, x.z, x.w}) largest = fmaxf(largest, fabsf(value));
  }
  for (int step = 1; step < kWarpSize; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, step));
  }
  const bool is_usable = __all_sync(~0U, usable);
  const float scale = is_usable ? from_bits(bits_of(largest) & bits_of(kInfinity)) : 1;
  const float inverse = 1 / scale;

  float norm = 0, lost = 0;
  const auto rounded = [&](float a, float b) {
    a *= inverse, b *= inverse;
    const __half2 pair = __floats2half2_rn(a, b);
    const float2 kept = __half22float2(pair);
    norm += a * a + b * b;
    lost += (a - kept.x) * (a - kept.x) + (b - kept.y) * (b - kept.y);
    return pair;
  };
  struct alignas(8) Four {
    __half2 low, high;
  };
  for (int column = 4 * threadIdx.x; column < padded; column += 4 * kWarpSize) {
    const float4 x = is_usable ? moved(column) : float4{};
    *reinterpret_cast<Four*>(out.values + row * padded + column) = {rounded(x.x, x.y),
                                                                    rounded(x.z, x.w)};
  }
  for (int step = 1; step < kWarpSize; step *= 2) {
    norm += __shfl_xor_sync(~0U, norm, step);
    lost += __shfl_xor_sync(~0U, lost, step);
  }
  if (threadIdx.x == 0) {
    out.roundings[row] = {scale, sqrtf(norm) * scale, sqrtf(lost) * scale, is_usable ? 1.F : 0.F};
  }
}

// A block moves one group to its place, and to the largest of its members' scales.
__global__ void __launch_bounds__(kArrangingThreads)
    arrange_vectors_kernel(RoundedRows in, ArrangedVectors out) {
  __shared__ Rounding members[kGroupVectors];
  const int64_t first_place = int64_t{blockIdx.x} * kGroupVectors;
  const int64_t tile_start = int64_t{blockIdx.x / kTileGroups} * kTileVectors;
  const int group = blockIdx.x % kTileGroups;
  if (const int member = threadIdx.x; member < kGroupVectors) {
    const bool exists = first_place + member < out.count;
    const Rounding own = exists ? in.roundings[out.order[first_place + member]] : Rounding{};
    assert((!exists || own.usable != 0) && "expected vectors whose distances can't overflow");
    members[member] = own;
    out.norms[tile_start + out.norm_slot(group, member)] =
        exists ? own.length * own.length : kInfinity;
  }
  __syncthreads();
  Rounding all{};
  for (const Rounding& member : members) {
    all = {fmaxf(all.scale, member.scale), fmaxf(all.length, member.length),
           fmaxf(all.residual, member.residual), 1};
  }
  // A larger scale rounds only the values that become subnormal, each by at most 2^-25.
  all.residual += sqrtf(static_cast<float>(in.width)) * 0x1p-25F * all.scale;
  if (threadIdx.x == 0) out.groups[blockIdx.x] = all;

  struct alignas(16) Eight {
    __half2 pairs[4];
  };
  const int packs = rounded_width(in.width) / 8;
  for (int item = threadIdx.x; item < kGroupVectors * packs; item += kArrangingThreads) {
    const int member = item / packs, pack = item % packs;
    Eight values{};
    if (first_place + member < out.count) {
      const float factor = members[member].scale / all.scale;
      values =
          reinterpret_cast<const Eight*>(in.values)[out.order[first_place + member] * packs + pack];
      for (__half2& pair : values.pairs) {
        pair = __floats2half2_rn(__low2float(pair) * factor, __high2float(pair) * factor);
      }
    }
    const int64_t row = tile_start + out.value_row(group, member);
    reinterpret_cast<Eight*>(out.values)[row * packs + pack] = values;
  }
}

}  // namespace

void round_rows_cuda(const Vectors& rows, const float* origin, const RoundedRows& rounded,
                     Stream stream) {
  if (rows.count == 0) return;
  const bool aligned = has_aligned_rows(rows) && has_aligned_rows({origin, 1, rows.width});
  const unsigned blocks = grid_extent(ceil_div<int64_t>(rows.count, kRoundingWarps));
  launch(aligned ? round_rows_kernel<true> : round_rows_kernel<false>,
         {blocks, {kWarpSize, kRoundingWarps}}, stream, rows, origin,
         float_at_most(largest_flat_value(rows.width)), rounded);
}

void arrange_vectors_cuda(const RoundedRows& rounded, const ArrangedVectors& arranged,
                          Stream stream) {
  launch(arrange_vectors_kernel, {grid_extent(arranged.tiles() * kTileGroups), kArrangingThreads},
         stream, rounded, arranged);
}

}  // namespace hotops::pq
