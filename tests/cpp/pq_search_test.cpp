#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/pq/cells.h"
#include "core/pq/dense.h"
#include "core/pq/tree.h"

namespace hotops::pq {
namespace {

constexpr int kQueries = 100;
constexpr int kThreads = 3;

struct Nearest {
  std::vector<int32_t> labels = std::vector<int32_t>(kQueries);
  std::vector<float> distances = std::vector<float>(kQueries, kInfinity);

  bool operator==(const Nearest&) const = default;
};

// Codewords on a coarse grid of thirds, so that distances round and often tie.
class Problem {
 public:
  Problem(Shape shape, int centers)
      : shape_(shape),
        values_(drawn<float>(shape.k * shape.columns(), 4)),
        centers_(drawn<uint8_t>(centers * shape.m, shape.k)),
        queries_(drawn<uint8_t>(kQueries * shape.m, shape.k)),
        tables_(shape.m * shape.k * shape.k) {
    for (float& value : values_) value /= 3;
    for_each_cell_cpu(FillTables{codewords(), tables_.data()}, shape.m * shape.k, shape.k, 1);
  }

  Nearest by_brute_force() const {
    Nearest nearest;
    for (int query = 0; query < kQueries; ++query) {
      for (int label = 0; label < view(centers_).count; ++label) {
        const float candidate = distance(view(queries_)[query], view(centers_)[label]);
        if (candidate >= nearest.distances[query]) continue;
        nearest.distances[query] = candidate;
        nearest.labels[query] = label;
      }
    }
    return nearest;
  }

  Nearest by_dense_search() const {
    Nearest nearest;
    search_dense_cpu(tables_.data(), shape_.k, view(centers_), search_into(nearest), kThreads);
    return nearest;
  }

  Nearest by_tree() const {
    const auto [m, k, width] = shape_;
    const Codes centers = view(centers_);
    const LeafLayout layout = lay_out_leaves(codewords(), centers, kThreads);
    const int stride = TreeLayout(centers.count, k).row_stride;
    std::vector<float> rows(m * k * stride);
    for (int row = 0; row < m * k; ++row) {
      for (int rank = 0; rank < k; ++rank) {
        rows[row * stride + rank] = tables_[row * k + layout.codeword_order[row / k * k + rank]];
      }
    }
    std::vector<uint8_t> slot_codes;
    for (const int label : layout.labels) {
      slot_codes.insert(slot_codes.end(), centers[label], centers[label] + m);
    }
    const Tree tree({m, k, static_cast<int>(centers.count), rows.data(), stride,
                     layout.ranks.data(), layout.labels.data()});
    fill_bounds_cpu(tree, {tables_.data(), view(slot_codes)}, kThreads);
    Nearest nearest;
    search_tree_cpu(tree, search_into(nearest), kThreads);
    return nearest;
  }

 private:
  template <class T>
  std::vector<T> drawn(int count, int bound) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(random_() % bound);
    return values;
  }

  Codewords codewords() const { return {shape_, values_.data()}; }

  Codes view(const std::vector<uint8_t>& codes) const {
    return {codes.data(), std::ssize(codes) / shape_.m, shape_.m};
  }

  Search search_into(Nearest& nearest) const {
    return {view(queries_), nearest.labels.data(), nearest.distances.data()};
  }

  float distance(const uint8_t* a, const uint8_t* b) const {
    float total = 0;
    for (int subspace = 0; subspace < shape_.m; ++subspace) {
      float entry = 0;
      for (int i = 0; i < shape_.width; ++i) {
        const float difference =
            codewords().at(subspace, a[subspace])[i] - codewords().at(subspace, b[subspace])[i];
        const volatile float rounded_square = difference * difference;
        entry += rounded_square;
      }
      total += entry;
    }
    return total;
  }

  std::mt19937 random_{0};
  Shape shape_;
  std::vector<float> values_;
  std::vector<uint8_t> centers_;
  std::vector<uint8_t> queries_;
  std::vector<float> tables_;
};

TEST(PqSearch, EqualsBruteForceAtEveryDepthOfTheTree) {
  for (const Shape shape : {Shape{1, 5, 1}, Shape{6, 256, 2}, Shape{19, 7, 1}}) {
    for (const int centers : {1, 32, 33, 1025, 32769}) {
      SCOPED_TRACE(testing::Message() << "m = " << shape.m << ", centres = " << centers);
      const Problem problem(shape, centers);
      const Nearest expected = problem.by_brute_force();
      EXPECT_EQ(problem.by_tree(), expected);
      EXPECT_EQ(problem.by_dense_search(), expected);
    }
  }
}

TEST(PqTables, AreInOneSegmentUpToItsLastFloat) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* tables = reinterpret_cast<const float*>((uintptr_t{3} << 32) - 8 * sizeof(float));
  EXPECT_TRUE(in_one_segment(tables, 8));
  EXPECT_FALSE(in_one_segment(tables, 9));
}

TEST(PqBound, NeverExceedsItsDistance) {
  std::mt19937 random(0);
  for (int i = 0; i < 10000; ++i) {
    const float distance = from_bits(random() % bits_of(kInfinity));
    const float bound = value_of(bound_below(distance));
    ASSERT_LE(bound, distance);
    ASSERT_TRUE(is_worth_a_visit(child_key(bound, kFanOut - 1), bits_of(distance)));
  }
  EXPECT_FALSE(is_worth_a_visit(child_key(value_of(kMissingChild), 0), bits_of(kInfinity)));
}

}  // namespace
}  // namespace hotops::pq
