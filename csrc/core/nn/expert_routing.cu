// The sort is a counting sort. Each warp counts a chunk of the pairs, a scan turns the counts into
// each chunk's first row for each expert, and the warp then places its pairs in order.
#include "core/nn/expert_routing.h"

#include <cassert>
#include <utility>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::nn {
namespace {

constexpr int kRoutingThreads = 128;
constexpr int kRoutingWarps = kRoutingThreads / kWarpSize;
// A warp places 32 pairs at a time and scans 32 chunks at a time, so both should be few.
constexpr int64_t kFewestChunkPairs = 4 * kWarpSize;
constexpr int64_t kMostChunks = 2048;
constexpr int64_t kMostExpertCounts = 1 << 22;

struct ExpertCounts {
  int32_t* totals;  // for each expert
  int32_t* counts;  // [experts + 1, chunks]
  int chunks;
  int64_t chunk_pairs;
};

template <bool kPlaces>
__global__ void __launch_bounds__(kRoutingThreads)
    visit_pairs_kernel(ExpertSort args, ExpertCounts table) {
  const int chunk = (blockIdx.x * kRoutingThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t end = min((chunk + 1) * table.chunk_pairs, int64_t{args.pairs});
  for (int64_t first = chunk * table.chunk_pairs; first < end; first += kWarpSize) {
    const int64_t pair = first + lane;
    const int64_t id = pair < end ? args.ids[pair] : 0;
    assert(id >= 0 && id <= args.experts && "moe: one of expert_ids is out of range");
    const unsigned alike = __match_any_sync(~0U, pair < end ? static_cast<int>(id) : -1);
    const int leader = __ffs(alike) - 1;
    int row = 0;
    // No other warp has this count.
    if (lane == leader && pair < end) {
      row = atomicAdd(table.counts + id * table.chunks + chunk, __popc(alike));
      if (!kPlaces) atomicAdd(table.totals + id, __popc(alike));
    }
    if constexpr (kPlaces) {
      row = __shfl_sync(~0U, row, leader) + __popc(alike & ((1U << lane) - 1));
      if (pair >= end) return;
      args.row_pairs[row] = pair;
      args.pair_rows[pair] = id == args.experts ? -1 : row;
    }
  }
}

__device__ int sum_of_lanes_up_to_own(int value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

// A warp for each expert, and one for the skipped pairs.
__global__ void __launch_bounds__(kRoutingThreads)
    scan_expert_counts_kernel(ExpertSort args, ExpertCounts table) {
  const int64_t expert = int64_t{blockIdx.x} * kRoutingWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (expert > args.experts) return;
  int row = 0;
  for (int earlier = lane; earlier < expert; earlier += kWarpSize) row += table.totals[earlier];
  // Each lane has a run of the chunks.
  int32_t* const counts = table.counts + expert * table.chunks;
  const int share = ceil_div(table.chunks, kWarpSize);
  const int end = min((lane + 1) * share, table.chunks);
  int own = 0;
  for (int chunk = lane * share; chunk < end; ++chunk) own += counts[chunk];
  row = __shfl_sync(~0U, sum_of_lanes_up_to_own(row), kWarpSize - 1) + sum_of_lanes_up_to_own(own) -
        own;
  for (int chunk = lane * share; chunk < end; ++chunk) row += std::exchange(counts[chunk], row);
  if (lane == kWarpSize - 1 && expert < args.experts) args.ends[expert] = row;
}

// Where a thread's pack is in a matrix with a row for each token.
template <int N>
struct TokenPack {
  __device__ explicit TokenPack(int64_t width)
      : offset((int64_t{blockIdx.x} * kRoutingThreads + threadIdx.x) * N),
        token(offset / width),
        column(offset - token * width) {}

  int64_t offset;
  int64_t token;
  int64_t column;
};

// A gather would read each token's row once for each of its experts.
template <class T, int N>
__global__ void __launch_bounds__(kRoutingThreads)
    spread_to_experts_kernel(ExpertRows args, const T* tokens, T* rows) {
  const auto [offset, token, column] = TokenPack<N>(args.width);
  if (token >= args.tokens) return;
  const Pack<T, N> pack = read_pack<N>(tokens + offset);
#pragma unroll 4
  for (int choice = 0; choice < args.choices; ++choice) {
    const int row = __ldg(args.pair_rows + token * args.choices + choice);
    if (row >= 0) write_pack(rows + row * args.width + column, pack);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kRoutingThreads) sum_expert_rows_kernel(ExpertSum args) {
  constexpr int kInFlight = 4;
  const TokenPack<N> at(args.width);
  const int64_t token = at.token;
  if (token >= args.tokens) return;
  const auto pack_of = [&](const void* matrix, int64_t row) {
    return read_pack<N>(static_cast<const T*>(matrix) + row * args.width + at.column);
  };
  Floats<N> sum = filled<N>(0);
  const int64_t end = (token + 1) * args.choices;
  for (int64_t first = token * args.choices; first < end; first += kInFlight) {
    int rows[kInFlight];
    Pack<T, N> packs[kInFlight]{};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) rows[j] = first + j < end ? args.pair_rows[first + j] : -1;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (rows[j] >= 0) packs[j] = pack_of(args.rows, rows[j]);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (rows[j] < 0) continue;
      const float weight = args.weights != nullptr ? args.weights[first + j] : 1.f;
      const Floats<N> row = widen(packs[j]);
      const Floats<N> bias =
          args.biases != nullptr ? widen(pack_of(args.biases, args.ids[first + j])) : filled<N>(0);
      sum = generate<N>([&](int i) { return sum[i] + weight * (row[i] + bias[i]); });
    }
  }
  store(static_cast<T*>(args.output) + at.offset, sum);
}

// Calls body.operator()<T, N>(shape), with a thread for each pack of the tokens' rows.
template <class Body>
void plan_token_packs(const ExpertRows& args, const Body& body) {
  dispatch(args.type, [&]<class T>() {
    const int pack = args.width % kPackSize<T> == 0 ? kPackSize<T> : 1;
    const int64_t threads = args.tokens * (args.width / pack);
    const LaunchShape shape{grid_extent(ceil_div<int64_t>(threads, kRoutingThreads)),
                            kRoutingThreads};
    pack == 1 ? body.template operator()<T, 1>(shape)
              : body.template operator()<T, kPackSize<T>>(shape);
  });
}

}  // namespace

void sort_by_expert_cuda(const ExpertSort& args, const AllocateFloats& allocate, Stream stream) {
  const int64_t pairs = args.pairs;
  const int64_t keys = int64_t{args.experts} + 1;
  const int64_t chunks = std::max<int64_t>(
      std::min({pairs / kFewestChunkPairs, kMostChunks, kMostExpertCounts / keys}), 1);
  auto* const memory = reinterpret_cast<int32_t*>(allocate(keys * (chunks + 1)));
  check_cuda(cudaMemsetAsync(memory, 0, keys * (chunks + 1) * sizeof(int32_t), stream),
             "clearing the experts' counts");
  const ExpertCounts table{memory, memory + keys, static_cast<int>(chunks),
                           ceil_div(pairs, chunks * kWarpSize) * kWarpSize};
  const auto warps = [](int64_t count) {
    return LaunchShape{grid_extent(ceil_div<int64_t>(count, kRoutingWarps)), kRoutingThreads};
  };
  launch(visit_pairs_kernel<false>, warps(chunks), stream, args, table);
  launch(scan_expert_counts_kernel, warps(keys), stream, args, table);
  launch(visit_pairs_kernel<true>, warps(chunks), stream, args, table);
}

void spread_to_experts_cuda(const ExpertRows& args, const void* tokens, void* rows, Stream stream) {
  plan_token_packs(args, [&]<class T, int N>(const LaunchShape& shape) {
    launch(spread_to_experts_kernel<T, N>, shape, stream, args, static_cast<const T*>(tokens),
           static_cast<T*>(rows));
  });
}

void sum_expert_rows_cuda(const ExpertSum& args, Stream stream) {
  plan_token_packs(args, [&]<class T, int N>(const LaunchShape& shape) {
    launch(sum_expert_rows_kernel<T, N>, shape, stream, args);
  });
}

}  // namespace hotops::nn
