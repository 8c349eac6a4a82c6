// The kernels of vector_steps.h. Their atomics add integers, so the order doesn't matter.
#include <cassert>

#include "core/pq/count_in_warp.cuh"
#include "core/pq/vector_steps.h"

namespace hotops::pq {
namespace {

constexpr int kStepThreads = 256;
constexpr int kSummedColumnsOfALane = 4;
constexpr int kTallyThreads = 1024;
constexpr int kTalliedRowsOfABlock = 16 * kTallyThreads;
constexpr int kMostClustersInShared = 8192;

__device__ __forceinline__ void add_atomically(int64_t* sum, int64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
}

__device__ __forceinline__ int checked_label(int32_t label, int64_t clusters) {
  assert(label >= 0 && label < clusters && "expected labels from 0 to the cluster count - 1");
  return label;
}

// A row has one thread for each of its interleaved sums.
template <class T>
__global__ void __launch_bounds__(kStepThreads) normalize_kernel(Normalize<T> step) {
  constexpr int kSums = Normalize<T>::kSums;
  const int64_t row = (int64_t{blockIdx.x} * kStepThreads + threadIdx.x) / kSums;
  const unsigned lanes = __ballot_sync(~0U, row < step.count);
  if (row >= step.count) return;
  const int part = threadIdx.x % kSums;
  double largest = step.largest(row, part, kSums);
  for (int i = 1; i < kSums; i *= 2) largest = fmax(largest, __shfl_xor_sync(lanes, largest, i));
  const double scale = step.safe_scale(largest);
  double own = 0;
#pragma unroll 16
  for (int first = 0; first + kSums <= step.width; first += kSums) {
    own += step.square(row, first + part, scale);
  }
  double sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = __shfl_sync(lanes, own, i, kSums);
  step.finish(row, scale, sums, part, kSums);
}

// The sums take one atomic for each run of rows with the same label. So a counting sort first
// groups the moves: each row that enters a cluster, and each that leaves one.
struct Moves {
  int* total;
  int* ends;   // each cluster's count, then the start of its moves, and at last their end
  int2* list;  // a label, and a row that enters or the complement of one that leaves
  int stride;

  __device__ int& end(int64_t cluster) const { return ends[cluster * stride]; }
};

// Counts the moves, or lists them once the clusters have their places.
template <bool kLists>
__global__ void __launch_bounds__(kStepThreads) find_moves_kernel(AddToClusters step, Moves moves) {
  const int row = blockIdx.x * kStepThreads + threadIdx.x;
  int label = -1, old_label = -1;
  if (row < step.rows.count) {
    label = checked_label(step.labels[row], step.clusters);
    if (step.old_labels) old_label = checked_label(step.old_labels[row], step.clusters);
  }
  const unsigned changed = __ballot_sync(~0U, label != old_label);
  if (label == old_label) return;
  const auto add = [&](int2 move) {
    const int place = count_in_warp(changed, moves.ends, move.x, moves.stride);
    if (kLists) moves.list[place] = move;
  };
  add({label, row});
  if (step.old_labels) add({old_label, ~row});
}

// The clusters may come in any order.
__global__ void __launch_bounds__(kStepThreads) place_moves_kernel(int64_t clusters, Moves moves) {
  const int64_t cluster = int64_t{blockIdx.x} * kStepThreads + threadIdx.x;
  if (cluster < clusters) moves.end(cluster) = atomicAdd(moves.total, moves.end(cluster));
}

// A warp takes some columns of 32 moves at a time.
__global__ void __launch_bounds__(kStepThreads) add_moves_kernel(AddToClusters step, Moves moves) {
  constexpr int kColumns = kSummedColumnsOfALane, kRowsAtOnce = 8;
  const int lane = threadIdx.x % kWarpSize, width = step.rows.width, total = *moves.total;
  const int first_column = blockIdx.y * kColumns * kWarpSize + lane;
  int columns[kColumns];
  double scales[kColumns];
  for (int i = 0; i < kColumns; ++i) {
    columns[i] = min(first_column + i * kWarpSize, width - 1);
    scales[i] = step.scales[columns[i]];
  }
  int64_t label = 0, sums[kColumns] = {};
  const auto flush = [&] {
    for (int i = 0; i < kColumns; ++i) {
      if (sums[i] != 0 && first_column + i * kWarpSize < width) {
        add_atomically(step.sums + label * width + columns[i], sums[i]);
      }
      sums[i] = 0;
    }
  };
  for (int first = blockIdx.x * kStepThreads + threadIdx.x - lane; first < total;
       first += gridDim.x * kStepThreads) {
    const int2 own = moves.list[min(first + lane, total - 1)];
    const int count = min(kWarpSize, total - first);
    for (int start = 0; start < count; start += kRowsAtOnce) {
      float values[kRowsAtOnce][kColumns];
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const int row = __shfl_sync(~0U, own.y, start + r);
        for (int i = 0; i < kColumns; ++i)
          values[r][i] = __ldg(step.rows[max(row, ~row)] + columns[i]);
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const int next_label = __shfl_sync(~0U, own.x, start + r);
        const bool leaves = __shfl_sync(~0U, own.y, start + r) < 0;
        if (next_label != label) flush();
        label = next_label;
        const float sign = start + r >= count ? 0.F : leaves ? -1.F : 1.F;
        for (int i = 0; i < kColumns; ++i) sums[i] += step.term(sign * values[r][i], scales[i]);
      }
    }
  }
  flush();
}

// Atomics on few addresses are slow, so a block sums in shared memory first. Atomics there have 32
// bits, so each half of a significand has its own sum.
__global__ void __launch_bounds__(kTallyThreads) tally_kernel(Tally step) {
  constexpr int kHalf = 12;
  __shared__ uint32_t low[Tally::kExponents], high[Tally::kExponents], sizes[kMostClustersInShared];
  const int shared_clusters = step.clusters <= kMostClustersInShared ? step.clusters : 0;
  if (threadIdx.x < Tally::kExponents) low[threadIdx.x] = high[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < shared_clusters; i += kTallyThreads) sizes[i] = 0;
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kTalliedRowsOfABlock;
  const int64_t end = std::min(first + kTalliedRowsOfABlock, step.count);
#pragma unroll 4
  for (int64_t row = first + threadIdx.x; row < end; row += kTallyThreads) {
    const float distance = __ldg(step.distances + row);
    const int64_t label = checked_label(__ldg(step.labels + row), step.clusters);
    if (shared_clusters > 0) {
      atomicAdd(sizes + label, 1);
    } else {
      add_atomically(step.counts + 2 * label, 1);
    }
    if (distance == 0) add_atomically(step.counts + 2 * label + 1, 1);
    atomicAdd(low + step.exponent(distance), step.significand(distance) % (1 << kHalf));
    atomicAdd(high + step.exponent(distance), step.significand(distance) >> kHalf);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < shared_clusters; i += kTallyThreads) {
    if (sizes[i] != 0) add_atomically(step.counts + 2 * i, sizes[i]);
  }
  if (threadIdx.x >= Tally::kExponents) return;
  const int64_t sum = (int64_t{high[threadIdx.x]} << kHalf) + low[threadIdx.x];
  if (sum != 0) add_atomically(step.significands + threadIdx.x, sum);
}

}  // namespace

