// A warp walks the tree for one query. The tables and the bounds stay in the L2 cache, and a visit
// reads 64 bytes of a node, or a few sectors of a table row, for each subspace.
#include <algorithm>

#include "core/pq/tree.h"
#include "core/pq/warp_query.cuh"

namespace hotops::pq {
namespace {

// One block for each node and subspace, and one thread for each code.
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
    const auto take_next = [&] {
      const uint32_t next = warp_min(key);
      if (key == next) key = kVisited;
      return next;
    };
    const auto child = [&](uint32_t of) { return node * kFanOut + (of & kChildMask); };
    const auto is_wanted = [&](uint32_t next) {
      return is_worth_a_visit(next, query.best()) && (!kCounting || visits < visit_limit);
    };
    if constexpr (kLevel > 0) {
#pragma unroll 1
      for (uint32_t next = take_next(); is_wanted(next); next = take_next()) {
        visit_node<kLevel - 1>(child(next));
      }
    } else {
      uint32_t next = take_next();
      if (!is_wanted(next)) return;
      auto ahead = query.fetch(child(next));
#pragma unroll 1
      do {
        const auto leaf = ahead;
        next = take_next();
        if (is_wanted(next)) ahead = query.fetch(child(next));
        ++visits;
        query.visit(leaf);
      } while (is_wanted(next));
    }
  }

  __device__ float bound(uint32_t place) {
    constexpr int kUnrolled = kM > 0 ? kM : 8;
    ++visits;
    float sum = -0.f;
#pragma unroll kUnrolled
    for (int subspace = 0; subspace < query.m(); ++subspace) {
      sum += value_of(query.template in_row<Bound>(subspace, place));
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
// Higher occupancy hides latency, but above this m the warps' table rows overflow the L1 cache.
constexpr int kMaxFullOccupancyM = 6;
#if __CUDA_ARCH__ == 900
constexpr int kFullOccupancyBlocks = 32;
#else
constexpr int kFullOccupancyBlocks = 16;
#endif

constexpr int min_blocks(int m) {
  return m > 0 && m <= kMaxFullOccupancyM ? kFullOccupancyBlocks : 16;
}
// A multiprocessor holds at most 32 blocks, so one-warp blocks limit the occupancy.
constexpr int warps_in_block(int m) { return m > kMaxFullOccupancyM ? 1 : kQueryWarps; }

template <int kM>
__global__ void __launch_bounds__(kQueryWarps* kWarpSize, min_blocks(kM))
    search_kernel(const __grid_constant__ Tree tree, Search search, uint32_t queries_per_warp) {
  const uint32_t last = search.queries.count - 1;
  const uint32_t first = blockIdx.x * queries_per_warp;
#pragma unroll 1
  for (uint32_t round = first; round < first + queries_per_warp; ++round) {
    // Spare warps repeat the last query. A branch on threadIdx would cost every reduction a check
    // for divergence.
    const uint32_t index = min(round * warps_in_block(kM) + threadIdx.y, last);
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
    // With enough queries to fill the device, give each warp several to balance the load.
    const int64_t count = part.queries.count;
    const int queries_per_warp = std::clamp<int64_t>(count >> 16, 1, 16);
    const Leaves& leaves = tree.leaves;
    const bool fits_segment =
        in_one_segment(leaves.tables, int64_t{leaves.m} * leaves.k * leaves.row_stride);
    with_constant_m(fits_segment ? leaves.m : 0, [&](auto m) {
      const LaunchShape shape =
          query_launch_shape(ceil_div<int64_t>(count, queries_per_warp), warps_in_block(m));
      launch(search_kernel<decltype(m)::value>, shape, stream, tree, part, queries_per_warp);
    });
  });
}

void count_visits_cuda(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                       Stream stream) {
  launch(count_kernel, query_launch_shape(queries.count), stream, tree, queries, limit, visits);
}

}  // namespace hotops::pq
