// The sort is a counting sort. Each warp counts a chunk of the pairs, a scan turns the counts into
// each chunk's first row for each expert, and the warp then places its pairs in order.
#include "core/nn/expert_routing.h"

#include <cassert>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::nn {
namespace {

constexpr int kRoutingThreads = 128;
constexpr int kExpertScanThreads = 1024;
// One block scans the counts, so there should be few. A warp places 32 pairs at a time.
constexpr int kMostExpertCounts = 1 << 14;
constexpr int kFewestChunkPairs = 4 * kWarpSize;

struct ExpertCounts {
  int32_t* counts;  // [experts + 1, chunks]
  int chunks;
  int64_t chunk_pairs;
};

template <bool kPlaces>
__global__ void __launch_bounds__(kRoutingThreads)
    visit_pairs_kernel(ExpertSort args, ExpertCounts table) {
  const int chunk = (blockIdx.x * kRoutingThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t end = min((chunk + 1) * table.chunk_pairs, int64_t{args.tokens} * args.choices);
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
    }
    if constexpr (kPlaces) {
      row = __shfl_sync(~0U, row, leader) + __popc(alike & ((1U << lane) - 1));
      if (pair >= end) return;
      args.row_pairs[row] = pair;
      args.row_tokens[row] = static_cast<int>(pair) / args.choices;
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

__global__ void __launch_bounds__(kExpertScanThreads)
    scan_expert_counts_kernel(ExpertSort args, ExpertCounts table) {
  __shared__ int of_warps[kWarpSize];
  const int64_t size = (int64_t{args.experts} + 1) * table.chunks;
  const int64_t share = ceil_div<int64_t>(size, kExpertScanThreads);
  const int64_t first = threadIdx.x * share;
  const int64_t end = min(first + share, size);
  int own = 0;
  for (int64_t i = first; i < end; ++i) own += table.counts[i];
  int row = sum_of_lanes_up_to_own(own);
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = row;
  __syncthreads();
  row -= own;
  for (int warp = 0; warp < threadIdx.x / kWarpSize; ++warp) row += of_warps[warp];
  for (int64_t i = first; i < end; ++i) {
    const int count = table.counts[i];
    table.counts[i] = row;
    row += count;
  }
  __syncthreads();
  for (int64_t expert = threadIdx.x; expert < args.experts; expert += kExpertScanThreads) {
    args.ends[expert] = table.counts[(expert + 1) * table.chunks];
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kRoutingThreads) sum_expert_rows_kernel(ExpertSum args) {
  constexpr int kInFlight = 4;
  const int64_t index = int64_t{blockIdx.x} * kRoutingThreads + threadIdx.x;
  const int64_t token = index / (args.width / N);
  if (token >= args.tokens) return;
  const int64_t column = index * N - token * args.width;
  const auto pack_of = [&](const void* matrix, int64_t row) {
    return read_pack<N>(static_cast<const T*>(matrix) + row * args.width + column);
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
  store(static_cast<T*>(args.output) + index * N, sum);
}

}  // namespace

void sort_by_expert_cuda(const ExpertSort& args, const AllocateFloats& allocate, Stream stream) {
  const int64_t pairs = int64_t{args.tokens} * args.choices;
  const int64_t keys = int64_t{args.experts} + 1;
  // With many pairs, long chunks would take more time than a long scan.
  const int64_t most_counts = std::max<int64_t>(kMostExpertCounts, pairs / 4);
  const int chunks = std::max<int64_t>(std::min(most_counts / keys, pairs / kFewestChunkPairs), 1);
  const ExpertCounts table{reinterpret_cast<int32_t*>(allocate(keys * chunks)), chunks,
                           ceil_div<int64_t>(pairs, int64_t{chunks} * kWarpSize) * kWarpSize};
  check_cuda(cudaMemsetAsync(table.counts, 0, keys * chunks * sizeof(int32_t), stream),
             "clearing the experts' counts");
  const LaunchShape warps{grid_extent(ceil_div(chunks, kRoutingThreads / kWarpSize)),
                          kRoutingThreads};
  launch(visit_pairs_kernel<false>, warps, stream, args, table);
  launch(scan_expert_counts_kernel, {1, kExpertScanThreads}, stream, args, table);
  launch(visit_pairs_kernel<true>, warps, stream, args, table);
}

void sum_expert_rows_cuda(const ExpertSum& args, Stream stream) {
  dispatch(args.type, [&]<class T>() {
    const int pack = args.width % kPackSize<T> == 0 ? kPackSize<T> : 1;
    const int64_t threads = args.tokens * (args.width / pack);
    launch(pack == 1 ? sum_expert_rows_kernel<T, 1> : sum_expert_rows_kernel<T, kPackSize<T>>,
           {grid_extent(ceil_div<int64_t>(threads, kRoutingThreads)), kRoutingThreads}, stream, args);
  });
}

}  // namespace hotops::nn