template <class T>
void normalize_cuda(const Normalize<T>& step, Stream stream) {
  if (step.count == 0) return;
  const unsigned blocks = grid_extent(ceil_div<int64_t>(step.count * step.kSums, kStepThreads));
  launch(normalize_kernel<T>, {blocks, kStepThreads}, stream, step);
}

template void normalize_cuda(const Normalize<float>&, Stream);
template void normalize_cuda(const Normalize<double>&, Stream);

void add_to_clusters_cuda(const AddToClusters& step, int32_t* scratch, Stream stream) {
  if (step.rows.count == 0) return;
  int32_t* counts = scratch + 4 * step.rows.count;
  const int64_t size = step.clusters * step.count_stride();
  const Moves moves{counts + size, counts, reinterpret_cast<int2*>(scratch), step.count_stride()};
  check_cuda(cudaMemsetAsync(counts, 0, (size + 1) * sizeof(int32_t), stream), "clearing memory");
  const auto a_thread_for_each = [](int64_t items) {
    return LaunchShape{grid_extent(ceil_div<int64_t>(std::max<int64_t>(items, 1), kStepThreads)),
                       kStepThreads};
  };
  LaunchShape shape = a_thread_for_each(step.rows.count);
  launch(find_moves_kernel<false>, shape, stream, step, moves);
  launch(place_moves_kernel, a_thread_for_each(step.clusters), stream, step.clusters, moves);
  launch(find_moves_kernel<true>, shape, stream, step, moves);
  // Only the GPU knows how many moves there are, so a full grid shares them out.
  const int resident = resident_blocks(reinterpret_cast<const void*>(add_moves_kernel), shape);
  shape.grid.y = ceil_div(step.rows.width, kSummedColumnsOfALane * kWarpSize);
  shape.grid.x = std::clamp(resident / shape.grid.y, 1U, shape.grid.x);
  launch(add_moves_kernel, shape, stream, step, moves);
}

void tally_cuda(const Tally& step, Stream stream) {
  if (step.count == 0) return;
  const unsigned blocks = grid_extent(ceil_div<int64_t>(step.count, kTalliedRowsOfABlock));
  launch(tally_kernel, {blocks, kTallyThreads}, stream, step);
}

}  // namespace hotops::pq
