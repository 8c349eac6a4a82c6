// The steps of k-means on float32 vectors, other than the search. Both devices share the
// arithmetic.
#pragma once

#include "core/pq/flat.h"

namespace hotops::pq {

// The squared distance of every row to every vector. Cells, as in cells.h: [rows, panels].
struct AllDistances {
  static constexpr int kPanel = 16;
  struct alignas(16) Panel {
    float values[kPanel];
  };

  Vectors rows;
  const Panel* columns;  // [panels, width]: one column of kPanel vectors
  int panels;
  Panel* distances;  // [rows, panels]

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int panel, int /*worker*/) const {
    Panel sums{};
    for (int i = 0; i < rows.width; ++i) {
      const float x = rows[row][i];
      const Panel column = columns[int64_t{panel} * rows.width + i];
      for (int v = 0; v < kPanel; ++v) sums.values[v] += squared_difference(x, column.values[v]);
    }
    distances[row * panels + panel] = sums;
  }
};

// Scales rows to length 1. One that is all zero or not finite gets a NaN.
template <class T>
struct Normalize {
  // A row's squares are added in this many interleaved sums, which are then added to the last few
  // squares, in order.
  static constexpr int kSums = 8;

  const T* rows;
  int64_t count;
  int width;
  float* unit_rows;

  // A power of two that keeps the squares within float64's range. Only float64 rows need one.
  HOTOPS_HOST_DEVICE static double safe_scale(double largest) {
    if (sizeof(T) == sizeof(float)) return 1;
    return largest > 0x1p300 ? 0x1p-600 : largest < 0x1p-300 ? 0x1p600 : 1;
  }

  HOTOPS_HOST_DEVICE double largest(int64_t row, int first, int step) const {
    double most = 0;
    if constexpr (sizeof(T) == sizeof(double)) {
      for (int i = first; i < width; i += step) most = fmax(most, fabs(scaled(row, i, 1)));
    }
    return most;
  }

  HOTOPS_HOST_DEVICE double scaled(int64_t row, int column, double scale) const {
    return product(static_cast<double>(rows[row * width + column]), scale);
  }

  HOTOPS_HOST_DEVICE double square(int64_t row, int column, double scale) const {
    const double value = scaled(row, column, scale);
    return product(value, value);
  }

  // Given the interleaved sums, writes the columns `first`, `first + step` and so on.
  HOTOPS_HOST_DEVICE void finish(int64_t row, double scale, const double (&sums)[kSums], int first,
                                 int step) const {
    double norm = 0;
    for (int i = width / kSums * kSums; i < width; ++i) norm += square(row, i, scale);
    for (const double sum : sums) norm += sum;
    const double factor = 1 / sqrt(norm);
    for (int i = first; i < width; i += step) {
      unit_rows[row * width + i] = static_cast<float>(product(scaled(row, i, scale), factor));
    }
  }
};

template <class T>
void normalize_cpu(const Normalize<T>& step, int threads);
template <class T>
void normalize_cuda(const Normalize<T>& step, Stream stream);

// Adds each row to its cluster's sum, in fixed point. Scaled values must lie below 2^51.
struct AddToClusters {
  static constexpr int64_t kMostRows = 1 << 29;

  Vectors rows;
  const int32_t* labels;
  // If not null, the sums already hold the rows under these labels, and only the changed rows move.
  const int32_t* old_labels;
  const double* scales;  // [width]
  int64_t* sums;         // [clusters, width]
  int64_t clusters;

  // A GPU's atomics on one cache line take turns, so few clusters get a line each for their counts.
  HOTOPS_HOST_DEVICE int count_stride() const { return clusters <= 1 << 14 ? 32 : 1; }
  [[nodiscard]] int64_t scratch_size() const {
    return 4 * rows.count + clusters * count_stride() + 1;
  }

  HOTOPS_HOST_DEVICE static int64_t term(float value, double scale) {
    // Adding 1.5 * 2^52 rounds to an integer in the low bits. Unlike llrint, it vectorises.
    constexpr int64_t kBitsOfZero = 0x4338'0000'0000'0000;
    const double shifted = product(double{value}, scale) + 0x1.8p52;
    int64_t bits = 0;
    memcpy(&bits, &shifted, sizeof(bits));
    return bits - kBitsOfZero;
  }
};

void add_to_clusters_cpu(const AddToClusters& step, int threads);
// `scratch` has step.scratch_size() values.
void add_to_clusters_cuda(const AddToClusters& step, int32_t* scratch, Stream stream);

// Counts the rows of each cluster, and sums their distances exactly.
struct Tally {
  static constexpr int kExponents = 256;

  const int32_t* labels;
  const float* distances;
  int64_t count;
  int64_t* counts;  // [clusters, 2]: all rows, and those at distance 0
  int64_t clusters;
  int64_t*
      significands;  // [kExponents]: the distances sum to that of significands[e] * 2^(e - 150)

  HOTOPS_HOST_DEVICE static int exponent(float distance) {
    return std::max(1, static_cast<int>(bits_of(distance) >> 23 & 0xff));
  }

  HOTOPS_HOST_DEVICE static uint32_t significand(float distance) {
    return (bits_of(distance) & 0x7fffffff) - ((exponent(distance) - 1U) << 23);
  }
};

void tally_cpu(const Tally& step);
void tally_cuda(const Tally& step, Stream stream);

}  // namespace hotops::pq
