// Sorts the entries by row, and sums each run of equal rows with the thread group of its first
// entry. A common n-gram or padding makes runs of many thousands, so the tiles that lie wholly
// inside one run are summed first, in parallel.
#include "core/optim/merge.h"

#include <cassert>
#include <cub/device/device_radix_sort.cuh>

#include "core/common/subwarp_rows.cuh"

namespace hotops::optim {
namespace {

constexpr int kTile = 64;
constexpr int kPack = 4;
constexpr int kInFlight = 4;
// Most runs have one entry and are bound by the latency of dependent loads, so keep occupancy high.
constexpr int kMinBlocks = 8;

struct SortedMerge : Merge {
  int64_t* sorted_rows;
  int64_t* order;  // each sorted entry's place in `values`
};

__global__ void places_kernel(int64_t count, int64_t* places) {
  const int64_t entry = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (entry < count) places[entry] = entry;
}

// A stable radix sort on only the bits that a row index uses. ATen's sort has no such option.
SortedMerge sorted(const Merge& merge, const AllocateFloats& allocate, Stream stream) {
  constexpr int kThreads = 256;
  auto* const places = reinterpret_cast<int64_t*>(allocate(6 * merge.count));
  const SortedMerge result{merge, places + merge.count, places + 2 * merge.count};
  launch(places_kernel, {grid_extent(ceil_div<int64_t>(merge.count, kThreads)), kThreads}, stream,
         merge.count, places);
  const int bits = std::bit_width<uint64_t>(merge.table_rows | 1);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, merge.entry_rows, result.sorted_rows,
                                               places, result.order, merge.count, 0, bits, stream),
               "sorting a gradient's rows");
  };
  sort(nullptr);
  sort(allocate(bytes / sizeof(float) + 1));
  return result;
}

// Adds read(i) to `sum` for i from begin to end, in that order.
template <int N, class Read>
__device__ void add_range(Floats<N>& sum, int64_t begin, int64_t end, const Read& read) {
#pragma unroll kInFlight
  for (int64_t index = begin; index < end; ++index) {
    const Floats<N> term = read(index);
    sum = generate<N>([&](int i) { return sum[i] + term[i]; });
  }
}

template <class T, int N>
__device__ void add_entries(Floats<N>& sum, const SortedMerge& merge, int64_t begin, int64_t end,
                            int column) {
  const T* values = static_cast<const T*>(merge.values.data) + column;
  add_range(sum, begin, end,
            [&](int64_t entry) { return load<N>(values + merge.order[entry] * merge.width); });
}

// An exponential search, which is quick for short runs.
__device__ int64_t end_of_run(const SortedMerge& merge, int64_t first) {
  const auto is_inside = [&](int64_t entry) {
    return entry < merge.count && merge.sorted_rows[entry] == merge.sorted_rows[first];
  };
  int64_t last = first;
  int64_t step = 1;
  for (; is_inside(last + step); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) last += is_inside(last + step) ? step : 0;
  return last + 1;
}

template <class T, int N>
__global__ void sum_tiles_kernel(SortedMerge merge, float* tile_sums) {
  const int64_t tile = subwarp_row();
  const int64_t begin = tile * kTile;
  if (begin + kTile > merge.count) return;
  if (merge.sorted_rows[begin] != merge.sorted_rows[begin + kTile - 1]) return;
  for (int column = threadIdx.x * N; column < merge.width; column += blockDim.x * N) {
    Floats<N> sum{};
    add_entries<T>(sum, merge, begin, begin + kTile, column);
    store(tile_sums + tile * merge.width + column, sum);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kSubwarpBlock, kMinBlocks)
    sum_runs_kernel(SortedMerge merge, const float* tile_sums) {
  const int64_t entry = subwarp_row();
  if (entry >= merge.count) return;
  const int64_t row = merge.sorted_rows[entry];
  assert(row >= 0 && row < merge.table_rows && "merge_rows: a row is out of range");
  const bool leads = entry == 0 || merge.sorted_rows[entry - 1] != row;
  if (threadIdx.x == 0) merge.rows[entry] = leads ? row : kMergedAway;

  const int64_t end = leads ? end_of_run(merge, entry) : entry;
  const int64_t first_tile = ceil_div<int64_t>(entry, kTile);
  const int64_t end_tile = max(first_tile, end / kTile);
  for (int column = threadIdx.x * N; column < merge.width; column += blockDim.x * N) {
    Floats<N> sum{};
    add_entries<T>(sum, merge, entry, min(end, first_tile * kTile), column);
    add_range(sum, first_tile, end_tile,
              [&](int64_t tile) { return load<N>(tile_sums + tile * merge.width + column); });
    add_entries<T>(sum, merge, end_tile * kTile, end, column);
    store(merge.sums + entry * merge.width + column, sum);
  }
}

template <class T, int N>
__global__ void scatter_kernel(int64_t count, int width, const int64_t* rows, const float* sums,
                               T* table) {
  const int64_t entry = subwarp_row();
  if (entry >= count || rows[entry] == kMergedAway) return;
  T* row = table + rows[entry] * width;
  for_each_column<N>(
      width, [&](int column) { store(row + column, load<N>(sums + entry * width + column)); });
}

}  // namespace

void merge_cuda(const Merge& unsorted, const AllocateFloats& allocate, Stream stream) {
  const SortedMerge merge = sorted(unsorted, allocate, stream);
  const int64_t tiles = ceil_div<int64_t>(merge.count, kTile);
  float* tile_sums = allocate(tiles * merge.width);
  dispatch(merge.values.type, [&]<class T>() {
    dispatch_pack<kPack>(merge.width, [&]<int N>() {
      const int packs = merge.width / N;
      launch(sum_tiles_kernel<T, N>, subwarp_launch(tiles, packs), stream, merge, tile_sums);
      launch(sum_runs_kernel<T, N>, subwarp_launch(merge.count, packs), stream, merge, tile_sums);
    });
  });
}

void scatter_rows_cuda(int64_t count, int width, const int64_t* rows, const float* sums,
                       Buffer table, Stream stream) {
  dispatch(table.type, [&]<class T>() {
    dispatch_pack<kPack>(width, [&]<int N>() {
      launch(scatter_kernel<T, N>, subwarp_launch(count, width / N), stream, count, width, rows,
             sums, static_cast<T*>(table.data));
    });
  });
}

}  // namespace hotops::optim
