// The pruned search. For each child, subspace and code, a node holds the smallest table entry over
// the child's centres. Rounded addition is monotone, so the sum of m of those bounds the distance
// to every one of them exactly.
#pragma once

#include "core/pq/search.h"

namespace hotops::pq {

inline constexpr int kTreeLevels = 3;
static_assert(int64_t{kFanOut} * kFanOut * kFanOut * kFanOut >= kMaxCenters);

// The upper half of a float32, so rounded down. A missing child has a NaN, which sorts last.
using Bound = uint16_t;
inline constexpr Bound kMissingChild = 0x7fc0;

HOTOPS_HOST_DEVICE Bound bound_below(float distance) { return bits_of(distance) >> 16; }
HOTOPS_HOST_DEVICE float value_of(Bound bound) { return from_bits(uint32_t{bound} << 16); }

// One integer that sorts children by their bound, rounded down a little more, and names them.
inline constexpr uint32_t kChildMask = kFanOut - 1;
inline constexpr uint32_t kVisited = ~0u;

HOTOPS_HOST_DEVICE uint32_t child_key(float bound, int child) {
  return (bits_of(bound) & ~kChildMask) | child;
}

// A child whose bound equals the best distance may hold a lower label.
HOTOPS_HOST_DEVICE bool is_worth_a_visit(uint32_t key, uint32_t best_bits) {
  return key <= (best_bits | kChildMask);
}

struct Tree {
  // Level 0 holds the leaves' parents. Levels above the root have no bounds.
  Tree(const Leaves& leaves, Bound* bounds) : leaves(leaves) {
    int count = ceil_div(leaves.centers, kFanOut);
    for (; count > 1; ++levels) {
      children[levels] = count;
      first_node[levels] = nodes;
      count = ceil_div(count, kFanOut);
      nodes += count;
    }
    this->bounds = bounds;
  }

  HOTOPS_HOST_DEVICE int64_t node_size() const { return int64_t{leaves.m} * leaves.k * kFanOut; }
  int64_t size() const { return nodes * node_size(); }

  // [m, k, kFanOut]
  HOTOPS_HOST_DEVICE Bound* bounds_of(int level, int node) const {
    return bounds + (first_node[level] + node) * node_size();
  }

  Leaves leaves;
  Bound* bounds;
  int levels = 0;
  int nodes = 0;
  int children[kTreeLevels] = {};  // of all the level's nodes
  int first_node[kTreeLevels] = {};
};

// What the bounds are made from.
struct TreeSource {
  const float* tables;  // [m, k, k], by code on both sides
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
