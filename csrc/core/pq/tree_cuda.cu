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
  const int code = threadIdx.x;
  const float* column = source.tables + int64_t{subspace} * k * k + code;
  const auto least_in_leaf = [&](int leaf) {
    float least = kInfinity;
#pragma unroll 8
    for (int slot = leaf * kFanOut; slot < (leaf + 1) * kFanOut; ++slot) {
      least = fminf(least, column[source.slot_codes[slot][subspace] * k]);
    }
    return bound_below(least);
  };
  for (int child = node * kFanOut; child < (node + 1) * kFanOut; ++child) {
    Bound least = kMissingChild;
    if (child < tree.children[level]) {
      least =
          level == 0 ? least_in_leaf(child) : tree.least_in_node(level - 1, child, subspace, code);
    }
    tree.bounds(level, subspace, code)[child] = least;
  }
}

template <int kM, bool kCounting>
struct Walk {
  template <int kLevel = kTreeLevels - 1>
  __device__ void visit_node(int node = 0) {
    uint32_t key = threadIdx.x == 0 ? 0 : kVisited;
    if (kLevel < tree.levels)
      key = child_key(bound(tree.first_bound[kLevel] + node * kFanOut + threadIdx.x), threadIdx.x);
#pragma unroll 1
    while (__any_sync(~0u, is_worth_a_visit(key, query.best()))) {
      if (kCounting && visits >= visit_limit) return;
      const uint32_t next = warp_min(key);
      const int child = node * kFanOut + (next & kChildMask);
      if (key == next) key = kVisited;
      if constexpr (kLevel > 0) {
        visit_node<kLevel - 1>(child);
      } else {
        ++visits;
        query.visit_leaf(child);
      }
    }
  }

  __device__ float bound(uint32_t place) {
    constexpr int kUnrolled = kM > 0 ? kM : 8;
    ++visits;
    float sum = -0.f;
#pragma unroll kUnrolled
    for (int subspace = 0; subspace < query.m(); ++subspace) {
      sum += value_of(__ldg(reinterpret_cast<const Bound*>(query.row(subspace)) + place));
    }
    return sum;
  }

  const Tree& tree;
  WarpQuery<kM> query;
  int visit_limit = 0;
  int visits = 0;
};

// 32-bit indices save a tenth of the instructions.
constexpr int64_t kQueriesPerLaunch = int64_t{1} << 30;
// Leaves a thread 64 registers. More resident warps are no faster.
constexpr int kMinBlocks = 16;

template <int kM>
__global__ void __launch_bounds__(kQueryWarps* kWarpSize, kMinBlocks)
    search_kernel(const __grid_constant__ Tree tree, Search search, uint32_t queries_per_warp) {
  const uint32_t last = search.queries.count - 1;
  const uint32_t first = blockIdx.x * queries_per_warp;
#pragma unroll 1
  for (uint32_t round = first; round < first + queries_per_warp; ++round) {
    // Spare warps repeat the last query. A branch on threadIdx would cost every reduction a check
    // for divergence.
    const uint32_t index = min(round * kQueryWarps + threadIdx.y, last);
    const uint32_t m = kM > 0 ? kM : search.queries.m;
    Walk<kM, false> walk{tree, {tree.leaves, search.queries.data + size_t{index} * m}};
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
  search.for_each_part(kQueriesPerLaunch, [&](const Search& part) {
    // Several queries a warp even out their costs, once there are enough to fill the device.
    const int64_t count = part.queries.count;
    const int queries_per_warp = std::clamp<int64_t>(count >> 16, 1, 16);
    with_constant_m(tree.leaves.m, [&](auto m) {
      launch(search_kernel<decltype(m)::value>,
             query_launch_shape(ceil_div<int64_t>(count, queries_per_warp)), stream, tree, part,
             queries_per_warp);
    });
  });
}

void count_visits_cuda(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                       Stream stream) {
  launch(count_kernel, query_launch_shape(queries.count), stream, tree, queries, limit, visits);
}

}  // namespace hotops::pq
