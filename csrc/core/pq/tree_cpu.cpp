#include <algorithm>
#include <array>
#include <limits>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/lanes.h"
#include "core/pq/tree.h"

namespace hotops::pq {
namespace {

constexpr int64_t kQueriesPerTask = 256;
constexpr int kLineWords = 16;

// For each code, the smallest distance to a leaf's centres.
void bound_leaf(const TreeSource& source, int k, int leaf, int subspace,
                std::array<uint32_t, kMaxCodewords>& least) {
  least.fill(bits_of(kInfinity));
  for (int slot = leaf * kFanOut; slot < (leaf + 1) * kFanOut; ++slot) {
    const float* row =
        source.tables + (int64_t{subspace} * k + source.slot_codes[slot][subspace]) * k;
    for (int code = 0; code < k; ++code) least[code] = std::min(least[code], bits_of(row[code]));
  }
}

void bound_children(const Tree& tree, const TreeSource& source, int level, int node, int subspace) {
  const int k = tree.leaves.k;
  const int first = node * kFanOut;
  const int children = std::min(kFanOut, tree.children[level] - first);
  std::array<std::array<uint32_t, kMaxCodewords>, kFanOut> of_leaves;
  for (int child = 0; level == 0 && child < children; ++child) {
    bound_leaf(source, k, first + child, subspace, of_leaves[child]);
  }
  for (int code = 0; code < k; ++code) {
    Bound* bounds = tree.bounds(level, subspace, code) + first;
    std::fill_n(bounds, kFanOut, kMissingChild);
    for (int child = 0; child < children; ++child) {
      bounds[child] = level == 0 ? bound_below(from_bits(of_leaves[child][code]))
                                 : tree.least_in_node(level - 1, first + child, subspace, code);
    }
  }
}

template <int kM>
class Walk {
 public:
  Walk(const Tree& tree, int visit_limit)
      : tree_(tree), visit_limit_(visit_limit), rows_(tree.leaves.m) {}

  void run(const uint8_t* query) {
    for (int subspace = 0; subspace < m(); ++subspace) {
      rows_[subspace] = tree_.leaves.row(subspace, query[subspace]);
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
    Keys keys = kLevel < tree_.levels ? child_keys(tree_.first_bound[kLevel] + node * kFanOut)
                                      : only_child();
    for (uint32_t key = smallest(keys); is_worth_a_visit(key, best) && visits < visit_limit_;) {
      const int child = node * kFanOut + (key & kChildMask);
      for (uint32_t& other : keys) other = other == key ? kVisited : other;
      key = smallest(keys);
      if (is_worth_a_visit(key, best)) prefetch_child<kLevel>(node * kFanOut + (key & kChildMask));
      if constexpr (kLevel > 0) {
        visit_node<kLevel - 1>(child);
      } else {
        visit_leaf(child);
      }
    }
  }

  template <int kLevel>
  void prefetch_child(int child) const {
    if constexpr (kLevel > 0) {
      const int first_bound = tree_.first_bound[kLevel - 1] + child * kFanOut;
      for (int subspace = 0; subspace < m(); ++subspace) {
        __builtin_prefetch(rows_[subspace] + first_bound / 2);
      }
    } else {
      const int words = Leaves::words(m()) * kFanOut;
      for (int word = 0; word < words; word += kLineWords) {
        __builtin_prefetch(tree_.leaves.ranks + int64_t{child} * words + word);
      }
    }
  }

  static Keys only_child() {
    Keys keys;
    keys.fill(kVisited);
    keys[0] = 0;
    return keys;
  }

  Keys child_keys(int first_bound) {
    ++visits;
    // A 32-bit word holds two bounds. Each key includes its child's index, so any order will do.
    constexpr int kHalves = kFanOut / (2 * kLanes);
    FloatLanes sums[kHalves][2] = {};
    for (int subspace = 0; subspace < m(); ++subspace) {
      // `auto` would drop the alignment attribute of BitLanes.
      const BitLanes* pairs = reinterpret_cast<const BitLanes*>(rows_[subspace] + first_bound / 2);
      for (int half = 0; half < kHalves; ++half) {
        sums[half][0] += reinterpret_cast<FloatLanes>(pairs[half] << 16);
        sums[half][1] += reinterpret_cast<FloatLanes>(pairs[half] & 0xffff0000);
      }
    }
    Keys keys;
    for (uint32_t part = 0; part < 2 * kHalves; ++part) {
      const BitLanes children =
          2 * (BitLanes{0, 1, 2, 3, 4, 5, 6, 7} + part / 2 * kLanes) + part % 2;
      reinterpret_cast<BitLanes*>(keys.data())[part] =
          (reinterpret_cast<BitLanes>(sums[part / 2][part % 2]) & ~kChildMask) | children;
    }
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
