// The n-gram hash of all layers, orders and heads in one launch.
//
// A position reads one id and writes 8 bytes for each head, so the stores set the pace. A block
// takes one position a thread and puts their windows in shared memory. Then each thread keeps the
// constants of one pack of neighbouring heads in registers and walks down the positions, so that a
// warp's stores are contiguous.
#include "core/common/launch.cuh"
#include "core/ngram/assertions.cuh"
#include "core/ngram/hash.h"

namespace hotops::ngram {
namespace {

constexpr int kMaxThreads = 256;

template <int kPack>
struct alignas(kPack * sizeof(int64_t)) RowPack {
  int64_t rows[kPack];
};

// Writes one pack of heads for this thread's share of the block's positions.
template <bool kNarrow, int kSpan, int kPack>
__device__ __forceinline__ void store_rows(const Window<kSpan>* windows, int positions,
                                           const Window<kSpan>& multipliers,
                                           const Head (&heads)[kPack], RowPack<kPack>* out,
                                           unsigned packs) {
  for (unsigned position = threadIdx.y; position < positions; position += blockDim.y) {
    const uint64_t mixed = mix<kSpan>(windows[position], multipliers);
    RowPack<kPack> result;
    for (int i = 0; i < kPack; ++i) result.rows[i] = heads[i].template table_row<kNarrow>(mixed);
    out[uint64_t{position} * packs] = result;
  }
}

// Threads are (pack of heads, position). Blocks are (tile of positions, slice of the packs).
template <int kSpan, int kPack>
__global__ void __launch_bounds__(kMaxThreads)
    hash_kernel(const __grid_constant__ HashConstants constants,
                const __grid_constant__ TokenBatch batch, Divisor row_length,
                RowPack<kPack>* __restrict__ table_rows) {
  __shared__ alignas(16) Window<kSpan> windows[kMaxThreads];
  __shared__ Head shared_heads[kWarpSize][kPack];

  const int threads = blockDim.x * blockDim.y;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x} * threads;
  const int positions = min(int64_t{threads}, batch.positions() - first);
  const int packs = constants.width() / kPack;
  const int pack = blockIdx.y * blockDim.x + threadIdx.x;

  if (batch.cu_seqlens) check_boundaries(batch);
  if (thread < positions) {
    windows[thread] = read_window<kSpan>(constants, batch, row_length, first + thread,
                                         [](int64_t) { reject_id(); });
  }
  // A reciprocal costs a true division, so the block finds each one once.
  if (threadIdx.y == 0 && pack < packs) {
    for (int i = 0; i < kPack; ++i) {
      shared_heads[threadIdx.x][i] = checked_head(constants, pack * kPack + i);
    }
  }
  Window<kSpan> multipliers{};
  if (pack < packs)
    multipliers = read_multipliers<kSpan>(constants, pack * kPack / constants.heads);
  __syncthreads();
  if (pack >= packs) return;

  Head heads[kPack];
  bool narrow = true;
  for (int i = 0; i < kPack; ++i) {
    heads[i] = shared_heads[threadIdx.x][i];
    narrow = narrow && heads[i].prime.is_narrow();
  }
  RowPack<kPack>* const out = table_rows + first * packs + pack;
  if (narrow) {
    store_rows<true, kSpan>(windows, positions, multipliers, heads, out, packs);
  } else {
    store_rows<false, kSpan>(windows, positions, multipliers, heads, out, packs);
  }
}

template <int kPack>
void launch_hash(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
                 Stream stream) {
  const int packs = constants.width() / kPack;
  const int slices = ceil_div(packs, kWarpSize);
  const int lanes = ceil_div(packs, slices);
  const dim3 block(lanes, kMaxThreads / lanes);
  const dim3 grid(grid_extent(ceil_div<int64_t>(batch.positions(), block.x * block.y)), slices);
  with_span(constants.max_order, [&](auto span) {
    launch(hash_kernel<decltype(span)::value, kPack>, {grid, block}, stream, constants, batch,
           Divisor(batch.length), reinterpret_cast<RowPack<kPack>*>(table_rows));
  });
}

}  // namespace

void hash_cuda(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
               Stream stream) {
  if (batch.positions() == 0) return;
  // The heads of a pack share a mix, so a pack cannot straddle two orders.
  if (constants.heads % 2 == 0) {
    launch_hash<2>(constants, batch, table_rows, stream);
  } else {
    launch_hash<1>(constants, batch, table_rows, stream);
  }
}

}  // namespace hotops::ngram
