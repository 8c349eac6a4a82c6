// A warp walks the tree for one query. The tables and the bounds stay in the L2 cache, and a visit
// reads 64 bytes of a node, or a few sectors of a table row, for each subspace.
#include <algorithm>

#include "core/pq/tree.h"
#include "core/pq/warp_query.cuh"

namespace hotops::pq {
namespace {

// A block takes a node and a subspace, and a thread one code.
__global__ void bounds_kernel(const __grid_constant__ Tree tree, TreeSource source, int level) {
  const int k = tree.leaves.k;
  const int node = blockIdx.x / tree.leaves.m;
  const int subspace = blockIdx.x % tree.leaves.m;
  const int64_t offset = (int64_t{subspace} * k + threadIdx.x) * kFanOut;
  const float* column = source.tables + int64_t{subspace} * k * k + threadIdx.x;
  for (int lane = 0; lane < kFanOut; ++lane) {
    const int child = node * kFanOut + lane;
    Bound least = kMissingChild;
    if (child < tree.children[level]) {
#pragma unroll 8
      for (int i = 0; i < kFanOut; ++i) {
        least = min(
            least, level > 0
                       ? tree.bounds_of(level - 1, child)[offset + i]
                       : bound_below(column[source.slot_codes[child * kFanOut + i][subspace] * k]));
      }
    }
    tree.bounds_of(level, node)[offset + lane] = least;
  }
}

template <int kM, bool kCounting>
struct Walk {
  template <int kLevel = kTreeLevels - 1>
  __device__ void visit_node(int node = 0) {
    uint32_t key = threadIdx.x == 0 ? 0 : kVisited;
    if (kLevel < tree.levels) key = child_key(bound(tree.bounds_of(kLevel, node)), threadIdx.x);
#pragma unroll 1
    for (uint32_t next = warp_min(key); is_worth_a_visit(next, query.best());) {
      if (kCounting && visits >= visit_limit) return;
      const int child = node * kFanOut + (next & kChildMask);
      if (key == next) key = kVisited;
      next = warp_min(key);
      if constexpr (kLevel > 0) {
        visit_node<kLevel - 1>(child);
      } else {
        ++visits;
        query.visit_leaf(child);
      }
    }
  }

  __device__ float bound(const Bound* bounds) {
    constexpr int kUnrolled = kM > 0 ? kM : 8;
    ++visits;
    bounds += threadIdx.x;
    float sum = -0.f;
#pragma unroll kUnrolled
    for (int subspace = 0; subspace < query.m(); ++subspace) {
      sum += value_of(__ldg(bounds + size_t{query.row(subspace)} * kFanOut));
    }
    return sum;
  }

  const Tree& tree;
  WarpQuery<kM> query;
  int visit_limit = 0;
  int visits = 0;
};

template <int kM>
__global__ void __launch_bounds__(kQueryWarps* kWarpSize)
    search_kernel(const __grid_constant__ Tree tree, Search search, int queries_per_warp) {
  const int64_t first = warp_in_grid() * queries_per_warp;
  const int64_t end = min(first + queries_per_warp, search.queries.count);
#pragma unroll 1
  for (int64_t index = first; index < end; ++index) {
    Walk<kM, false> walk{tree, {tree.leaves, search.queries[index]}};
    walk.visit_node();
    walk.query.write(search, index);
  }
}

__global__ void count_kernel(const __grid_constant__ Tree tree, Codes queries, int limit,
                             int32_t* visits) {
  const int64_t index = warp_in_grid();
  if (index >= queries.count) return;
  Walk<0, true> walk{tree, {tree.leaves, queries[index]}, limit};
  walk.visit_node();
  if (threadIdx.x == 0) visits[index] = walk.visits;
}

}  // namespace

void fill_bounds_cuda(const Tree& tree, const TreeSource& source, Stream stream) {
  for (int level = 0; level < tree.levels; ++level) {
    const int64_t nodes = ceil_div(tree.children[level], kFanOut);
    launch(bounds_kernel, {grid_extent(nodes * tree.leaves.m), dim3(tree.leaves.k)}, stream, tree,
           source, level);
  }
}

void search_tree_cuda(const Tree& tree, const Search& search, Stream stream) {
  // Several queries a warp even out their costs, once there are enough to fill the device.
  const int64_t count = search.queries.count;
  const int queries_per_warp = std::clamp<int64_t>(count >> 16, 1, tuning("T_QPW", 16));
  with_constant_m(tree.leaves.m, [&](auto m) {
    launch(search_kernel<decltype(m)::value>,
           query_launch_shape(ceil_div<int64_t>(count, queries_per_warp)), stream, tree, search,
           queries_per_warp);
  });
}

void count_visits_cuda(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                       Stream stream) {
  launch(count_kernel, query_launch_shape(queries.count), stream, tree, queries, limit, visits);
}

}  // namespace hotops::pq
