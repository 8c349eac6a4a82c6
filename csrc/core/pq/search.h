// What all searches for the nearest centre share: the centres in leaves, and the results.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "core/pq/views.h"

namespace hotops::pq {

// The centres in a leaf, and the children of a node.
inline constexpr int kFanOut = 32;
// The last centre is repeated until the number of slots is a multiple of this.
inline constexpr int kSlotMultiple = 256;

// A segment is the 4 GiB of addresses that share their upper half.
HOTOPS_HOST_DEVICE uint64_t segment_of(const void* address) {
  return uint64_t{reinterpret_cast<uintptr_t>(address)} >> 32;
}

// If the tables lie in one segment, the GPU's tree search can use faster 32-bit addresses.
inline bool in_one_segment(const float* tables, int64_t count) {
  return segment_of(tables) == segment_of(tables + count - 1);
}

// The centres, with similar ones in the same leaf. A slot is a place in that order.
struct Leaves {
  int m;
  int k;
  int centers;
  // One row for each subspace and code, starting with its distances to all codewords in rank order.
  // Ranks renumber the codewords so that similar ones are close, and a leaf reads few cache lines.
  float* tables;
  int row_stride;
  const uint32_t* ranks;  // [leaf, word, kFanOut]: four subspaces in a word
  const int32_t* labels;  // [slots]

  HOTOPS_HOST_DEVICE float* row(int subspace, int code) const {
    const int64_t row_bytes = row_stride * int{sizeof(float)};
    return reinterpret_cast<float*>(reinterpret_cast<std::byte*>(tables) +
                                    (subspace * k + code) * row_bytes);
  }

  HOTOPS_HOST_DEVICE int slots() const { return ceil_div(centers, kSlotMultiple) * kSlotMultiple; }
  HOTOPS_HOST_DEVICE static constexpr int words(int m) { return ceil_div(m, 4); }
};

struct Search {
  Codes queries;
  int32_t* labels;
  float* distances;

  template <class Body>
  void for_each_part(int64_t most_queries, const Body& body) const {
    for (int64_t first = 0; first < queries.count; first += most_queries) {
      const Codes part{queries[first], std::min(most_queries, queries.count - first), queries.m};
      body(Search{part, labels + first, distances + first});
    }
  }
};

// The host's copy of the arrays that Leaves points to, except the tables.
struct LeafLayout {
  std::vector<int32_t> codeword_order;  // [m, k]: the code of each rank
  std::vector<int32_t> labels;
  std::vector<uint32_t> ranks;
};

LeafLayout lay_out_leaves(const Codewords& codewords, const Codes& centers, int threads);

// Calls body(m) with m as a compile-time constant, or with the constant 0 if it is large.
template <int kM = 16, class Body>
void with_constant_m(int m, const Body& body) {
  if constexpr (kM > 0) {
    if (m != kM) return with_constant_m<kM - 1>(m, body);
  }
  body(std::integral_constant<int, kM>{});
}

}  // namespace hotops::pq
