#include <algorithm>
#include <array>
#include <limits>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/tree.h"

namespace hotops::pq {
namespace {

constexpr int64_t kQueriesPerTask = 256;

// `bounds` is the node's [k, kFanOut] for `subspace`.
void bound_leaf(const Tree& tree, const TreeSource& source, int leaf, int subspace, Bound* bounds) {
  const int k = tree.leaves.k;
  std::array<float, kMaxCodewords> least;
  least.fill(kInfinity);
  for (int slot = leaf * kFanOut; slot < (leaf + 1) * kFanOut; ++slot) {
    const float* row =
        source.tables + (int64_t{subspace} * k + source.slot_codes[slot][subspace]) * k;
    for (int code = 0; code < k; ++code) least[code] = std::min(least[code], row[code]);
  }
  for (int code = 0; code < k; ++code) bounds[code * kFanOut] = bound_below(least[code]);
}

void bound_children(const Tree& tree, const TreeSource& source, int level, int node, int subspace) {
  const int k = tree.leaves.k;
  const int64_t offset = int64_t{subspace} * k * kFanOut;
  Bound* bounds = tree.bounds_of(level, node) + offset;
  std::fill_n(bounds, k * kFanOut, kMissingChild);
  const int end = std::min(tree.children[level], (node + 1) * kFanOut);
  for (int child = node * kFanOut; child < end; ++child, ++bounds) {
    if (level == 0) {
      bound_leaf(tree, source, child, subspace, bounds);
      continue;
    }
    const Bound* below = tree.bounds_of(level - 1, child) + offset;
    for (int code = 0; code < k; ++code, below += kFanOut) {
      bounds[code * kFanOut] = *std::min_element(below, below + kFanOut);
    }
  }
}

template <int kM>
class Walk {
 public:
  Walk(const Tree& tree, int visit_limit)
      : tree_(tree), visit_limit_(visit_limit), rows_(tree.leaves.m), row_indices_(tree.leaves.m) {}

  void run(const uint8_t* query) {
    for (int subspace = 0; subspace < m(); ++subspace) {
      row_indices_[subspace] = subspace * tree_.leaves.k + query[subspace];
      rows_[subspace] = tree_.leaves.tables + row_indices_[subspace] * tree_.leaves.k;
    }
    best = bits_of(kInfinity);
    label = std::numeric_limits<int32_t>::max();
    visits = 0;
    visit_node<kTreeLevels - 1>(0);
  }

  uint32_t best = 0;
  int32_t label = 0;
  int visits = 0;

 private:
  using Keys = std::array<uint32_t, kFanOut>;

  int m() const { return kM > 0 ? kM : tree_.leaves.m; }

  static uint32_t smallest(const Keys& keys) {
    uint32_t least = kVisited;
    for (const uint32_t key : keys) least = std::min(least, key);
    return least;
  }

  template <int kLevel>
  void visit_node(int node) {
    Keys keys = kLevel < tree_.levels ? child_keys(tree_.bounds_of(kLevel, node)) : only_child();
    for (uint32_t key = smallest(keys); is_worth_a_visit(key, best) && visits < visit_limit_;) {
      const int child = node * kFanOut + (key & kChildMask);
      for (uint32_t& other : keys) other = other == key ? kVisited : other;
      key = smallest(keys);
      if constexpr (kLevel > 0) {
        visit_node<kLevel - 1>(child);
      } else {
        visit_leaf(child);
      }
    }
  }

  static Keys only_child() {
    Keys keys;
    keys.fill(kVisited);
    keys[0] = 0;
    return keys;
  }

  Keys child_keys(const Bound* bounds) {
    ++visits;
    std::array<float, kFanOut> sums{};
    for (int subspace = 0; subspace < m(); ++subspace) {
      const Bound* row = bounds + row_indices_[subspace] * kFanOut;
      for (int child = 0; child < kFanOut; ++child) sums[child] += value_of(row[child]);
    }
    Keys keys;
    for (int child = 0; child < kFanOut; ++child) keys[child] = child_key(sums[child], child);
    return keys;
  }

  // Scalar look-ups: gather instructions are no faster, and far slower on some processors.
  void visit_leaf(int leaf) {
    ++visits;
    const uint32_t* words = tree_.leaves.ranks + int64_t{leaf} * Leaves::words(m()) * kFanOut;
    const float* const* rows = rows_.data();
    const int subspaces = m();
    uint32_t leaf_best = best;
    int32_t leaf_label = label;
    for (int lane = 0; lane < kFanOut; ++lane) {
      const auto entry = [&](int subspace) {
        return rows[subspace][words[subspace / 4 * kFanOut + lane] >> (subspace % 4 * 8) & 0xff];
      };
      float sum = entry(0);
#pragma GCC unroll 16
      for (int subspace = 1; subspace < subspaces; ++subspace) sum += entry(subspace);
      if (bits_of(sum) > leaf_best) [[likely]]
        continue;
      const int32_t candidate = tree_.leaves.labels[leaf * kFanOut + lane];
      leaf_label = bits_of(sum) < leaf_best ? candidate : std::min(leaf_label, candidate);
      leaf_best = bits_of(sum);
    }
    best = leaf_best;
    label = leaf_label;
  }

  const Tree& tree_;
  int visit_limit_;
  std::vector<const float*> rows_;
  std::vector<int64_t> row_indices_;
};

// Calls record(row, walk) after each query's walk.
template <int kM, class Record>
void walk_all(const Tree& tree, const Codes& queries, int visit_limit, int threads,
              const Record& record) {
  parallel_for(queries.count, kQueriesPerTask, threads, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      Walk<kM> walk(tree, visit_limit);
      for (int64_t row = begin; row < end; ++row) {
        walk.run(queries[row]);
        record(row, walk);
      }
    });
  });
}

}  // namespace

void fill_bounds_cpu(const Tree& tree, const TreeSource& source, int threads) {
  constexpr int64_t kTasksPerGrain = 16;
  const int m = tree.leaves.m;
  for (int level = 0; level < tree.levels; ++level) {
    const int64_t nodes = ceil_div(tree.children[level], kFanOut);
    parallel_for(nodes * m, kTasksPerGrain, threads, [&](int64_t begin, int64_t end) {
      vectorized([&] {
        for (int64_t at = begin; at < end; ++at)
          bound_children(tree, source, level, at / m, at % m);
      });
    });
  }
}

void search_tree_cpu(const Tree& tree, const Search& search, int threads) {
  with_constant_m(tree.leaves.m, [&](auto m) {
    walk_all<m()>(tree, search.queries, std::numeric_limits<int>::max(), threads,
                  [&](int64_t row, const auto& walk) {
                    search.labels[row] = walk.label;
                    search.distances[row] = from_bits(walk.best);
                  });
  });
}

void count_visits_cpu(const Tree& tree, const Codes& queries, int limit, int32_t* visits,
                      int threads) {
  walk_all<0>(tree, queries, limit, threads,
              [&](int64_t row, const auto& walk) { visits[row] = walk.visits; });
}

}  // namespace hotops::pq
