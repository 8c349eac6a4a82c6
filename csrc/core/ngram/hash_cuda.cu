// The n-gram hash of all layers, orders and heads in one launch.
//
// A position reads one id and writes 8 bytes for each head, so the stores set the pace. A block
// takes one position a thread and puts their windows in shared memory. Then each thread keeps the
// constants of one pack of neighbouring heads in registers and walks down the positions, so that a
// warp's stores are contiguous.
#include <cassert>

#include "core/common/launch.cuh"
#include "core/ngram/formula.h"
#include "core/ngram/hash.h"

namespace hotops::ngram {
namespace {

constexpr int kMaxThreads = 256;

template <int kPack>
struct alignas(kPack * sizeof(int64_t)) RowPack {
  int64_t rows[kPack];
};

// Out of line, so that the kernel's loops hold no code for the message.
__device__ __noinline__ void reject_id() {
  assert(false && "ngram_hash: an id in input_ids or history is outside the vocabulary");
  __trap();
}

__device__ void check_boundaries(const TokenBatch& batch, int64_t first, int64_t step) {
  for (int64_t index = first; index <= batch.documents; index += step) {
    assert(is_valid_boundary(batch, index) &&
           "ngram_hash: cu_seqlens must rise from 0 to the number of positions");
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

  if (batch.cu_seqlens) check_boundaries(batch, first + thread, int64_t{gridDim.x} * threads);
  if (thread < positions) {
    windows[thread] = read_window<kSpan>(constants, batch, row_length, first + thread,
                                         [](int64_t) { reject_id(); });
  }
  // A reciprocal costs a true division, so the block finds each one once.
  if (threadIdx.y == 0 && pack < packs) {
    for (int i = 0; i < kPack; ++i) {
      assert(constants.primes[pack * kPack + i] > 0 && "ngram_hash: primes must be positive");
      shared_heads[threadIdx.x][i] = read_head(constants, pack * kPack + i);
    }
  }
  Window<kSpan> multipliers{};
  if (pack < packs)
    multipliers = read_multipliers<kSpan>(constants, pack * kPack / constants.heads);
  __syncthreads();
  if (pack >= packs) return;

  Head heads[kPack];
  for (int i = 0; i < kPack; ++i) heads[i] = shared_heads[threadIdx.x][i];
  RowPack<kPack>* out = table_rows + (first + threadIdx.y) * packs + pack;
  const int64_t out_step = int64_t{blockDim.y} * packs;
  for (int position = threadIdx.y; position < positions; position += blockDim.y, out += out_step) {
    const uint64_t mixed = mix<kSpan>(windows[position], multipliers);
    RowPack<kPack> result;
    for (int i = 0; i < kPack; ++i) result.rows[i] = heads[i].table_row(mixed);
    *out = result;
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
  const auto kernel = constants.max_order <= kShortSpan ? hash_kernel<kShortSpan, kPack>
                                                        : hash_kernel<kMaxOrder, kPack>;
  launch(kernel, {grid, block}, stream, constants, batch, Divisor(batch.length),
         reinterpret_cast<RowPack<kPack>*>(table_rows));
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
