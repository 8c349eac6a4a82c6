// Exact encoding is bound by arithmetic: three instructions for each value and codeword. A block
// takes one subspace of a tile of rows. A thread compares 4 pieces with 16 codewords at a time, so
// five loads feed 192 operations.
#include "core/common/async_copy.cuh"
#include "core/common/launch.cuh"
#include "core/pq/encode.h"

namespace hotops::pq {
namespace {

constexpr int kEncodeThreads = 128;
constexpr int kRows = 4;
// The most columns to keep in shared memory, to preserve occupancy. The rest stay in global memory.
constexpr int kMaxStagedWidth = 48;

using Column = Floats<kRows>;  // one value of each of a thread's pieces
using CodewordSums = Floats<kCodewordGroup>[kRows];

template <bool kFirst>
__device__ __forceinline__ void add_column(CodewordSums& sums, const Column& values,
                                           const float* codewords) {
#pragma unroll
  for (int first = 0; first < kCodewordGroup; first += 4) {
    const auto four =
        same_bits<Floats<4>>(__ldg(reinterpret_cast<const float4*>(codewords + first)));
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float square = squared_difference(values[r], four[c]);
        sums[r][first + c] = kFirst ? square : sums[r][first + c] + square;
      }
    }
  }
}

__global__ void __launch_bounds__(kEncodeThreads, 4)
    encode_kernel(Encoding encoding, int staged_width) {
  const auto [m, k, width] = encoding.shape;
  const int subspace = blockIdx.x % m;
  const int64_t first_row = int64_t{blockIdx.x / m} * kEncodeThreads * kRows + threadIdx.x;
  const auto read_column = [&, width = width](int i) {
    return generate<kRows>([&](int r) {
      const int64_t row = min(first_row + r * kEncodeThreads, encoding.rows.count - 1);
      return encoding.rows.at(row, subspace * width + i);
    });
  };
  // Each thread reads back only what it wrote, so no barrier is needed.
  Column* staged = reinterpret_cast<Column*>(dynamic_shared_memory()) + threadIdx.x;
  for (int i = 0; i < staged_width; ++i) staged[i * kEncodeThreads] = read_column(i);

  Column errors = filled<kRows>(kInfinity);
  int codes[kRows] = {};
  const float* codewords = encoding.codewords_of(subspace);
  for (int first = 0; first < k; first += kCodewordGroup, codewords += width * kCodewordGroup) {
    CodewordSums sums;
    add_column<true>(sums, load<kRows>(staged->values), codewords);
#pragma unroll 2
    for (int i = 1; i < staged_width; ++i) {
      add_column<false>(sums, load<kRows>(staged[i * kEncodeThreads].values),
                        codewords + i * kCodewordGroup);
    }
#pragma unroll 1
    for (int i = staged_width; i < width; ++i) {
      add_column<false>(sums, read_column(i), codewords + i * kCodewordGroup);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      int nearest = -1;
#pragma unroll
      for (int c = 0; c < kCodewordGroup; ++c) {
        if (sums[r][c] < errors[r]) nearest = c;
        errors[r] = fminf(errors[r], sums[r][c]);
      }
      if (nearest >= 0) codes[r] = first + nearest;
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = first_row + r * kEncodeThreads;
    if (row >= encoding.rows.count) return;
    encoding.codes[row * m + subspace] = codes[r];
    encoding.errors[row * m + subspace] = errors[r];
  }
}

}  // namespace

void encode_cuda(const Encoding& encoding, Stream stream) {
  if (encoding.rows.count == 0) return;
  constexpr int kColumnBytes = kEncodeThreads * sizeof(Column);
  const int staged_width = std::min({encoding.shape.width, kMaxStagedWidth,
                                     device_facts().shared_bytes_per_block / kColumnBytes});
  const int64_t tiles = ceil_div<int64_t>(encoding.rows.count, kEncodeThreads * kRows);
  launch(encode_kernel,
         {grid_extent(tiles * encoding.shape.m), kEncodeThreads,
          size_t{1} * staged_width * kColumnBytes},
         stream, encoding, staged_width);
}

}  // namespace hotops::pq
