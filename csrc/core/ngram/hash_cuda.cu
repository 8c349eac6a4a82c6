// The n-gram hash of all layers, orders and heads in one launch.
//
// A position reads one id and writes 8 bytes for each head, so the kernel is bound by its stores.
// First each thread computes one position's mixes into shared memory. Then each thread holds the
// constants of a pack of neighbouring heads in registers and loops over the positions, so that a
// warp's stores are coalesced.
#include <algorithm>
#include <numeric>

#include "core/common/async_copy.cuh"
#include "core/common/launch.cuh"
#include "core/ngram/assertions.cuh"
#include "core/ngram/hash.h"

namespace hotops::ngram {
namespace {

constexpr int kMaxThreads = 256;
// With up to two heads in a pack, this gives each head a thread to load its constants.
constexpr int kMaxLanes = kMaxThreads / 2;
constexpr int kMaxGroups = 16;
constexpr int kLineBytes = 128;

template <int kPack>
struct alignas(kPack * sizeof(int64_t)) RowPack {
  int64_t rows[kPack];
};

// A block writes one slice of the output columns for its positions. A group is the heads of one
// layer and order, which share a mix.
struct Slicing {
  unsigned slices;
  int groups;  // the most that a slice touches
};

struct Column {
  Head head;
  int group;  // from the slice's first
};

// Writes one pack of heads for this thread's share of the block's positions.
template <bool kNarrow, int kPack>
__device__ __forceinline__ void store_rows(const uint64_t* mixes, int groups, int positions,
                                           const Column (&columns)[kPack], RowPack<kPack>* out,
                                           unsigned packs) {
  for (unsigned position = threadIdx.y; position < positions; position += blockDim.y) {
    RowPack<kPack> result;
    for (int i = 0; i < kPack; ++i) {
      const uint64_t mixed = mixes[position * groups + columns[i].group];
      result.rows[i] = columns[i].head.template table_row<kNarrow>(mixed);
    }
    out[uint64_t{position} * packs] = result;
  }
}

// threadIdx.x picks a pack of heads, and threadIdx.y a position. The slices of a tile of positions
// go to neighbouring blocks, so that shared cache lines are complete before they are written back.
template <int kSpan, int kPack>
__global__ void __launch_bounds__(kMaxThreads)
    hash_kernel(const __grid_constant__ HashConstants constants,
                const __grid_constant__ TokenBatch batch, Divisor row_length, Slicing slicing,
                RowPack<kPack>* __restrict__ table_rows) {
  __shared__ Window<kSpan> multipliers[kMaxGroups];
  __shared__ Column shared_columns[kMaxLanes * kPack];
  auto* mixes = reinterpret_cast<uint64_t*>(dynamic_shared_memory());

  const int threads = blockDim.x * blockDim.y;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned tile = slicing.slices == 1 ? blockIdx.x : blockIdx.x / slicing.slices;
  const int first_pack = (blockIdx.x - tile * slicing.slices) * blockDim.x;
  const int64_t first = int64_t{tile} * threads;
  const int positions = min(int64_t{threads}, batch.positions() - first);
  const int packs = constants.width() / kPack;
  const int lanes = min(static_cast<int>(blockDim.x), packs - first_pack);

  if (batch.cu_seqlens) check_boundaries(batch);
  Window<kSpan> window{};
  if (thread < positions) {
    window = read_window<kSpan>(constants, batch, row_length, first + thread,
                                [](int64_t) { reject_id(); });
  }
  // These need integer divisions, so the block computes each once, in different warps.
  const auto group_of = [&](int column) { return (first_pack * kPack + column) / constants.heads; };
  if (thread < lanes * kPack) {
    shared_columns[thread] = {checked_head(constants, first_pack * kPack + thread),
                              group_of(thread) - group_of(0)};
  }
  if (const int group = threads - 1 - thread; group < slicing.groups) {
    const int last = constants.layers * constants.order_count - 1;
    multipliers[group] = read_multipliers<kSpan>(constants, min(group_of(0) + group, last));
  }
  __syncthreads();
#pragma unroll 1
  for (int group = 0; group < slicing.groups; ++group) {
    mixes[thread * slicing.groups + group] = mix<kSpan>(window, multipliers[group]);
  }
  __syncthreads();
  if (threadIdx.x >= lanes) return;

  Column columns[kPack];
  bool narrow = true;
  for (int i = 0; i < kPack; ++i) {
    columns[i] = shared_columns[threadIdx.x * kPack + i];
    narrow = narrow && columns[i].head.prime.is_narrow();
  }
  RowPack<kPack>* const out = table_rows + first * packs + first_pack + threadIdx.x;
  if (narrow) {
    store_rows<true>(mixes, slicing.groups, positions, columns, out, packs);
  } else {
    store_rows<false>(mixes, slicing.groups, positions, columns, out, packs);
  }
}

// How many positions a block writes at a time: whole cache lines, if that many threads fit.
int positions_at_once(int lanes, int pack_bytes) {
  const int most = kMaxThreads / lanes;
  const int step = kLineBytes / std::gcd(lanes * pack_bytes, kLineBytes);
  return most < step ? most : most / step * step;
}

template <int kPack>
void launch_hash(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
                 Stream stream) {
  const int packs = constants.width() / kPack;
  // A slice may start in the middle of a group, and so span one extra group.
  const int most_lanes =
      std::min<int64_t>(kMaxLanes, int64_t{kMaxGroups - 1} * constants.heads / kPack);
  const unsigned slices = ceil_div<int64_t>(packs, most_lanes);
  const int lanes = ceil_div<int64_t>(packs, slices);
  const int groups = ceil_div(lanes * kPack, constants.heads) + (slices > 1 ? 1 : 0);
  const dim3 block(lanes, positions_at_once(lanes, sizeof(RowPack<kPack>)));
  const int threads = block.x * block.y;
  const LaunchShape shape{grid_extent(ceil_div<int64_t>(batch.positions(), threads) * slices),
                          block, sizeof(uint64_t) * threads * groups};
  with_span(constants.max_order, [&](auto span) {
    launch(hash_kernel<decltype(span)::value, kPack>, shape, stream, constants, batch,
           Divisor(batch.length), Slicing{slices, groups},
           reinterpret_cast<RowPack<kPack>*>(table_rows));
  });
}

}  // namespace

void hash_cuda(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
               Stream stream) {
  if (batch.positions() == 0) return;
  if (constants.width() % 2 == 0) {
    launch_hash<2>(constants, batch, table_rows, stream);
  } else {
    launch_hash<1>(constants, batch, table_rows, stream);
  }
}

}  // namespace hotops::ngram
