// A warp takes one coordinate of one centre. It reads the histogram once, and a table row for each
// codeword that a member uses.
#include "core/common/launch.cuh"
#include "core/pq/update.h"

namespace hotops::pq {
namespace {

constexpr int kWarps = 4;
constexpr int kCodesPerLane = kMaxCodewords / kWarpSize;

template <class Count>
__global__ void update_kernel(CenterUpdate<Count> update) {
  const int64_t coordinate = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (coordinate >= update.count * update.m) return;
  const int k = update.k;
  const int lane = threadIdx.x;
  const float* table = update.table_of(coordinate);

  double costs[kCodesPerLane] = {};
  bool has_members = false;
  for (int first = 0; first < k; first += kWarpSize) {
    const Count counts = first + lane < k ? update.histogram[coordinate * k + first + lane] : 0;
    for (unsigned used = __ballot_sync(~0u, counts != 0); used != 0; used &= used - 1) {
      has_members = true;
      const int member = __ffs(used) - 1;
      const auto count = static_cast<double>(__shfl_sync(~0u, counts, member));
      const float* distances = table + (first + member) * k;
#pragma unroll
      for (int i = 0; i < kCodesPerLane; ++i) {
        const int code = i * kWarpSize + lane;
        if (code < k) costs[i] += product(count, double{distances[code]});
      }
    }
  }
  if (!has_members) return;

  double least = kInfinity;
  int best = 0;
#pragma unroll
  for (int i = 0; i < kCodesPerLane; ++i) {
    const int code = i * kWarpSize + lane;
    if (code < k && costs[i] < least) least = costs[i], best = code;
  }
  for (int step = 1; step < kWarpSize; step *= 2) {
    const double cost = __shfl_xor_sync(~0u, least, step);
    const int code = __shfl_xor_sync(~0u, best, step);
    if (cost < least || (cost == least && code < best)) least = cost, best = code;
  }
  if (lane == 0) update.centers[coordinate] = best;
}

}  // namespace

template <class Count>
void update_centers_cuda(const CenterUpdate<Count>& update, Stream stream) {
  const unsigned blocks = grid_extent(ceil_div<int64_t>(update.count * update.m, kWarps));
  launch(update_kernel<Count>, {blocks, dim3(kWarpSize, kWarps)}, stream, update);
}

template void update_centers_cuda(const CenterUpdate<int32_t>&, Stream);
template void update_centers_cuda(const CenterUpdate<int64_t>&, Stream);

}  // namespace hotops::pq
