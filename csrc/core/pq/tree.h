// The pruned search. For each child, subspace and code, a node holds the smallest table entry over
// the child's centres. Rounded addition is monotone, so the sum of m such entries is a true lower
// bound on the distance to each of those centres.
#pragma once

#include <algorithm>

#include "core/pq/search.h"

namespace hotops::pq {

inline constexpr int kTreeLevels = 3;
static_assert(int64_t{kFanOut} * kFanOut * kFanOut * kFanOut >= kMaxCenters);

// A float32 truncated to its upper 16 bits. A missing child has NaN, which sorts last.
using Bound = uint16_t;
inline constexpr Bound kMissingChild = 0x7fc0;

HOTOPS_HOST_DEVICE Bound bound_below(float distance) { return bits_of(distance) >> 16; }
HOTOPS_HOST_DEVICE float value_of(Bound bound) { return from_bits(uint32_t{bound} << 16); }

// A child's sort key is its bound, with the lowest bits replaced by the child's index.
inline constexpr uint32_t kChildMask = kFanOut - 1;
inline constexpr uint32_t kVisited = ~0u;

HOTOPS_HOST_DEVICE uint32_t child_key(float bound, int child) {
  return (bits_of(bound) & ~kChildMask) | child;
}

// A child whose bound equals the best distance may hold a lower label.
HOTOPS_HOST_DEVICE bool is_worth_a_visit(uint32_t key, uint32_t best_bits) {
  return key <= (best_bits | kChildMask);
}

// Level 0 holds the leaves' parents. A node's bounds for one subspace and code follow the distances
// in that row of the tables, so one pointer reaches all that a query needs of a subspace.
struct TreeLayout {
  TreeLayout(int centers, int k) {
    constexpr int kLineFloats = 32;
    constexpr int kBoundsPerFloat = sizeof(float) / sizeof(Bound);
    int end = ceil_div(k, kLineFloats) * kLineFloats * kBoundsPerFloat;
    for (int count = ceil_div(centers, kFanOut); count > 1; ++levels) {
      children[levels] = count;
      first_bound[levels] = end;
      count = ceil_div(count, kFanOut);
      end += count * kFanOut;
    }
    row_stride = ceil_div(end, kLineFloats * kBoundsPerFloat) * kLineFloats;
  }

  int levels = 0;
  int children[kTreeLevels] = {};     // the total over the level's nodes
  int first_bound[kTreeLevels] = {};  // offset in a table row, counted in Bounds
  int row_stride = 0;
};

struct Tree : TreeLayout {
  // The leaves' tables must have the layout's row stride.
  explicit Tree(const Leaves& leaves) : TreeLayout(leaves.centers, leaves.k), leaves(leaves) {}

  // [children, padded to whole nodes]
  HOTOPS_HOST_DEVICE Bound* bounds(int level, int subspace, int code) const {
    return reinterpret_cast<Bound*>(leaves.row(subspace, code)) + first_bound[level];
  }

  HOTOPS_HOST_DEVICE Bound least_in_node(int level, int node, int subspace, int code) const {
    const Bound* of_children = bounds(level, subspace, code) + node * kFanOut;
    Bound least = kMissingChild;
    for (int child = 0; child < kFanOut; ++child) least = std::min(least, of_children[child]);
    return least;
  }

  Leaves leaves;
};

// What the bounds are made from.
struct TreeSource {
  const float* tables;  // [m, k, k], indexed by subspace and two codes
  Codes slot_codes;     // the centre in each slot
};

void fill_bounds_cpu(const Tree& tree, const TreeSource& source, int threads);
void fill_bounds_cuda(const Tree& tree, const TreeSource& source, Stream stream);

void search_tree_cpu(const Tree& tree, const Search& search, int threads);
void search_tree_cuda(const Tree& tree, const Search& search, Stream stream);

// Writes how many nodes and leaves each query visits, giving up at about `limit`.
void count_visits_cpu(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                      int threads);
void count_visits_cuda(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                       Stream stream);

}  // namespace hotops::pq
