// Hash and gather in one launch. A block's first threads each find one row, and then all of them
// copy those rows, several pieces at a time.
#include "core/ngram/lookup.h"

#include <algorithm>

#include "core/common/launch.cuh"
#include "core/ngram/assertions.cuh"

namespace hotops::ngram {
namespace {

constexpr int kLookupThreads = 256;
constexpr int kInFlight = 4;

struct Grid {
  int rows_per_block;
  Divisor pieces;  // in a row
  Divisor width;
  Divisor length;
};

template <int kSpan, class Piece>
__global__ void __launch_bounds__(kLookupThreads)
    lookup_kernel(const __grid_constant__ HashConstants constants,
                  const __grid_constant__ TokenBatch batch, Lookup lookup, Grid grid) {
  __shared__ int64_t rows[kLookupThreads];
  const int64_t first = int64_t{blockIdx.x} * grid.rows_per_block;
  const int count =
      min(int64_t{grid.rows_per_block}, batch.positions() * constants.width() - first);
  if (batch.cu_seqlens) check_boundaries(batch);
  if (threadIdx.x < count) {
    const int64_t index = first + threadIdx.x;
    const int64_t position = grid.width.quotient(index);
    const int column = index - position * constants.width();
    const auto window =
        read_window<kSpan>(constants, batch, grid.length, position, [](int64_t) { reject_id(); });
    const auto multipliers = read_multipliers<kSpan>(constants, column / constants.heads);
    const int64_t row = checked_head(constants, column).table_row(mix<kSpan>(window, multipliers));
    assert(row >= 0 && row < lookup.table_rows && "ngram_embedding: a row is past the table's end");
    rows[threadIdx.x] = row;
    if (lookup.rows != nullptr) lookup.rows[index] = row;
  }
  __syncthreads();

  const int64_t pieces = lookup.row_bytes / sizeof(Piece);
  const auto* table = static_cast<const Piece*>(lookup.table);
  Piece* output = static_cast<Piece*>(lookup.output) + first * pieces;
  const int64_t end = count * pieces;
  for (int64_t start = threadIdx.x; start < end; start += kInFlight * kLookupThreads) {
    Piece held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = start + i * kLookupThreads;
      const int64_t which = grid.pieces.quotient(at);
      if (at < end) held[i] = table[(rows[which] - which) * pieces + at];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kLookupThreads < end) output[start + i * kLookupThreads] = held[i];
    }
  }
}

template <class Piece>
void launch_lookup(const HashConstants& constants, const TokenBatch& batch, const Lookup& lookup,
                   Stream stream) {
  const int64_t pieces = std::max<int64_t>(lookup.row_bytes / sizeof(Piece), 1);
  const int rows_per_block =
      std::clamp<int64_t>(kInFlight * kLookupThreads / pieces, 1, kLookupThreads);
  const int64_t blocks = ceil_div<int64_t>(batch.positions() * constants.width(), rows_per_block);
  const Grid grid{rows_per_block, Divisor(pieces), Divisor(constants.width()),
                  Divisor(batch.length)};
  with_span(constants.max_order, [&](auto span) {
    launch(lookup_kernel<decltype(span)::value, Piece>, {grid_extent(blocks), kLookupThreads},
           stream, constants, batch, lookup, grid);
  });
}

}  // namespace

void lookup_cuda(const HashConstants& constants, const TokenBatch& batch, const Lookup& lookup,
                 Stream stream) {
  if (batch.positions() == 0) return;
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(lookup.table) |
                              reinterpret_cast<uintptr_t>(lookup.output) | lookup.row_bytes;
  if (addresses % sizeof(uint4) == 0) return launch_lookup<uint4>(constants, batch, lookup, stream);
  launch_lookup<uint16_t>(constants, batch, lookup, stream);
}

}  // namespace hotops::ngram
