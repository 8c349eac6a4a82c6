// The exact half of the dense search. A warp compares its query with the group that scored best,
// and then with every group that the scores' rounding errors leave in doubt.
#include "core/pq/dense.h"
#include "core/pq/warp_query.cuh"

namespace hotops::pq {
namespace {

__global__ void __launch_bounds__(kQueryWarps* kWarpSize)
    check_kernel(const __grid_constant__ DenseCenters centers, DenseScratch scratch,
                 Search search) {
  const int64_t index = warp_in_grid();
  if (index >= search.queries.count) return;
  const int groups = centers.groups();
  const float* scores = scratch.scores + index * groups;
  WarpQuery<0> query(centers.leaves, search.queries[index]);
  const auto visit_group = [&](int group) {
    constexpr int kLeaves = kGroupSlots / kFanOut;
#pragma unroll 1
    for (int leaf = 0; leaf < kLeaves; ++leaf) query.visit(query.fetch(group * kLeaves + leaf));
  };

  float own_least = kInfinity;
  int own_group = 0;
#pragma unroll 8
  for (int group = threadIdx.x; group < groups; group += kWarpSize) {
    const float score = __ldg(scores + group);
    if (score < own_least) own_least = score, own_group = group;
  }
  float least = own_least;
  for (int step = 1; step < kWarpSize; step *= 2) {
    least = fminf(least, __shfl_xor_sync(~0u, least, step));
  }
  const int likeliest = warp_min(own_least == least ? own_group : ~0u);
  visit_group(likeliest);

  const float limit = __double2float_ru(
      score_limit(centers.codewords, scratch.queries.norms[2 * index], from_bits(query.best())));
  // Reread the scores only of the few lanes whose minimum is within the limit.
  for (unsigned lanes = __ballot_sync(~0u, own_least <= limit); lanes != 0; lanes &= lanes - 1) {
    for (int first = __ffs(lanes) - 1; first < groups; first += kWarpSize * kWarpSize) {
      const int group = first + threadIdx.x * kWarpSize;
      const bool possible = group < groups && group != likeliest && __ldg(scores + group) <= limit;
      for (unsigned rest = __ballot_sync(~0u, possible); rest != 0; rest &= rest - 1) {
        visit_group(first + (__ffs(rest) - 1) * kWarpSize);
      }
    }
  }
  query.write(search, index);
}

__global__ void scan_kernel(const __grid_constant__ Leaves leaves, Search search) {
  const int64_t index = warp_in_grid();
  if (index >= search.queries.count) return;
  WarpQuery<0> query(leaves, search.queries[index]);
  for (int leaf = 0; leaf * kFanOut < leaves.centers; ++leaf) query.visit(query.fetch(leaf));
  query.write(search, index);
}

}  // namespace

void search_dense_cuda(const DenseCenters& centers, const DenseScratch& scratch,
                       const Search& search, Stream stream) {
  score_groups_cuda(centers, scratch, search.queries, stream);
  launch(check_kernel, query_launch_shape(search.queries.count), stream, centers, scratch, search);
}

void scan_leaves_cuda(const Leaves& leaves, const Search& search, Stream stream) {
  launch(scan_kernel, query_launch_shape(search.queries.count), stream, leaves, search);
}

}  // namespace hotops::pq
